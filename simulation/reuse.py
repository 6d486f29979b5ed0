"""The latest runs of a search, so that it makes none twice."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, is_dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from simulation.core.costs import HostLoad, StepCosts
from simulation.core.pool import PrefillPool, ReplicaGroup
from simulation.core.prefixes import Prefixes
from simulation.core.simulator import EVERY_REQUEST, simulate
from simulation.core.workload import Workload
from simulation.progress import Progress
from simulation.stretches import Stretch

MOST_REQUESTS = 1_500_000  # Of the runs that are kept: about 300 MB.
TABLE_REQUESTS = 2000  # A run's tables take as much memory as so many.


@dataclass(frozen=True, eq=False)
class _Run:
    key: Hashable
    group: ReplicaGroup
    prefill: PrefillPool | None
    stretch: Stretch


class Runs:
    """Threads may share it. What it returns does not depend on what it holds."""

    def __init__(self, most_requests: int = MOST_REQUESTS) -> None:
        self._room, self._lock = most_requests, threading.Lock()
        self._keeps = most_requests > 0
        self._runs: dict[_Run, int] = {}  # With their sizes. The last used is last.
        self._by_key: dict[Hashable, list[_Run]] = {}
        self._workloads: WeakValueDictionary[Hashable, Workload] = WeakValueDictionary()
        self._windows: dict[Hashable, slice] = {}
        self._prefixes: WeakKeyDictionary[Workload, Prefixes] = WeakKeyDictionary()

    def drawn(
        self, key: Hashable, draw: Callable[[], tuple[Workload, slice]]
    ) -> tuple[Workload, slice]:
        """The same requests and window for the same key, while a run of them is kept."""
        if not self._keeps:
            return draw()
        if (workload := self._workloads.get(key)) is None:
            workload, self._windows[key] = draw()
            workload = self._workloads.setdefault(key, workload)
        return workload, self._windows[key]

    def serve(
        self,
        workload: Workload,
        group: ReplicaGroup,
        prefill: PrefillPool | None,
        progress: Progress | None,
        window: slice = EVERY_REQUEST,
        kind: type[Stretch] = Stretch,
    ) -> Stretch:
        settings, costs, replicas, router = group
        fleet = replicas, (replicas > 1 or prefill) and router
        key = workload, window.indices(len(workload)), fleet, _outline(costs)
        with self._lock:
            alike = [*self._by_key.get(key, ())]
        for run in alike:
            is_alike = run.group.settings.runs_alike(settings, workload, run.stretch.result)
            if is_alike and _agree((run.group.costs, run.prefill), (costs, prefill)):
                break
        else:
            options: dict[str, Any] = {"prefill": prefill, "window": window, "progress": progress}
            options["prefixes"] = self._prefixes_of(workload)
            result = simulate(
                workload, settings, costs, replicas=replicas, router=router, **options
            )
            run = _Run(key, group, prefill, kind(workload, result))
        self._keep(run)
        return run.stretch

    def _prefixes_of(self, workload: Workload) -> Prefixes:
        prefixes = self._prefixes.get(workload) or Prefixes(workload)
        if self._keeps:
            self._prefixes[workload] = prefixes
        return prefixes

    def _keep(self, run: _Run) -> None:
        size = (len(run.stretch.workload) + TABLE_REQUESTS) * len(run.stretch.result.pools)
        with self._lock:
            if run not in self._runs:
                self._by_key.setdefault(run.key, []).append(run)
            self._room += self._runs.pop(run, 0) - size
            self._runs[run] = size
            while self._room < 0:
                oldest = next(iter(self._runs))
                self._room += self._runs.pop(oldest)
                self._by_key[oldest.key].remove(oldest)
                if not self._by_key[oldest.key]:
                    del self._by_key[oldest.key]


NO_REUSE = Runs(0)


def _outline(costs: StepCosts) -> Hashable:
    """The same for costs that agree, and seldom for others."""
    return float(costs.body_ms[1]), costs.attention_params.tobytes()


def _agree(one: Any, other: Any) -> bool:
    """Tables by size need do so only as far as both go."""
    if one is other:
        return True
    if type(one) is not type(other) or isinstance(one, HostLoad):  # Its tables are by time.
        return False
    if isinstance(one, np.ndarray):
        return np.array_equal(one[: len(other)], other[: len(one)])
    if is_dataclass(one):
        return _agree(tuple(vars(one).values()), tuple(vars(other).values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_agree, one, other))
    return bool(one == other)
