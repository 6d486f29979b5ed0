"""The statistics of a result."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from simulation.core import histogram, quantiles
from simulation.core.result import Result
from simulation.core.structs import Floats
from simulation.core.ttft_parts import ttft_parts_ms

LATENCIES = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "session_ms")
STATISTICS = ("mean", "p50", "p90", "p95", "p99")
SINGLE_TURNS = 8  # Later ones are reported together, in ranges that double.


def summarize(result: Result) -> dict[str, Any]:
    """Latencies, counts and rates, as plain numbers. A latency with no sample is None."""
    done = ~result.rejected
    completed = int(done.sum())
    duration_s = cache_hit_rate = 0.0
    if completed:
        duration_s = float(result.finish_s[done].max() - result.arrival_s[done].min())
        cache_hit_rate = float(result.cached_tokens.sum() / result.input_tokens[done].sum())
    loaded = np.minimum(result.loaded_tokens, result.cached_tokens).sum()
    per_s = 1 / duration_s if duration_s else 0.0
    latencies = {latency: _statistics(result, latency, STATISTICS) for latency in LATENCIES[:-1]}
    return {
        **latencies,
        **({"session_ms": {**latencies["e2e_ms"]}} if result.turn is None else _sessions(result)),
        "ttft_parts_ms": ttft_parts_ms(result),
        "completed": completed,
        "rejected": len(done) - completed,
        "preemptions": int(result.preemptions.sum()),
        "requests_per_s": completed * per_s,
        "output_tokens_per_s": int(result.output_tokens[done].sum()) * per_s,
        "duration_s": duration_s,
        "prefix_cache_hit_rate": cache_hit_rate,
        **(
            {"cpu_cache_hit_rate": float(loaded / result.input_tokens[done].sum())}
            if loaded
            else {}
        ),
    }


def _sessions(result: Result) -> dict[str, Any]:
    assert result.turn is not None
    turn, ttft_ms, by_turn = np.where(result.rejected, 0, result.turn + 1), result.ttft_ms, []
    first, most = 1, int(turn.max())
    while first <= most:
        last = first if first <= SINGLE_TURNS else min(2 * first - 2, most)
        if (own := (first <= turn) & (turn <= last)).any():
            hit_rate = result.cached_tokens[own].sum() / result.input_tokens[own].sum()
            by_turn.append(
                {"turn": first, "last_turn": last, "requests": int(own.sum())}
                | {
                    "ttft_ms": statistics_of(ttft_ms[own]),
                    "prefix_cache_hit_rate": float(hit_rate),
                }
            )
        first = last + 1
    return {
        "session_ms": statistics_of(result.session_ms),
        "sessions": len(result.session_ms),
        "by_turn": by_turn,
    }


def statistic(result: Result, latency: str, name: str) -> float | None:
    """The `mean` of one of LATENCIES, or any percentile of it, such as `p99.9`."""
    if latency not in LATENCIES:
        raise ValueError(f"The latency must be one of {', '.join(LATENCIES)}, not {latency!r}.")
    if name != "mean" and not (re.fullmatch(r"p\d+(\.\d+)?", name) and float(name[1:]) <= 100):
        raise ValueError(f"The statistic must be mean or from p0 to p100, not {name!r}.")
    return _statistics(result, latency, [name])[name]


def _statistics(result: Result, latency: str, names: Sequence[str]) -> dict[str, float | None]:
    if latency != "itl_ms":
        return statistics_of(getattr(result, latency), names)
    if not (gaps := result.itl_counts.sum()):
        return dict.fromkeys(names)
    mean = np.nansum(result.finish_s - result.first_token_s) * 1e3 / gaps
    return _named(names, mean, partial(histogram.percentiles_ms, result.itl_counts))


def statistics_of(samples: Floats, names: Sequence[str] = STATISTICS) -> dict[str, float | None]:
    if not (samples := samples[~np.isnan(samples)]).size:
        return dict.fromkeys(names)
    return _named(names, samples.mean(), partial(quantiles.percentiles, samples))


def _named(
    names: Sequence[str], mean: float, percentiles: Callable[[list[float]], Any]
) -> dict[str, float | None]:
    percents = {name: float(name[1:]) for name in names if name != "mean"}
    values = {"mean": mean, **dict(zip(percents, percentiles([*percents.values()]), strict=True))}
    return {name: float(values[name]) for name in names}
