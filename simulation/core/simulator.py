"""Serve a workload on simulated engines."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simulation.core.clients import Clients
from simulation.core.cluster import Cluster
from simulation.core.costs import HOST_SHAPE, StepCosts
from simulation.core.engine_core import EngineCore
from simulation.core.ledger import Ledger
from simulation.core.occupancy import Occupancy
from simulation.core.prefixes import Prefixes
from simulation.core.result import BY_REQUEST, Result
from simulation.core.router import ROUTERS, Router
from simulation.core.settings import SchedulerInterface, Settings
from simulation.core.step_recorder import StepRecorder
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Ints, Struct, listed
from simulation.core.workload import Workload

__all__ = ["ROUTERS", "ReplicaGroup", "Simulator", "simulate", "warm_up"]

Progress = Callable[[float], object]

COMPILED_ROWS, PYTHON_ROWS = 10_000_000, 10_000  # between reports: about a fifth of a second
EVERY_REQUEST = slice(None)


class ReplicaGroup(NamedTuple):
    """Replicas that are alike, behind one router."""

    settings: Settings
    costs: StepCosts
    replicas: int = 1
    router: str = "round_robin"


def simulate(
    workload: Workload,
    settings: Settings,
    costs: StepCosts,
    *,
    replicas: int = 1,
    router: str = "round_robin",
    log_steps: bool = False,
    progress: Progress | None = None,
    window: slice = EVERY_REQUEST,
) -> Result:
    """Run every request to its end, or reject it as too long. `settings` decides the engine.

    `progress` is called a few times a second with the share of the output produced; an
    exception from it cancels the run. Threads can simulate at the same time.

    `itl_counts` holds the gaps of the requests in `window`, for `Result.of_window`.
    """
    group = ReplicaGroup(settings, costs, replicas, router)
    simulator = Simulator(workload, [group], log_steps=log_steps, window=window)
    return simulator.finish(simulator.new_schedulers(), progress)


def warm_up(**engines: bool) -> None:
    """Load the default engine's loop from Numba's cache, or compile it if it is not there.

    Another engine's is left until it is first needed, unless its name is given as true.
    """
    from simulation.engines.registry import DEFAULT, SIMULATED

    costs = StepCosts(
        body_ms=np.ones(9),
        head_ms=np.ones(9),
        attention_params=np.empty((0, 0)),
        attention_calls=np.empty(0),
        host_ms=np.zeros(HOST_SHAPE),
    )
    workload = Workload(input_tokens=[1], output_tokens=[1], arrival_s=[0])
    for name, wanted in ({DEFAULT: True} | engines).items():
        if wanted:
            simulate(workload, SIMULATED[name].smallest, costs)


class Simulator:
    """One simulation, on replica groups of one engine. Request i goes to `groups[group_of[i]]`.

    The result numbers the replicas group after group.
    """

    def __init__(
        self,
        workload: Workload,
        groups: Sequence[ReplicaGroup],
        group_of: ArrayLike = 0,
        *,
        log_steps: bool = False,
        window: slice = EVERY_REQUEST,
    ) -> None:
        group_of = np.full(len(workload), group_of, np.int64)
        _check(groups, group_of)
        self.workload, self.groups = workload, groups
        self.rejected = np.array([each.settings.rejects(workload) for each in groups])[
            group_of, np.arange(len(workload))
        ]
        accepted = np.flatnonzero(~self.rejected)
        self.order = accepted[np.argsort(workload.arrival_s[accepted], kind="stable")]
        self.served = [self.order[group_of[self.order] == n] for n in range(len(groups))]
        self.prefixes, self.ledger = Prefixes(workload), Ledger(workload, group_of, window)
        self.timers = [StepTimer(each.settings, each.costs) for each in groups]
        most_rows = max(each.settings.max_num_seqs for each in groups)
        self.recorder = StepRecorder(log_steps, min(most_rows, len(workload)))
        self.occupancy = Occupancy(workload.arrival_s.min())
        routers, cores, self.replicas = [], [], 0
        for group, served, timer in zip(groups, self.served, self.timers, strict=True):
            count = min(group.replicas, max(len(served), 1))  # no router would reach the rest
            routers.append(Router(group.router, count, self.prefixes, workload.input_tokens))
            shared = group.settings, self.ledger, timer, self.occupancy, self.recorder
            cores += [EngineCore(self.replicas + n, *shared) for n in range(count)]
            self.replicas += group.replicas
        clients = Clients(self.ledger, self.order, workload.concurrency)
        self.cluster = Cluster(clients, routers, cores)

    def new_schedulers(self) -> list[SchedulerInterface]:
        """The engine's compiled scheduler, for each of `cluster.cores`."""
        schedulers: list[SchedulerInterface] = []
        for group, served, router in zip(
            self.groups, self.served, self.cluster.routers, strict=True
        ):
            count = len(router.loads)
            schedulers += group.settings.new_schedulers(self.workload, served, self.prefixes, count)
        return schedulers

    def finish(
        self, schedulers: Sequence[SchedulerInterface], progress: Progress | None = None
    ) -> Result:
        """Run the event loop to its end."""
        if isinstance(schedulers[0], Struct):
            advance = partial(self.cluster.run, listed(schedulers), COMPILED_ROWS)
        else:
            in_python = vars(Cluster)["run"].py_func
            advance = partial(
                in_python, self.cluster, SimpleNamespace(items=schedulers), PYTHON_ROWS
            )
        ledger = self.ledger
        all_tokens = int(ledger.output_tokens[self.order].sum())
        while not advance():
            self.recorder.make_room()
            for scheduler in schedulers:
                scheduler.make_room()
            if progress:
                progress(ledger.tokens_out / all_tokens)
        if ledger.tokens_out != all_tokens:
            raise ValueError("The costs are so large that the simulated clock overflowed.")
        if progress:
            progress(1.0)
        return Result(
            **{name: getattr(ledger, name) for name in BY_REQUEST},
            window=slice(ledger.window_start, ledger.window_stop),
            itl_counts=ledger.gaps.counts,
            usage_by_group=tuple(timer.usage() for timer in self.timers),
            timeline=self.occupancy.timeline(),
            peak_running=self.occupancy.peak_running,
            peak_used_blocks=self.occupancy.peak_used_blocks,
            step_logs=self.recorder.logs(self.replicas),
        )


def _check(groups: Sequence[ReplicaGroup], group_of: Ints) -> None:
    if len({type(each.settings) for each in groups}) != 1:
        raise ValueError("A simulation needs one or more replica groups, all of one engine.")
    if (fewest := min(each.replicas for each in groups)) < 1:
        raise ValueError(f"replicas must be at least 1, not {fewest}.")
    if group_of.min() < 0 or group_of.max() >= len(groups):
        raise ValueError(f"Each request's group must be from 0 to {len(groups) - 1}.")
