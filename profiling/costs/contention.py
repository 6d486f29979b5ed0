"""How other tenants slow the host's work: as measured beside stress-ng, or by a model of Linux.

docs/guides/neighbours.md gives the model's reasons.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from profiling.costs import formats
from profiling.costs.formats import ContentionFacts, Operation, SignatureFields
from profiling.costs.regression import Floats
from profiling.costs.snapshot import Snapshot

OP = "host_contention"
MOST_CPU_LOAD = 8
# Pairs of a CPU load and a memory load.
LOADS = (*((cpu, 0.0) for cpu in (0.5, 0.85, 1.0, 1.5, 2.0, 3.0)), (0.0, 0.4), (0.0, 0.9))
HIGHEST_LOADS = max(cpu for cpu, _ in LOADS), max(memory for _, memory in LOADS)
GROWTH, WAITING, TURN_MS, WAKE_MS = range(4)  # The columns of a slowdown, as in ContentionFacts.

_CORES = 16  # Logical ones, that an engine and its neighbours share.
_SMT_THROUGHPUT = 1.3  # Of a core with both its threads busy.
_TURN_MS = 4.0  # A slice of about 3 ms, which ends at the next tick of 250 a second.
_STALLED, _LOADED_LATENCY = 0.2, 3  # The share of time that waits for memory, and its most growth.
# Of the slowdown's logarithm, by judgement.
_ERROR_MODEL, _ERROR_OTHER_HOST, _ERROR_OWN_HOST = 0.4, 0.25, 0.1


def operations(engine: str) -> list[Operation]:
    """One for each load. No trace holds them, since any model's engine will do."""
    engine_args = {"dtype": "bfloat16", "enforce_eager": False}
    return [
        Operation(
            signature=SignatureFields(
                op=OP,
                axis="requests",
                dims={"cpu_load": cpu, "memory_load": memory},
                attrs={"engine": engine},
            ),
            calls=1,
            stage="head",
            recipe={"kind": "host", "phase": "contention", "engine_args": engine_args},
        )
        for cpu, memory in LOADS
    ]


class Curves(NamedTuple):
    """Straight lines join their points."""

    cpu_loads: Floats
    slowdowns: Floats  # [CPU load, column]
    memory_loads: Floats
    memory_growths: Floats  # Beyond that of the cores which move the memory.
    error: float
    is_own: bool = False  # Whether the user measured them.
    reach: tuple[float, float] = (0, 0)  # The highest loads that were measured.

    def at(self, cpu: Floats, memory: Floats) -> Floats:
        """[load, column]. Moving memory takes about as large a share of the cores."""
        cpu = np.maximum(cpu, memory)
        rows = np.column_stack([np.interp(cpu, self.cpu_loads, each) for each in self.slowdowns.T])
        rows[:, GROWTH] *= np.interp(memory, self.memory_loads, self.memory_growths)
        return rows

    def cover(self, cpu: Floats, memory: Floats) -> bool:
        return bool(cpu.max() <= self.reach[0] and memory.max() <= self.reach[1])

    def error_at(self, cpu: Floats, memory: Floats) -> float:
        return self.error if self.cover(cpu, memory) else _ERROR_MODEL


def stretch(slowdowns: Floats) -> Floats:
    """The mean factor on the time of the host's work."""
    return slowdowns[..., GROWTH] * (1 + slowdowns[..., WAITING])


def modelled() -> Curves:
    loads = np.linspace(0, MOST_CPU_LOAD, 20 * MOST_CPU_LOAD + 1)
    busy = np.minimum(loads, 1)
    lost = np.ones_like(loads)
    for count in range(1, _CORES + 1):
        lost = busy * _CORES * lost / (count + busy * _CORES * lost)
    full = lost / (1 - busy * (1 - lost))  # The chance that no core is idle: Erlang's C formula.
    columns = (
        1 + busy * (2 / _SMT_THROUGHPUT - 1),
        full * np.maximum(loads - 0.5, 1),  # The balancer finds it one of the less crowded cores.
        np.full_like(loads, _TURN_MS),
        full * np.maximum(loads / 2, 0.5) * _TURN_MS / 2,  # It preempts a lone task half the time.
    )
    by_memory = np.array([1, 1 + _STALLED * (_LOADED_LATENCY - 1)])
    return Curves(loads, np.column_stack(columns), np.array([0.0, 1]), by_memory, _ERROR_MODEL)


def measured(snapshot: Snapshot, engine: str) -> Curves | None:
    """On the CPU that was measured last, with any GPU. The user's own come before the shipped.

    Another engine's are an estimate: it is mostly Linux that decides how long a thread waits.
    """
    every = [s for s in snapshot.sweeps if s.signature.op == OP and "contention" in s.facts]
    if not every:
        return None
    last = max(every, key=lambda s: (s.run.engine == engine, not s.shipped, s.run.date))
    sweeps = [sweep for sweep in every if sweep.run.engine == last.run.engine]
    facts = {
        sweep.signature_id: formats.ContentionFacts.model_validate(sweep.facts["contention"])
        for sweep in sweeps
        if (sweep.shipped, sweep.run.host_cpu) == (last.shipped, last.run.host_cpu)
    }
    error = _ERROR_OTHER_HOST if last.shipped else _ERROR_OWN_HOST
    curves = _through([*facts.values()])._replace(error=error, is_own=not last.shipped)
    return curves if last.run.engine == engine else curves._replace(reach=(0, 0))


def _rising(values: Floats) -> Floats:
    """The nearest that never fall from the first. A running maximum would keep only high noise."""
    return np.append(values[0], np.maximum(isotonic_regression(values[1:]).x, values[0]))


def _through(facts: list[ContentionFacts]) -> Curves:
    """More load never helps. The model gives the ends, and whatever was not measured at all."""
    curves = modelled()
    if by_cpu := sorted((f for f in facts if not f.memory_load), key=lambda f: f.cpu_load):
        inner = [(f.growth, f.waiting, f.turn_ms, f.wake_ms) for f in by_cpu]
        rows = np.array([curves.slowdowns[0], *inner, curves.slowdowns[-1]])
        # Noise moves time between growing and waiting, so it is their product that must rise.
        rising = _rising(stretch(rows))
        rows[:, WAITING] = np.maximum(rising / rows[:, GROWTH] - 1, 0)
        rows[:, WAKE_MS] = _rising(rows[:, WAKE_MS])
        loads = np.array([0, *(f.cpu_load for f in by_cpu), MOST_CPU_LOAD])
        curves = curves._replace(cpu_loads=loads, slowdowns=rows, reach=(loads[-2], 0))
    if by_memory := sorted((f for f in facts if f.memory_load), key=lambda f: f.memory_load):
        loads = np.array([0, *(f.memory_load for f in by_memory)])
        totals = np.array([1, *(f.growth * (1 + f.waiting) for f in by_memory)])
        growths = _rising(totals / stretch(curves.at(loads, 0 * loads)))
        at_peak = 1 + (growths[-1] - 1) / loads[-1]
        curves = curves._replace(
            memory_loads=np.append(loads, 1),
            memory_growths=np.append(growths, at_peak),
            reach=(curves.reach[0], loads[-1]),
        )
    return curves
