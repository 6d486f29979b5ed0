"""Serve a workload on simulated engines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.typing import ArrayLike

from simulation.core.clients import Clients
from simulation.core.cluster import Cluster
from simulation.core.costs import HOST_SHAPE, StepCosts
from simulation.core.layout import DECODE_ONLY, PREFILL_ONLY, WHOLE
from simulation.core.ledger import Ledger
from simulation.core.pool import Pool, PrefillPool, ReplicaGroup
from simulation.core.prefixes import Prefixes
from simulation.core.result import Result
from simulation.core.router import ROUTERS
from simulation.core.scaling import Scaler
from simulation.core.settings import SchedulerInterface, Settings
from simulation.core.structs import Ints, Struct, listed
from simulation.core.transfers import Link, Transfers
from simulation.core.workload import Workload
from simulation.progress import Progress

__all__ = ["ROUTERS", "PrefillPool", "ReplicaGroup", "Simulator", "simulate", "warm_up"]

COMPILED_ROWS, PYTHON_ROWS = 10_000_000, 10_000  # between reports: about a fifth of a second
EVERY_REQUEST = slice(None)


def simulate(
    workload: Workload,
    settings: Settings,
    costs: StepCosts,
    *,
    replicas: int = 1,
    router: str = "round_robin",
    prefill: PrefillPool | None = None,
    log_steps: bool = False,
    progress: Progress | None = None,
    window: slice = EVERY_REQUEST,
    scaler: Scaler | None = None,
    prefixes: Prefixes | None = None,
) -> Result:
    """Run every request to its end, or reject it as too long. `settings` decides the engine.

    `progress` is called a few times a second with the share of the output produced; an
    exception from it cancels the run. Threads can simulate at the same time.

    `itl_counts` holds the gaps of the requests in `window`, for `Result.of_window`. With a
    `scaler`, `replicas` is the most that it asks for. Runs of a workload may share `prefixes`.
    """
    group = ReplicaGroup(settings, costs, replicas, router)
    simulator = Simulator(
        workload, [group], prefill=prefill, log_steps=log_steps, window=window, prefixes=prefixes
    )
    return simulator.finish(simulator.new_schedulers(), progress, scaler)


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

    The result numbers the replicas group after group. With `prefill`, the groups only decode.
    """

    def __init__(
        self,
        workload: Workload,
        groups: Sequence[ReplicaGroup],
        group_of: ArrayLike = 0,
        *,
        prefill: PrefillPool | None = None,
        log_steps: bool = False,
        window: slice = EVERY_REQUEST,
        prefixes: Prefixes | None = None,
    ) -> None:
        group_of = np.full(len(workload), group_of, np.int64)
        _check(groups, group_of, prefill)
        rejected = np.array([each.settings.rejects(workload) for each in groups])[
            group_of, np.arange(len(workload))
        ]
        if prefill:
            prompts = workload.prompts_alone()
            rejected |= prefill.group.settings.rejects(prompts)
        accepted = np.flatnonzero(~rejected)
        self.order = accepted[np.argsort(workload.arrival_s[accepted], kind="stable")]
        self._all_tokens = int(workload.output_tokens[accepted].sum())
        served = [self.order[group_of[self.order] == n] for n in range(len(groups))]
        prefixes, self.ledger = prefixes or Prefixes(workload), Ledger(workload, group_of, window)
        self.pools = [Pool(workload, groups, served, prefixes, self.ledger, log_steps)]
        transfers = Transfers(Link(), Link(), workload.input_tokens[:0])
        if prefill:
            ledger = Ledger(prompts, np.full(len(workload), len(groups)), window)
            ledger.arrival_s, place = self.ledger.arrival_s, self.pools[0].next_place
            own = [prefill.group], [self.order], prefixes, ledger
            self.pools.append(Pool(prompts, *own, log_steps, place))
            transfers = Transfers(prefill.sending, prefill.receiving, workload.input_tokens)
        self.cluster = Cluster(
            Clients(self.ledger, self.order, workload.concurrency, workload.sessions),
            [router for pool in self.pools for router in pool.routers],
            [balancer for pool in self.pools for balancer in pool.balancers],
            [core for pool in self.pools for core in pool.cores],
            transfers,
        )

    def new_schedulers(self) -> list[SchedulerInterface]:
        """The engine's compiled scheduler, for each of `cluster.ranks`."""
        return [scheduler for pool in self.pools for scheduler in pool.new_schedulers()]

    def finish(
        self,
        schedulers: Sequence[SchedulerInterface],
        progress: Progress | None = None,
        scaler: Scaler | None = None,
    ) -> Result:
        """Run the event loop to its end. `scaler` is the first group's."""
        if isinstance(schedulers[0], Struct):
            advance = partial(self.cluster.run, listed(schedulers), COMPILED_ROWS)
        else:
            in_python, self.cluster.runs.enabled = vars(Cluster)["run"].py_func, False
            advance = partial(
                in_python, self.cluster, SimpleNamespace(items=schedulers), PYTHON_ROWS
            )
        if scaler:
            scaler.begin(self.cluster.clients.next_s)
            self._scale(scaler, schedulers)
        while not advance():
            if scaler:
                self._scale(scaler, schedulers)
            self.make_room(schedulers)
            if progress:
                progress(self.share_done)
        result = replace(self.result(), scaler=scaler)
        if progress:
            progress(1.0)
        return result

    def make_room(self, schedulers: Sequence[SchedulerInterface]) -> None:
        """Grow the tables that the loop has filled."""
        for pool in self.pools:
            pool.recorder.make_room()
        for scheduler in schedulers:
            scheduler.make_room()

    @property
    def share_done(self) -> float:
        return self.ledger.tokens_out / self._all_tokens if self._all_tokens else 1.0

    def result(self) -> Result:
        """Once the loop has ended."""
        if self.ledger.tokens_out != self._all_tokens:
            raise ValueError("The costs are so large that the simulated clock overflowed.")
        result, *others = (pool.result() for pool in self.pools)
        for prefill in others:
            preemptions = result.preemptions + prefill.preemptions
            result = replace(
                result,
                prefill=prefill,
                cached_tokens=prefill.cached_tokens,
                preemptions=preemptions,
            )
        return result

    def _scale(self, scaler: Scaler, schedulers: Sequence[SchedulerInterface]) -> None:
        """Make the changes that are due. A replica that is still draining keeps its cache."""
        cluster, settings = self.cluster, self.pools[0].groups[0].settings
        router, ranks = cluster.routers[0], settings.layout.ranks

        def total(metric: str) -> float:
            busy = [n for n in range(router.ready * ranks) if cluster.ranks[n].unfinished]
            if metric == "queue":
                return sum(cluster.ranks[n].num_waiting for n in busy)
            latest = (cluster.ranks[n].batches[cluster.cores[n].newest - 1] for n in busy)
            return sum(batch.used_blocks for batch in latest) / settings.num_gpu_blocks / ranks

        while True:
            ready = min(scaler.ready, len(router.loads))
            for place in range(router.ready * ranks, ready * ranks):
                if not (router.loads[place // ranks] or cluster.cores[place].in_flight):
                    schedulers[place].flush_cache()
            router.resize(ready)
            if not scaler.next_s <= min(cluster.events.times_s[1], cluster.clients.next_s) < np.inf:
                break
            scaler.advance(total)
        cluster.until_s = scaler.next_s


def _check(groups: Sequence[ReplicaGroup], group_of: Ints, prefill: PrefillPool | None) -> None:
    every = [*groups, prefill.group] if prefill else groups
    if len({type(each.settings) for each in every}) != 1:
        raise ValueError("A simulation needs one or more replica groups, all of one engine.")
    roles = [DECODE_ONLY] * len(groups) + [PREFILL_ONLY] if prefill else [WHOLE] * len(groups)
    if [each.settings.layout.role for each in every] != roles:
        raise ValueError("A prefill pool and a decode pool need each other, and their own roles.")
    if (fewest := min(each.replicas for each in every)) < 1:
        raise ValueError(f"replicas must be at least 1, not {fewest}.")
    if group_of.min() < 0 or group_of.max() >= len(groups):
        raise ValueError(f"Each request's group must be from 0 to {len(groups) - 1}.")
