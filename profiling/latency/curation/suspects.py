"""Points that deserve a curator's look. A flag changes no prediction."""

import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from profiling.costs import fits, roofline
from profiling.costs.records import Gpu
from profiling.costs.regression import Floats
from profiling.costs.snapshot import Pool, Snapshot
from profiling.latency.models import Measurement

MOST_SPREAD = 0.25  # Between the quartiles, as a share of the median.
MOST_FROM_NEIGHBOURS = 1.3
MOST_FROM_FIT = 1.5
MOST_BETWEEN_RUNS = 1.25
HOST_TOLERANCE = 2.0  # A host's times scatter more than a kernel's, so its limits are wider.
RESOLUTION_MS = 0.001  # Smaller differences are the timer's.
CACHE_BYTES = 128 * 2**20  # Activations this small may never leave the L2 cache.


def pools(snapshot: Snapshot) -> list[Pool]:
    owned = [*snapshot.gpu_pools.items(), *snapshot.host_pools.items()]
    return [pool for place, pools in owned for pool in pools.values() if pool.place == place]


def flags(snapshot: Snapshot, pool: Pool) -> dict[int, list[str]]:
    """The flags of the pool's points, by their ids. A point with none is left out."""

    def find() -> dict[int, list[str]]:
        points = list(
            Measurement.objects.filter(sweep__in=[s.id for s in pool.sweeps], excluded=False)
        )
        found = defaultdict(list)
        gpu = pool.sweeps[0].run.gpu
        for flag, test in FLAGS.items():
            for point, flagged in zip(points, test(pool, points, gpu), strict=True):
                if flagged:
                    found[point.id].append(flag)
        return dict(found)

    return snapshot.remember(("flags", pool), find)


def _tolerance(pool: Pool) -> float:
    return HOST_TOLERANCE if pool.subject.signature.axis == "host" else 1.0


def _outside(ms: float, low: float, high: float, factor: float) -> bool:
    return not low / factor - RESOLUTION_MS <= ms <= high * factor + RESOLUTION_MS


def _noisy(pool: Pool, points: Sequence[Measurement], gpu: Gpu) -> Iterator[bool]:
    most = MOST_SPREAD * _tolerance(pool) ** 2
    return (point.spread_ms > most * point.median_ms + RESOLUTION_MS for point in points)


def _off_curve(pool: Pool, points: Sequence[Measurement], gpu: Gpu) -> Iterator[bool]:
    if not points:
        return
    axis = pool.subject.signature.axis
    model = fits.fit(pool.subject, pool.points, pool.reach, pool.facts, gpu)
    if not isinstance(model, fits.Curve):
        for point, fitted in zip(points, model.predict([p.at for p in points]), strict=True):
            ms = point.mean_ms if axis == "host" else point.median_ms
            yield _outside(ms, fitted, fitted, MOST_FROM_FIT * _tolerance(pool))
        return
    # The curve runs through every point, and may be a staircase, so the neighbours are the test.
    curves = {kind: _without_outliers(*model.branch(kind)) for kind in {True, model.alignment == 1}}
    for point in points:
        own = curves[point.at[axis] % model.alignment == 0]
        yield _from_neighbours(point.at[axis], point.median_ms, own) > MOST_FROM_NEIGHBOURS


def _without_outliers(sizes: Floats, times: Floats) -> dict[float, float]:
    """The worst are set aside first, or a spike would make its neighbours look wrong too."""
    inliers = dict(zip(sizes, times, strict=True))
    while len(inliers) > 2:
        worst = max(inliers, key=lambda size: _from_neighbours(size, inliers[size], inliers))
        if _from_neighbours(worst, inliers[worst], inliers) <= MOST_FROM_NEIGHBOURS:
            break
        del inliers[worst]
    return inliers


def _from_neighbours(size: float, ms: float, curve: dict[float, float]) -> float:
    """The factor by which a time lies outside the range of the nearest sizes on each side."""
    sizes = list(curve)
    near = sizes[: bisect_left(sizes, size)][-1:] + sizes[bisect_right(sizes, size) :][:1]
    bounds = [curve[each] for each in near] or [ms]
    if len(near) == 1:  # An end lies between flat and proportional, seen from its neighbour.
        bounds.append(bounds[0] * size / near[0])
    return max((ms - RESOLUTION_MS) / max(bounds), min(bounds) / (ms + RESOLUTION_MS))


def _too_fast(pool: Pool, points: Sequence[Measurement], gpu: Gpu) -> Iterator[bool]:
    subject = pool.subject
    if not points or subject.signature.axis == "host":
        return (False for _ in points)
    memory, compute = roofline.times_at(subject, [point.at for point in points], gpu, least=True)
    ms_per_byte = 1e3 / gpu.bandwidth_bytes_per_s
    memory = np.maximum(memory - CACHE_BYTES * ms_per_byte, subject.work.bytes_fixed * ms_per_byte)
    least = np.maximum(memory, compute)
    return (p.median_ms < ms - RESOLUTION_MS for p, ms in zip(points, least, strict=True))


def _at_odds(pool: Pool, points: Sequence[Measurement], gpu: Gpu) -> Iterator[bool]:
    runs = {sweep.id: sweep.run.id for sweep in pool.sweeps}
    places = [json.dumps(point.at, sort_keys=True) for point in points]
    same = defaultdict(list)
    for place, point in zip(places, points, strict=True):
        same[place].append(point)
    for place, point in zip(places, points, strict=True):
        others = [p.median_ms for p in same[place] if runs[p.sweep_id] != runs[point.sweep_id]]
        usual = median(others) if others else point.median_ms
        yield _outside(point.median_ms, usual, usual, MOST_BETWEEN_RUNS * _tolerance(pool))


FLAGS = {
    "noisy": _noisy,
    "off the curve": _off_curve,
    "faster than the hardware": _too_fast,
    "at odds with another run": _at_odds,
}
