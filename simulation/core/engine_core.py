"""An engine core: the thread that schedules steps, launches them and waits for them.

It alternates between two kinds of turn. At SCHEDULE it takes in new requests, then schedules and
launches a step. When as many steps are in flight as it allows (two with async scheduling, more in
a pipeline, else one), or it has nothing to schedule, it blocks until the oldest ends, and at UPDATE
passes that step's tokens on. Ranks in lockstep take their turns together, so one core stands for
the threads of them all.
"""

import numpy as np

from simulation.core import costs
from simulation.core.adapters import AdapterCache
from simulation.core.batch import Batch
from simulation.core.layout import DECODE_ONLY, WHOLE
from simulation.core.lockstep import Lockstep
from simulation.core.occupancy import Occupancy
from simulation.core.rank import Rank
from simulation.core.settings import Settings
from simulation.core.shared_keys import SharedKeys
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Floats, Ints, Struct, inlined

MOST_EMPTY_STEPS = 100  # in a row; a sound scheduler gives a few for each step in flight


class EngineCore(Struct):
    first: int  # its first rank's place in the cluster
    ranks: list[Rank]
    lockstep: Lockstep
    timer: StepTimer
    occupancy: Occupancy
    shared_keys: SharedKeys
    adapters: AdapterCache
    role: int
    has_cpu_cache: bool
    waits_for_loads: bool  # its requests do, and not its steps
    gets_first_tokens: bool  # with the caches that arrive
    prefills_together: bool
    idle_sleep_s: float
    token_lag: int
    block_size: int
    has_runs: bool  # of decodes, that can be advanced in one move
    slowest: Ints  # by place in the ring of steps in flight: the rank that times it
    oldest: int
    newest: int  # where the next step goes
    in_flight: int
    now_s: float  # when the thread takes its next turn
    gpu_free_s: float
    later_free_s: Floats  # of a pipeline's later stages
    is_blocked: bool  # its next turn completes the oldest step
    launched_work: bool  # at its last SCHEDULE
    unfinished: int
    has_news: bool  # a step must follow: to tell the worker what finished, or as the engine polls
    empty_steps: int
    patience: int  # after so many, it can only be waiting for a transfer, and polls no more

    def __init__(
        self,
        first: int,
        settings: Settings,
        lockstep: Lockstep,
        timer: StepTimer,
        occupancy: Occupancy,
        shared_keys: SharedKeys,
    ) -> None:
        self.first, self.ranks, self.lockstep = first, lockstep.ranks, lockstep
        self.timer, self.occupancy, self.role = timer, occupancy, settings.layout.role
        self.gets_first_tokens = self.role == DECODE_ONLY and settings.reserves_before_prefill
        self.prefills_together = settings.prefills_together and len(self.ranks) > 1
        self.idle_sleep_s, self.token_lag = settings.idle_sleep_s, settings.token_lag
        self.block_size = settings.block_size
        self.slowest = np.zeros(settings.steps_in_flight, np.int64)
        self.later_free_s = np.zeros(settings.layout.stages - 1)
        self.shared_keys, self.has_cpu_cache = shared_keys, settings.cpu_cache_tokens > 0
        self.adapters = AdapterCache(settings, self.ranks[0].ledger.adapter)
        self.waits_for_loads = self.has_cpu_cache and not settings.loads_within_step
        can_wait = self.role != WHOLE or self.waits_for_loads
        self.patience = 2 * settings.steps_in_flight + 1 if can_wait else 2**62

    def has_requests(self) -> bool:
        return (self.unfinished > 0 or self.has_news) and self.empty_steps < self.patience

    def next_turn_s(self) -> float:
        if self.in_flight or self.has_requests():
            return self.now_s
        woken_s = np.inf
        for rank in self.ranks:
            woken_s = min(woken_s, rank.mail_s(), rank.transfer_s())
        return max(self.now_s, woken_s)

    def last_step(self) -> Batch:
        """Its first rank's part."""
        return self.ranks[0].batches[self._before(1)]

    def begin_turn(self, now_s: float) -> None:
        if self.unfinished:
            self.occupancy.stalled_s += now_s - self.now_s
        self.now_s = now_s

    def receive(self, rank: Rank) -> int:
        self.unfinished += 1
        self.empty_steps = 0
        return rank.receive(self.now_s)

    def end_transfer(self, rank: Rank) -> int:
        """The next request whose cache has left or arrived."""
        index = rank.transfers.pop()
        self.has_news, self.empty_steps = True, 0
        if self.gets_first_tokens:
            rank.note_first_token(index)
            if rank.transfer_s() > self.now_s:
                self.unfinished -= rank.send_first_tokens(self.now_s)
        return index

    def begin_step(self) -> None:
        """Close the account of the last step, before the schedulers write the next."""
        for rank in self.ranks:
            last, batch = rank.batches[self._before(1)], rank.batches[self.newest]
            self.occupancy.record(last, self.now_s)
            batch.load_ms, batch.load_ended_s = last.load_ms, last.load_ended_s
            batch.holds_decodes, batch.was_held = self.prefills_together, False

    def releases_decodes(self) -> bool:
        """Whether the schedulers must be asked again: they held theirs, and none prefills."""
        for rank in self.ranks:
            batch = rank.batches[self.newest]
            if batch.size or not batch.holds_decodes:
                return False
        for rank in self.ranks:
            batch = rank.batches[self.newest]
            batch.holds_decodes, batch.was_held = False, True
        return True

    @inlined
    def launch_step(self) -> None:
        """Start the step that has just been scheduled into each rank's `batches[newest]`."""
        batch, reserved = self._time_step(), 0
        for rank in self.ranks:
            reserved += rank.batches[self.newest].num_reserved
        self.newest = self._after(self.newest)
        self.in_flight += 1
        self.now_s, self.gpu_free_s = batch.launched_s, max(self.gpu_free_s, batch.gpu_free_s)
        self.has_news, self.launched_work = False, batch.size > 0
        self.empty_steps = 0 if batch.size or reserved else self.empty_steps + 1
        if self.empty_steps > MOST_EMPTY_STEPS:
            raise RuntimeError("The scheduler holds requests but schedules none of them.")
        if self.in_flight < len(self.slowest) and self.has_requests():
            self._sleep_if_stalled()
        else:
            self._block()

    def drain(self) -> None:
        """With no request to schedule, wait for what is still in flight."""
        self.launched_work = False
        self._block()

    @inlined
    def complete_step(self) -> int:
        """Pass on the oldest step's tokens, once the schedulers have them. Returns its rows."""
        done_s, rows, finished = self._timed(self.oldest).done_s, 0, 0
        for rank in self.ranks:
            batch = rank.batches[self.oldest]
            batch.done_s = done_s
            rows += batch.size
            finished += rank.complete(batch, self.now_s)
        self.oldest = self._after(self.oldest)
        self.in_flight -= 1
        self.is_blocked = False
        if rows:
            self.unfinished -= finished
            self.has_news = finished > 0 or not self.idle_sleep_s
        self._sleep_if_stalled()
        return rows

    @inlined
    def _time_step(self) -> Batch:
        """Returns the slowest rank's batch, whose times the others share."""
        position, free_s, loaded_s = self.newest, self.gpu_free_s, 0.0
        for rank in self.ranks:
            batch = rank.batches[position]
            self.timer.describe(batch, rank.note_moves(batch, self.now_s))
            batch.shared_keys = self.shared_keys.count(batch)
            if self.adapters.slots:
                self.adapters.activate(batch)
            if self.has_cpu_cache:
                ends_s = rank.load(batch, self.timer, self.now_s, self.waits_for_loads)
                loaded_s = max(loaded_s, ends_s)
        if len(self.ranks) > 1:
            self.lockstep.agree(position)
            self.slowest[position] = self.lockstep.slowest(position)
        if len(self.later_free_s) and self.in_flight >= self.token_lag:
            earlier = self._timed(self._before(self.token_lag))
            if earlier.has_tokens():
                free_s = max(free_s, earlier.gpu_end_s)
        batch = self._timed(position)
        batch.loaded_s = loaded_s
        self.timer.run(batch, self.now_s, free_s, self.later_free_s)
        self.occupancy.stalled_s += batch.load_wait_s
        if len(self.ranks) > 1:
            for rank in self.ranks:
                rank.batches[position].share_times(batch)
        return batch

    def _timed(self, position: int) -> Batch:
        return self.ranks[self.slowest[position]].batches[position]

    @inlined
    def _block(self) -> None:
        batch = self._timed(self.oldest)
        if self.timer.contention.is_on and batch.gpu_end_s > self.now_s:
            self.now_s = batch.gpu_end_s + self.timer.contention.wake_s()
        self.now_s = batch.done_s = max(self.now_s, batch.gpu_end_s)
        if batch.size:
            self.now_s += self.timer.core_s(batch, costs.UPDATE)
        for rank in self.ranks:
            if rank.batches[self.oldest].num_drafts:
                rank.verify(rank.batches[self.oldest], self.timer.drafter.text)
        self.is_blocked = True

    def _sleep_if_stalled(self) -> None:
        if not self.launched_work and self.has_requests():
            self.now_s += self.idle_sleep_s

    def _after(self, position: int) -> int:
        return position + 1 if position + 1 < len(self.slowest) else 0

    def _before(self, steps: int) -> int:
        """The place of the step so many before the next."""
        position = self.newest - steps
        return position if position >= 0 else position + len(self.slowest)
