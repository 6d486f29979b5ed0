"""Engines that take turns on one GPU, as the driver runs processes with neither MPS nor MIG.

A context keeps the GPU until its time slice is over or it has no kernel ready to run, if another
has one. The next in turn then gets it, after a switch in which nothing runs. No kernel is ready
just after a step, even if the next has been launched, since that begins by copying its inputs.

Each engine has its own event loop, which times a step as if the GPU were its own. It is stopped
where it waits for that step. Once all of them wait, every kernel that could run before the next
step ends is known, so the GPU is run slice by slice until then, and that engine's times are put
back by the delay. While the others have no work, an engine runs on undisturbed.
"""

import math
from collections.abc import Sequence

import numpy as np

from simulation.core import costs
from simulation.core.batch import Batch
from simulation.core.cluster import Cluster
from simulation.core.engine_core import EngineCore
from simulation.core.result import Result
from simulation.core.settings import SchedulerInterface
from simulation.core.simulator import COMPILED_ROWS, Simulator
from simulation.core.structs import Floats, Listed, Struct, listed
from simulation.progress import Progress

ROWS_PER_TURN = 50
NO_TIME_S = 1e-9  # Less than this is rounding.
_run_cluster = vars(Cluster)["run"]  # The one that is cached, so that it is not compiled again.


class Context(Struct):
    """One engine's steps in flight. The arrays are by place in its ring of them."""

    cluster: Cluster
    core: EngineCore
    scheduled_s: Floats  # tells a step from the one that was in its place before
    left_s: Floats  # of its work on the GPU; 0 once it has ended
    fed_s: Floats  # from its launch until the host has given the GPU all of that, at an even pace
    alone_until_s: float
    is_done: bool
    delay_s: float  # of all its steps

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, (self.core,) = cluster, cluster.cores
        self.scheduled_s, self.left_s, self.fed_s = np.full((3, len(self.core.slowest)), -1.0)

    def next_s(self) -> float:
        return min(self.cluster.events.first()[0], self.cluster.clients.next_s)

    def is_waiting(self) -> bool:
        return self.core.is_blocked and self.left_s[self.core.oldest] > 0

    def oldest(self) -> Batch:
        return self.core.ranks[0].batches[self.core.oldest]

    def ready_s(self) -> float:
        """From when it wants the GPU."""
        return np.inf if self.is_done else self.oldest().gpu_start_s

    def note_steps(self) -> None:
        core, depth = self.core, len(self.left_s)
        for age in range(depth):
            place = (core.oldest + age) % depth
            batch = core.ranks[0].batches[place]
            if age >= core.in_flight or not batch.size:
                self.left_s[place] = 0
            elif batch.scheduled_s != self.scheduled_s[place]:
                self.scheduled_s[place], self.left_s[place] = batch.scheduled_s, batch.gpu_ms * 1e-3
                waited_s = batch.gpu_end_s - batch.gpu_start_s - self.left_s[place]
                last_s = batch.gpu_end_s if waited_s > NO_TIME_S else batch.launched_s
                self.fed_s[place] = last_s - batch.launch_s

    def work(self, now_s: float, wanted_s: float, slice_end_s: float) -> float:
        """Run the oldest step, while another wants the GPU from `wanted_s`. Returns until when."""
        batch, place = self.oldest(), self.core.oldest
        left_s, fed_s, whole_s = self.left_s[place], self.fed_s[place], batch.gpu_ms * 1e-3
        end_s, stop_s, pace = max(now_s + left_s, batch.launch_s + fed_s), slice_end_s, 1.0
        if end_s > now_s + left_s + NO_TIME_S:  # It will catch up with the host.
            pace = whole_s / fed_s
            queued_s = (now_s - batch.launch_s) * pace - (whole_s - left_s)
            stop_s = max(min(stop_s, now_s + max(queued_s, 0) / (1 - pace)), wanted_s)
        if end_s <= stop_s + NO_TIME_S:
            self._end_step(end_s)
            return end_s
        unfed_s = (batch.launch_s + fed_s - stop_s) * pace if pace < 1 else 0.0
        self.left_s[place] = max(left_s - (stop_s - now_s), unfed_s, NO_TIME_S)
        return stop_s

    def _end_step(self, end_s: float) -> None:
        core, batch = self.core, self.oldest()
        self.left_s[core.oldest], late_s = 0, end_s - batch.gpu_end_s
        if late_s <= NO_TIME_S:
            return
        self.delay_s += late_s
        self._put_back(batch, late_s)
        done_s, place = max(batch.done_s, end_s), (core.oldest + 1) % len(self.left_s)
        if core.timer.contention.is_on and end_s > batch.done_s:
            done_s += core.timer.contention.wake_s()
        if self.left_s[place] > 0:
            following = core.ranks[0].batches[place]
            if core.timer.waits_for(following) or following.is_remapped:
                held_s = max(end_s - following.launch_s + self._plan_s(following), 0)
                following.launch_s += held_s
                following.launched_s += held_s
                done_s = max(done_s, following.launched_s)
            following.gpu_start_s = max(following.gpu_start_s, following.launch_s, end_s)
            ends_s = following.gpu_start_s + self.left_s[place]
            ends_s = max(ends_s, following.launch_s + self.fed_s[place])
            self._put_back(following, max(ends_s - following.gpu_end_s, 0))
        core.now_s += done_s - batch.done_s
        batch.done_s = done_s
        self.cluster._queue_events(core)

    def _put_back(self, batch: Batch, seconds: float) -> None:
        batch.gpu_end_s += seconds
        batch.gpu_free_s += seconds
        batch.load_ended_s += seconds  # The GPU does not rest while another engine has it.
        self.core.gpu_free_s = max(self.core.gpu_free_s, batch.gpu_free_s)

    def _plan_s(self, batch: Batch) -> float:
        table_ms, ms = self.core.timer.host_table_ms, 0.0
        for feature in range(len(batch.features)):
            ms += table_ms[costs.PLAN, batch.mode, feature] * batch.features[feature]
        return ms * 1e-3


class SharedGpu(Struct):
    contexts: list[Context]
    slice_s: float
    switch_s: float
    now_s: float
    owner: int
    owned_s: float  # Its slices have followed one another since then.
    has_ended_step: bool  # Its owner has, at `now_s`.

    def __init__(self, contexts: list[Context], slice_s: float, switch_s: float) -> None:
        self.contexts, self.slice_s, self.switch_s = contexts, slice_s, switch_s

    def run(self, schedulers: Listed[Listed[SchedulerInterface]], rows: int) -> bool:
        """As `Cluster.run`."""
        for _ in range(rows // ROWS_PER_TURN):
            all_done = True
            for number in range(len(self.contexts)):
                context = self.contexts[number]
                cluster = context.cluster
                while not context.is_done:
                    next_s = context.next_s()
                    if next_s >= context.alone_until_s and context.is_waiting():
                        break
                    cluster.until_s = max(context.alone_until_s, np.nextafter(next_s, np.inf))
                    context.is_done = _run_cluster(cluster, schedulers.items[number], rows)
                    context.note_steps()
                    is_full = context.core.ranks[0].recorder.is_full()
                    if is_full or context.next_s() < cluster.until_s:
                        return False
                all_done &= context.is_done
            if all_done:
                return True
            self._end_a_step()
        return False

    def _end_a_step(self) -> None:
        contexts, count = self.contexts, len(self.contexts)
        while True:
            own, wanted_s = contexts[self.owner], np.inf
            for turn in range(1, count):
                wanted_s = min(wanted_s, contexts[(self.owner + turn) % count].ready_s())
            yields, self.has_ended_step = self.has_ended_step and wanted_s <= self.now_s, False
            if not yields and own.ready_s() <= max(self.now_s, wanted_s) + NO_TIME_S:
                start_s = max(self.now_s, own.ready_s())
                slices = np.ceil((max(start_s, wanted_s) - self.owned_s) / self.slice_s - 1e-6)
                slice_end_s = self.owned_s + max(slices, 1.0) * self.slice_s
                self.now_s = own.work(start_s, wanted_s, max(slice_end_s, start_s))
                if not own.is_waiting():
                    own.alone_until_s, self.has_ended_step = wanted_s, True
                    return
            self.now_s = max(self.now_s, wanted_s)
            self.owner = (self.owner + 1) % count
            while contexts[self.owner].ready_s() > self.now_s:
                self.owner = (self.owner + 1) % count
            self.now_s = self.owned_s = self.now_s + self.switch_s


def finish_together(
    simulators: Sequence[Simulator],
    slice_ms: float,
    switch_ms: float,
    progress: Progress | None = None,
) -> list[Result]:
    """Each has one replica of the same engine, with no pipeline or draft.

    A result's `stalled_s` includes the time by which the others delayed its steps.
    """
    if not 0 < switch_ms < math.inf or not 0 < slice_ms < math.inf:
        raise ValueError("A time slice and a switch must each take some time.")
    contexts = [Context(each.cluster) for each in simulators]
    gpu = SharedGpu(contexts, slice_ms * 1e-3, switch_ms * 1e-3)
    schedulers = [each.new_schedulers() for each in simulators]
    as_argument = listed([*map(listed, schedulers)])
    while not gpu.run(as_argument, COMPILED_ROWS):
        for simulator, own in zip(simulators, schedulers, strict=True):
            simulator.make_room(own)
        if progress:
            progress(min(each.share_done for each in simulators))
    for context in contexts:
        context.core.occupancy.stalled_s += context.delay_s
    return [each.result() for each in simulators]
