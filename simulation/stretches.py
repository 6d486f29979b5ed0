"""One run of some traffic, and what it tells of a steady state."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.metrics import summarize
from simulation.core.quantiles import quantiles
from simulation.core.result import Result
from simulation.core.workload import Workload
from simulation.diagnosis import has_growing_queue

BATCHES, STANDARD_ERRORS = 8, 1.65  # One side of the interval holds 19 times in 20.
STABLE = 0.15  # The draw error at which percentiles are stable.
LEAST_GROWTH = 0.005  # Of the backlog, for each request that arrives.


@dataclass(frozen=True, eq=False)
class Stretch:
    """One run of the traffic, on the replicas that are simulated."""

    workload: Workload
    result: Result

    @cached_property
    def window(self) -> Result:
        return self.result.of_window()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Of the window."""
        return summarize(self.window)

    @cached_property
    def growth(self) -> float:
        """What the backlog gains for each arrival: the share of them that is not being served."""
        result, window = self.result, self.window
        if self.workload.concurrency or window.rejected.all():
            return 0.0
        times = window.arrival_s
        arrived = np.cumsum(~window.rejected)
        backlog = arrived - np.searchsorted(np.sort(result.finish_s[~result.rejected]), times)
        first, *_, last = (part.mean() for part in np.array_split(backlog, 4))
        return float((last - first) / (0.75 * arrived[-1]))

    @cached_property
    def draw_error(self) -> dict[str, float]:
        """How far another draw of the traffic could move a metric's statistics, relatively."""
        return {name: draw_error(getattr(self.window, name)) for name in ("ttft_ms", "tpot_ms")}

    @cached_property
    def has_growing_queue(self) -> bool:
        return has_growing_queue(self.result)

    @property
    def saturated_rate(self) -> float:
        """Requests served a second, if a queue grew and stood through the window's second half."""
        ttft_ms = self.window.ttft_ms
        late = slice(len(ttft_ms) // 2, None)
        if not self.has_growing_queue:
            return math.inf
        if not np.nanpercentile(ttft_ms[late], 1) > 3 * np.nanpercentile(self.result.ttft_ms, 1):
            return math.inf
        starts_s = np.sort(self.window.first_token_s[late][~self.window.rejected[late]])
        gap_s = np.polyfit(np.arange(len(starts_s)), starts_s, 1)[0]
        return float(len(ttft_ms[late]) / len(starts_s) / gap_s)

    @property
    def chance(self) -> float:
        """How far the lengths drawn for half of the window could move the rate that is served."""
        window = self.window
        spread = max(
            each.std() / each.mean() for each in (window.input_tokens, window.output_tokens)
        )
        return float(3 * spread / math.sqrt(len(window.rejected)))

    @property
    def is_stable(self) -> bool:
        return self.growth < LEAST_GROWTH and max(self.draw_error.values()) <= STABLE

    @property
    def closed_loop_rate(self) -> float:
        """By Little's law, which clients that move in waves do not upset. Rejections count."""
        assert self.workload.concurrency
        mean_s = float(np.nansum(self.window.e2e_ms)) / 1e3 / len(self.window.rejected)
        return self.workload.concurrency / mean_s if mean_s else math.inf


def draw_error(values: NDArray[np.float64]) -> float:
    """The widest confidence interval among the mean and the percentiles, by batch means.

    Requests in a row are alike, so the unit is a batch of them. A percentile's interval is
    Woodruff's: that of the share of the requests above it, read off their distribution.
    """
    values = values[values > 0]
    if len(values) < BATCHES:
        return 0.0
    batches = values[: len(values) // BATCHES * BATCHES].reshape(BATCHES, -1)

    def margin(means: NDArray[np.float64]) -> Any:
        return STANDARD_ERRORS * means.std(axis=-1, ddof=1) / math.sqrt(BATCHES)

    ordered, levels = np.sort(values), np.array([0.5, 0.9, 0.99])
    centres = quantiles(ordered, levels)
    shift = margin((batches > centres[:, None, None]).mean(axis=2))
    low, high = quantiles(ordered, np.clip([levels - shift, levels + shift], 0, 1))
    widest = np.sqrt(high / low).max() - 1
    return float(max(widest, margin(batches.mean(axis=1)) / values.mean()))
