"""One latency model for each signature, with its held-out error."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiling.costs import attention_model, roofline
from profiling.costs.attention_model import MODES
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import Subject
from profiling.costs.records import Gpu
from profiling.costs.regression import Floats, Indices, held_out_error, non_negative_fit

Point = Mapping[str, Any]  # at, median_ms and, on the host's axis, mean_ms and samples

HOST_FEATURES = ("requests", "tokens", "new_requests", "new_tokens")  # After the constant.
_REQUESTS, _TOKENS = (1 + HOST_FEATURES.index(name) for name in ("requests", "tokens"))
FAR_SMALLER = 8
LEAST_SHARE = 0.1  # Of a host cost's usual time. A time below it is no more exact for that.
REWEIGHTINGS = 4
WORST_MISS = 3  # A fit that is off by this factor at a tenth of its own points is no answer.
ATTAINABLE = 0.9  # The share of a peak rate that a good kernel reaches.


class Curve:
    """Time by tokens or requests: straight lines between the points, which may form a staircase.

    Sizes that are multiples of `alignment` run other kernels than the rest, so no line joins them.
    """

    def __init__(
        self,
        subject: Subject,
        points: Sequence[Point],
        gpu: Gpu,
        alignment: int = 1,
        gaps: Sequence[Sequence[int]] = (),
    ) -> None:
        self.subject, self.gpu, self.alignment, self.gaps = subject, gpu, alignment, gaps
        repeats = defaultdict(list)
        for point in points:
            repeats[point["at"][subject.signature.axis]].append(point["median_ms"])
        self.sizes = np.array(sorted(repeats), float)
        self.times = np.array([np.median(repeats[size]) for size in sorted(repeats)])
        self.held_out_error = self._error_of_leaving_out_each_inner_point()

    def branch(self, aligned: bool) -> tuple[Floats, Floats]:
        """The sizes and times of one kind, or all of them if that kind has none."""
        own = (self.sizes % self.alignment == 0) == aligned
        return (self.sizes[own], self.times[own]) if own.any() else (self.sizes, self.times)

    def _error_of_leaving_out_each_inner_point(self) -> float | None:
        errors: list[float] = []
        for x, y in map(self.branch, {True, self.alignment == 1}):
            between = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
            errors += list(np.abs(between / y[1:-1] - 1))
        return float(np.mean(errors)) if errors else None

    def covers(self, sizes: Floats) -> NDArray[np.bool_]:
        in_gap = np.any([(low < sizes) & (sizes < high) for low, high in self.gaps], axis=0)
        return np.asarray((sizes >= self.sizes[0]) & (sizes <= self.sizes[-1]) & ~in_gap)

    def ms(self, sizes: Floats) -> Floats:
        times = self._along(sizes, *self.branch(True))
        if self.alignment > 1:
            times = np.where(sizes % self.alignment, self._along(sizes, *self.branch(False)), times)
        return np.where(sizes > 0, times, 0.0)

    def _along(self, sizes: Floats, x: Floats, y: Floats) -> Floats:
        times = np.interp(sizes, x, y)
        if (beyond := sizes > x[-1]).any():
            times[beyond] = self._extrapolate(sizes[beyond], x, y)
        return times

    def _extrapolate(self, sizes: Floats, x: Floats, y: Floats) -> Floats:
        """Keep the launch overhead, and grow the rest with the FLOPs and bytes."""
        last, last_ms = x[-1], y[-1]
        if not roofline.has_work(self.subject):
            start = last / 2 if x[0] <= last / 2 else 0.0
            start_ms = np.interp(start, x, y) if start else 0.0
            return np.asarray(
                last_ms + max(last_ms - start_ms, 0) * (sizes - last) / (last - start)
            )
        swept = roofline.times_at_sizes(self.subject, x, self.gpu).ideal_ms
        wanted = roofline.times_at_sizes(self.subject, sizes, self.gpu).ideal_ms
        overhead = launch_overhead_ms(y, swept)
        grown = overhead + (last_ms - overhead) * wanted / swept[-1]
        floor = np.maximum(*roofline.times_at_sizes(self.subject, sizes, self.gpu, least=True))
        return np.asarray(np.maximum(grown, floor))

    def predict(self, points: Sequence[roofline.At]) -> Floats:
        return self.ms(np.array([at[self.subject.signature.axis] for at in points], float))


def launch_overhead_ms(times: Floats, ideal_ms: Floats) -> float:
    """The part of a kernel's time that no faster memory or arithmetic would save."""
    smallest = np.argsort(ideal_ms)[: max(len(times) // 10, 1)]
    rest = times[smallest] - ideal_ms[smallest] / ATTAINABLE
    return float(np.clip(np.median(rest), 0.0, times.min()))


@lru_cache(maxsize=512)
def _attention_fit(arguments: str) -> tuple[Floats, float | None]:
    """A fit takes a tenth of a second, and a change to the store leaves most as they were."""
    return attention_model.fit(*json.loads(arguments))


class AttentionFit:
    """Time by the shape of the batch."""

    def __init__(
        self,
        subject: Subject,
        points: Sequence[Point],
        limits: Mapping[str, int],
        gpu: Gpu,
    ) -> None:
        signature = subject.signature
        times_at = [{name: point[name] for name in ("at", "median_ms")} for point in points]
        given = json.dumps([times_at, signature.span, dict(limits), signature.cache.chunk])
        params, self.held_out_error = _attention_fit(given)
        self.params = attention_model.with_floor(params, *roofline.attention_rates(signature, gpu))
        times = np.array([point["median_ms"] for point in points])
        misses = np.abs(np.log(self.predict([point["at"] for point in points]) / times))
        if not np.quantile(misses, 0.9) < np.log(WORST_MISS):
            raise CannotAnswer(f"No latency model fits the points of {signature}.")

    def predict(self, points: Sequence[roofline.At]) -> Floats:
        return np.array([self._one(at) for at in points])

    def _one(self, at: roofline.At) -> float:
        shapes = np.array(at["batch"], np.int64)
        computed, scheduled = (np.repeat(shapes[:, column], shapes[:, 2]) for column in (0, 1))
        mode = MODES.index(at["mode"])
        return attention_model.attention_ms(self.params, computed, scheduled, len(computed), mode)[
            0
        ]


class HostFit:
    """Mean time on the host: for each graph mode, a constant plus a cost for each feature."""

    def __init__(self, points: Sequence[Point]) -> None:
        features = _host_features([point["at"] for point in points])
        times = np.array([point["mean_ms"] for point in points])
        samples = np.array([point["samples"] for point in points], float)
        modes = [point["at"].get("mode") for point in points]
        own = [np.flatnonzero([mode in (name, None) for mode in modes]) for name in MODES]
        self.covers_mode = np.array([len(rows) > 0 for rows in own])
        self._fewest_tokens = np.array([min(features[rows, _TOKENS], default=0) for rows in own])

        def solve(rows: Indices) -> Floats:
            # Noise is relative. Weighting by each noisy time itself would bias the fit low.
            weights, usual = np.sqrt(samples[rows]), np.median(times[rows])
            expected = np.full(len(rows), usual)
            for _ in range(REWEIGHTINGS):
                found = non_negative_fit(features[rows], times[rows], weights / expected)
                expected = np.maximum(features[rows] @ found, LEAST_SHARE * usual)
            return found

        def error(rows: Indices) -> float | None:
            # As a share of all the time. With its furthest point held out a fit must extrapolate,
            # which the whole fit need not, so such a point is left out as a curve's ends are.
            ordered = np.sort(features[rows], axis=0)
            inner = (features[rows] <= ordered[-2]).all(axis=1)
            return held_out_error(
                times[rows],
                lambda train, test: features[rows[test]] @ solve(rows[train]),
                samples[rows] * times[rows] * (inner if inner.any() else 1),
            )

        # A mode that was never seen takes the nearest one that was, the costlier on a tie.
        seen = np.flatnonzero(self.covers_mode)[::-1]
        nearest = [seen[np.argmin(np.abs(seen - mode))] for mode in range(len(MODES))]
        self.coefficients = np.array([solve(own[mode]) for mode in nearest])
        distinct = {rows.tobytes(): rows for rows in own if len(rows) > 1}.values()
        self._errors = [partial(error, rows) for rows in distinct]

    def covers(self, totals: Floats) -> NDArray[np.bool_]:
        """For each mode, given the sum of each feature over some steps.

        Large steps say little of far smaller ones, as prefills with no graph do of a decode.
        """
        steps = np.minimum(totals[:, 0], totals[:, _REQUESTS])  # An empty step has no size.
        far_smaller = totals[:, _TOKENS] * FAR_SMALLER < steps * self._fewest_tokens
        return np.asarray(self.covers_mode & ~far_smaller)

    @cached_property
    def held_out_error(self) -> float | None:
        errors = [error() or 0.0 for error in self._errors]
        return float(np.mean(errors)) if errors else None

    def predict(self, points: Sequence[roofline.At]) -> Floats:
        modes = [MODES.index(at.get("mode") or "none") for at in points]
        return np.asarray((self.coefficients[modes] * _host_features(points)).sum(axis=1))


def _host_features(points: Sequence[roofline.At]) -> Floats:
    return np.array([[1, *(at.get(name, 0) for name in HOST_FEATURES)] for at in points], float)


Fit = Curve | AttentionFit | HostFit


def fit(
    subject: Subject,
    points: Sequence[Point],
    limits: Mapping[str, int],
    facts: Mapping[str, Any],
    gpu: Gpu,
) -> Fit:
    match subject.signature.axis:
        case "host":
            return HostFit(points)
        case "batch":
            return AttentionFit(subject, points, limits, gpu)
    return Curve(subject, points, gpu, facts.get("alignment", 1), facts.get("gaps", ()))
