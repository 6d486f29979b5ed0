"""Holds one run's metrics to an SLO."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from simulation.comparing.table import figure
from simulation.slo import METRICS, Slo

Metrics = Mapping[str, Any]


class Shortfall(NamedTuple):
    """How far a run is from an SLO. Less is nearer."""

    rejected: int
    ratio: float  # The largest of the bounded figures, each divided by its bound.

    @property
    def passes(self) -> bool:
        return not self.rejected and self.ratio <= 1


def latency(metrics: Metrics, name: str) -> float:
    """Of a name such as `ttft_ms.p99`. One-token replies have no TPOT, which counts as 0."""
    metric, statistic = name.split(".")
    return (metrics[metric][statistic] or 0.0) if metrics["completed"] else math.inf


def title(name: str) -> str:
    metric, statistic = name.split(".")
    return f"{statistic} {METRICS[metric].replace('End to end', 'end-to-end time')}"


def limits(slo: Slo) -> dict[str, float]:
    return {f"{metric}.{statistic}": limit for metric, statistic, limit in slo.bounds()}


def shortfall(metrics: Metrics, slo: Slo) -> Shortfall:
    ratios = (latency(metrics, name) / limit for name, limit in limits(slo).items())
    return Shortfall(metrics["rejected"], max(ratios, default=0.0))


def band(bands: Mapping[str, float], name: str) -> float:
    """The figures with no band of their own depend mostly on decoding, so they take TPOT's."""
    return bands.get(name.partition(".")[0], bands["tpot_ms"])


def ratio_at_edge(metrics: Metrics, slo: Slo, bands: Mapping[str, float], side: int) -> float:
    """The shortfall's ratio if every figure were at the top (1) or bottom (-1) of its band."""
    ratios = (
        latency(metrics, name) * (1 + side * band(bands, name)) / limit
        for name, limit in limits(slo).items()
    )
    return max(ratios, default=0.0)


def near_limit(metrics: Metrics, slo: Slo) -> bool | None:
    """Whether the error band leaves the verdict open. None for a run with no band."""
    if not (bands := metrics["error_band"]):
        return None
    bottom, top = (ratio_at_edge(metrics, slo, bands, side) for side in (-1, 1))
    return bottom <= 1 < top and not metrics["rejected"]


def keeps_up(metrics: Metrics, slo: Slo) -> bool:
    return shortfall(metrics, slo).passes and not metrics["overloaded"]


def too_long(count: int, longest: int) -> str:
    subject = "1 request is" if count == 1 else f"{count:,} requests are"
    return f"{subject} longer than the {longest:,} tokens that it can hold."


def misses(metrics: Metrics, slo: Slo) -> str:
    """Each bound that is broken, in words."""
    return " ".join(
        f"Its {title(name)} is {figure(value)} ms, over the limit of {limit:,g}."
        for name, limit in limits(slo).items()
        if limit < (value := latency(metrics, name)) < math.inf
    )
