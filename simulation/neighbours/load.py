"""What a config's `neighbours` names, and how it changes a deployment's costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np

from profiling.costs import contention, snapshot
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import ESTIMATED
from profiling.costs.store import Store
from simulation.config import Neighbours
from simulation.core.costs import HostLoad, StepCosts
from simulation.costing import Costing, Report
from simulation.neighbours.usage import Floats, Usage

FIELD = "neighbours"
BUSIEST_S = 60


@dataclass(frozen=True, eq=False)
class Load:
    now: HostLoad  # What a run meets: the busiest stretch, unless it was told to follow the trace.
    whole: HostLoad
    slowdown: float  # Of the host's work, in the busiest stretch.
    spread: float  # The standard deviation of its logarithm.
    is_measured: bool
    can_be_measured: bool
    is_own: bool  # Measured by the user, and not on the machine that the shipped data is of.
    trace_name: str | None

    def applied_to(self, costs: StepCosts) -> StepCosts:
        return _with_load(costs, self.now)

    def over_time(self) -> "Load":
        return replace(self, now=self.whole)

    @property
    def in_words(self) -> str:
        most = "up to " * bool(self.trace_name)
        return f"Neighbours make the host's work take {most}{self.slowdown:.1f} times as long."

    def added_to(self, report: Report, costing: Costing) -> Report:
        warnings = list(report.warnings)
        if not self.is_measured:
            warnings.append(
                "The neighbours' effect is a rough estimate, as this engine has not been measured "
                f"beside such a load. {self._advice(costing)}"
            )
        if self.trace_name:
            warnings.append(
                f"A simulation of every request follows the usage trace {self.trace_name!r} from "
                "its start. A steady state, an estimate from samples and a shared GPU are of its "
                "busiest minute."
            )
        source = report.source if self.is_measured else ESTIMATED
        return replace(report, source=source, warnings=warnings)

    def _advice(self, costing: Costing) -> str:
        if self.can_be_measured:
            command = costing.configuration.profile_command()
            return f"Measure it on your host with: {command} --fresh --only {contention.OP}"
        cpu, memory = contention.HIGHEST_LOADS
        return f"Profiling goes up to a cpu_load of {cpu:g} and a memory_load of {memory:g}."


@lru_cache(maxsize=64)
def _with_load(costs: StepCosts, load: HostLoad) -> StepCosts:
    return replace(costs, host_load=load)


class Upload(Protocol):
    @property
    def name(self) -> str: ...

    def usage(self) -> Usage: ...


_finder: Callable[[int], Upload | None] | None = None


def set_finder(finder: Callable[[int], Upload | None]) -> None:
    """Setting Django up calls this."""
    global _finder
    _finder = finder


def load_of(given: Neighbours | None, engine: str, store: Store | None = None) -> Load | None:
    """None for a quiet host."""
    if not given:
        return None
    known, upload = snapshot.current(store), _find(given.id) if given.id else None
    name = upload.name if upload else None

    def make() -> Load | None:
        constant = Usage(np.zeros(1), np.array([given.cpu_load]), np.array([given.memory_load]))
        curves = contention.measured(known, engine) or contention.modelled()
        return _load(upload.usage() if upload else constant, curves, name)

    return known.remember((FIELD, given, name, engine), make)


def _find(key: int) -> Upload:
    if _finder is None:
        raise CannotAnswer("Usage traces are in the database, which is not set up.", FIELD)
    if found := _finder(key):
        return found
    raise CannotAnswer(f"There is no usage trace with the id {key}; it may be deleted.", FIELD)


def _load(usage: Usage, curves: contention.Curves, name: str | None) -> Load | None:
    cpu, memory = usage.loads
    if not (cpu.any() or memory.any()):
        return None
    whole = HostLoad(usage.edges_s, curves.at(cpu, memory))
    busiest = _busiest(whole)
    slowdown = float(contention.stretch(busiest))
    spread = curves.error_at(cpu, memory) * math.log(slowdown)
    steady = HostLoad(np.array([0.0, BUSIEST_S]), busiest[None])
    can_be_measured = curves._replace(reach=contention.HIGHEST_LOADS).cover(cpu, memory)
    known = curves.cover(cpu, memory), can_be_measured, curves.is_own
    return Load(steady, whole, slowdown, spread, *known, name)


def _busiest(load: HostLoad) -> Floats:
    """The mean slowdown in the minute that has the largest."""
    edges_s = load.edges_s
    span_s = min(BUSIEST_S, edges_s[-1])
    starts_s = np.append(edges_s, edges_s - span_s).clip(0, edges_s[-1] - span_s)

    def means(values: Floats) -> Floats:
        areas = np.append(0, np.cumsum(np.diff(edges_s) * values))
        before, after = np.interp([starts_s, starts_s + span_s], edges_s, areas)
        return (after - before) / span_s

    stretches = means(contention.stretch(load.slowdowns))
    row = np.array([means(column)[stretches.argmax()] for column in load.slowdowns.T])
    row[contention.WAITING] = max(stretches.max() / row[contention.GROWTH] - 1, 0)
    return row
