"""Sweeps one size, adding points where a straight line between two neighbours is wrong."""

import heapq
import math
from collections.abc import Callable
from itertools import pairwise

from profiling.probe import Json

TOLERANCE = 0.03
MAX_POINTS = 60
_PADDED_UP_TO = 512  # steps this small are padded to a multiple of 8 tokens
_NOISE_MS = 0.0003
# Sizes that fill the same tiles, by the largest power of two that divides them.
ALIGNED_TO = {1: 1023, 2: 1022, 4: 1020, 8: 1016, 16: 1008, 32: 992}
_MISALIGNED = 1.05  # a size this much slower than a rounder one runs other kernels


def _between(low: int, high: int) -> int | None:
    if high <= 8:
        return None
    if high <= _PADDED_UP_TO:
        return (low + high) // 16 * 8 if high - low >= 16 else None
    # A matrix product is fastest at round sizes, and real steps are seldom round.
    return int(low + 0.45 * (high - low)) | 1 if high > 1.06 * low else None


def _ends(limit: int, covered: int = 0) -> list[int]:
    powers = [2**k for k in range(limit.bit_length()) if covered < 2**k < limit]
    return [*([covered] if covered else []), *powers, limit]


def candidates(limit: int) -> list[int]:
    """Every size that a sweep up to `limit` may choose, the largest first."""
    sizes, gaps = _ends(limit), list(pairwise(_ends(limit)))
    for low, high in gaps:
        if size := _between(low, high):
            sizes.append(size)
            gaps += [(low, size), (size, high)]
    return sorted(sizes, reverse=True)


def alignment(measure: Callable[[int], Json | None]) -> int:
    """What a size must be a multiple of to run at full speed."""
    points = {multiple: measure(size) for multiple, size in ALIGNED_TO.items()}
    times = {multiple: point["median_ms"] for multiple, point in points.items() if point}
    # The two roundest set the pace, so that one lucky sample does not.
    full_speed = max(list(times.values())[-2:], default=0.0)
    return next((m for m, ms in times.items() if ms <= _MISALIGNED * full_speed), 1)


def twin(size: int, multiple: int) -> int:
    """The nearest size in the same tile that is aligned if this one is not, and the reverse."""
    return size + -size % multiple if size % multiple else size - 1


def sweep(
    measure: Callable[[int], Json | None], limit: int, covered: int = 0, most: int = MAX_POINTS
) -> dict[int, Json]:
    """Measure sizes above `covered` and up to `limit`. `measure` gives None for a lost point."""
    points: dict[int, Json] = {}
    for end in _ends(limit, covered):
        if point := measure(end):
            points[end] = point
    gaps = [(-math.inf, low, high) for low, high in pairwise(points)]
    while gaps and len(points) < most:
        _, low, high = heapq.heappop(gaps)
        size = _between(low, high)
        if size is None or not (point := measure(size)):
            continue
        points[size] = point
        left, right, ms = (points[at]["median_ms"] for at in (low, high, size))
        miss = abs(left + (right - left) * (size - low) / (high - low) - ms)
        # One point can lie on the line by chance, so a wide gap is split once more regardless.
        if miss > max(TOLERANCE * ms, _NOISE_MS) or 64 < high <= 4096 and high >= 2 * low:
            heapq.heappush(gaps, (-miss / ms, low, size))
            heapq.heappush(gaps, (-miss / ms, size, high))
    return {size: points[size] for size in sorted(points) if size > covered}
