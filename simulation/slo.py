"""A service-level objective: upper bounds on latency statistics."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from dooly_web.inputs import Input

METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "e2e_ms": "End to end"}

Bounds = dict[Literal["mean", "p50", "p90", "p95", "p99"], Annotated[float, Field(gt=0, le=1e12)]]


class Slo(Input):
    """The most milliseconds allowed, such as {"ttft_ms": {"p99": 500}}."""

    ttft_ms: Bounds = {}
    tpot_ms: Bounds = {}
    itl_ms: Bounds = {}
    e2e_ms: Bounds = {}

    def bounds(self) -> Iterator[tuple[str, str, float]]:
        """Each bound as (metric, statistic, milliseconds)."""
        for metric in METRICS:
            for statistic, limit in getattr(self, metric).items():
                yield metric, statistic, limit

    def is_met(self, metrics: Mapping[str, Any]) -> bool | None:
        """None when there is no bound. A rejected request fails any bound."""
        held = [(metrics[metric][name] or 0) <= limit for metric, name, limit in self.bounds()]
        return all(held) and not metrics["rejected"] if held else None

    def __str__(self) -> str:
        return " and ".join(
            f"{statistic} {METRICS[metric]} ≤ {limit:,g} ms"
            for metric, statistic, limit in self.bounds()
        )
