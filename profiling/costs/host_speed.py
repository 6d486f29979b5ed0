"""Scales the host costs that several machines measured to the speed of one.

Machines that name the same CPU differ in speed by a factor of two or more, and each has measured
other signatures. Averaging would make a signature dear or cheap by who happened to measure it. So
each run gets a factor on its times, found from the signatures that it shares with other runs. A
machine may be slower at launching kernels than at Python, so each phase has a factor of its own.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

import numpy as np

from profiling.costs.fits import HostFit, Point
from profiling.costs.records import Sweep

BySweep = Mapping[Sweep, Sequence[Point]]  # of one signature

# Host costs go as the speed to minus this power. The test's short loop stays in the caches, and an
# engine's Python does not. The machines that measured the shipped costs give 2.1.
SPEED_POWER = 2
FURTHEST_SPEED = 2  # As a factor. Their speeds differ by less, so beyond it that is extrapolated.
_TIMES = ("median_ms", "mean_ms")
_PULL = 0.01  # towards the expected speed, which decides it for a run that shares nothing


def time_factors(
    signatures: Iterable[BySweep], expected: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Each run's times over those of the user's own machines, or else of the first that measured.

    So measurements that ship later fill gaps, and leave the speed as it was.
    """
    listed, expected = list(signatures), expected or {}
    sweeps = [sweep for by_sweep in listed for sweep in by_sweep]
    runs = list(dict.fromkeys(sweep.run.id for sweep in sweeps))
    rows, levels = (
        list(_PULL * np.eye(len(runs))),
        [_PULL * np.log(expected.get(run, 1)) for run in runs],
    )
    for by_sweep in listed:
        if len({sweep.run.id for sweep in by_sweep}) > 1:
            whose = np.array([[sweep.run.id == run for run in runs] for sweep in by_sweep], float)
            logs = np.log(_levels(by_sweep))
            rows += list(whose - whose.mean(axis=0))
            levels += list(logs - logs.mean())
    factors = dict(zip(runs, np.linalg.lstsq(np.array(rows), np.array(levels))[0], strict=True))
    own = [sweep.run.id for sweep in sweeps if not sweep.shipped]
    anchors = own or [min(sweeps, key=lambda sweep: sweep.run.date).run.id]
    typical = np.median([factors[run] - np.log(expected.get(run, 1)) for run in anchors])
    return {run: float(np.exp(log - typical)) for run, log in factors.items()}


def _levels(by_sweep: BySweep) -> list[float]:
    """Each sweep's mean time over what all of them together give for the same steps."""
    together = HostFit([point for points in by_sweep.values() for point in points])
    return [_level(points, together) for points in by_sweep.values()]


def _level(points: Sequence[Point], fit: HostFit) -> float:
    samples = np.array([point["samples"] for point in points])
    fitted = fit.predict([point["at"] for point in points])
    return float(samples @ [point["mean_ms"] for point in points] / (samples @ fitted))


def slowed(points: Iterable[Point], factor: float) -> list[Point]:
    return [{**point, **{name: point[name] * factor for name in _TIMES}} for point in points]


def ratio(pairs: Iterable[tuple[Sequence[Point], Sequence[Point]]]) -> float | None:
    """The first machine's time over the second's, given the points of signatures that both have."""
    found = [_level(own, HostFit(other)) for own, other in pairs]
    return float(np.median(found)) if found else None


def pooled(by_sweep: BySweep, factors: Mapping[str, float]) -> list[Point]:
    """The points at one speed. Sweeps count alike, though a faster machine gives more samples."""
    samples = {sweep: _samples_by_mode(points) for sweep, points in by_sweep.items()}
    most = reduce(or_, samples.values())
    found: list[Point] = []
    for sweep, points in by_sweep.items():
        factor = factors.get(sweep.run.id, 1)
        for point in points:
            mode = point["at"].get("mode")
            weight = round(point["samples"] * most[mode] / samples[sweep][mode])
            times = {name: point[name] / factor for name in _TIMES}
            found.append({**point, **times, "samples": weight})
    return found


def _samples_by_mode(points: Iterable[Point]) -> Counter[str | None]:
    totals: Counter[str | None] = Counter()
    for point in points:
        totals[point["at"].get("mode")] += point["samples"]
    return totals
