"""Reads a simulation for what a planner asks next: did it keep up, and what held it back."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from profiling.costs.engines import Engine
from simulation.core.result import Result
from simulation.core.settings import Settings
from simulation.core.workload import Workload

PARTS = {
    "linear": "linear layers",
    "attention": "attention",
    "moe": "MoE",
    "communication": "communication",
    "other": "other kernels",
    "host": "waiting for the host",
}
FEWEST_FOR_A_TREND = 30


def falls_behind(workload: Workload, result: Result) -> bool:
    """Whether these very requests overload it. A closed loop's queue cannot outgrow its clients."""
    return not workload.concurrency and has_growing_queue(result)


def has_growing_queue(result: Result) -> bool:
    """Whether the wait for a first token grows through the run, by 2% of the time or more.

    A burst also makes a queue, but one that shrinks again.
    """
    served = np.flatnonzero(~result.rejected)
    if len(served) < FEWEST_FOR_A_TREND:
        return False
    thirds = np.array_split(served[np.argsort(result.arrival_s[served], kind="stable")], 3)
    ttft_s = result.first_token_s - result.arrival_s
    first, middle, last = (np.median(ttft_s[third]) for third in thirds)
    elapsed_s = np.median(result.arrival_s[thirds[2]]) - np.median(result.arrival_s[thirds[0]])
    grows = last > 1.25 * middle and last > 3 * first and last - first > 0.02 * elapsed_s
    return bool(elapsed_s > 0 and grows and last > 1)


def time_shares(result: Result, signatures: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """How the time with a request in the engine divides. The host counts while the GPU idles."""
    spent_ms = dict.fromkeys(PARTS, 0.0)
    if result.rejected.all():
        return spent_ms
    for row in signatures:
        if row["axis"] != "host":
            spent_ms[_part(row["op"], row["axis"])] += row["time_ms"]
    spent_ms["host"] = max(_busy_ms(result) - sum(spent_ms.values()), 0)
    return {part: round(ms / sum(spent_ms.values()), 4) for part, ms in spent_ms.items()}


def _part(op: str, axis: str) -> str:
    if axis == "batch":
        return "attention"
    if op == "moe":
        return op
    if op in ("all_reduce", "all_gather", "reduce_scatter"):
        return "communication"
    return "linear" if "linear" in op or op.endswith("mm") else "other"


def _busy_ms(result: Result) -> float:
    """The time in which a replica held a request, summed over replicas."""
    served = ~result.rejected
    apart = result.replica[served] * (result.finish_s[served].max() + 1)
    starts = np.sort(result.queued_s[served] + apart)
    ends = np.sort(result.finish_s[served] + apart)
    idle = np.maximum(starts[1:] - ends[:-1], 0).sum()
    return float(ends[-1] - starts[0] - idle) * 1e3


def bottleneck(
    result: Result,
    settings: Settings,
    metrics: Mapping[str, Any],
    shares: Mapping[str, float],
    engine: Engine,
) -> str:
    """A sentence or two."""
    if not metrics["completed"]:
        return f"No request fits within {engine.setting('max_model_len')}."
    had_a_queue = result.timeline.waiting.max() >= 1
    if count := metrics["preemptions"]:
        limit = f"KV cache: {count:,} {engine.preemption}{'s' if count > 1 else ''}"
    elif had_a_queue and result.peak_running >= settings.max_num_seqs:
        name = engine.setting("max_num_seqs")
        limit = f"{name}: {settings.max_num_seqs:,} ran at once while others waited"
    elif had_a_queue and _cache_was_full(result, settings):
        limit = "KV cache: requests waited for free blocks"
    elif shares["host"] > 0.3:
        limit = f"the host's CPU: the GPU waits for it {shares['host']:.0%} of the time"
    else:
        first, second = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
        limit = (
            f"the GPU: {shares[first]:.0%} of step time goes to {PARTS[first]}, "
            f"and {shares[second]:.0%} to {PARTS[second]}"
        )
    overload = (
        "Overloaded: requests arrive faster than they are served, so the queue and TTFT grow "
        "for as long as that goes on. "
    )
    return f"{overload if metrics['overloaded'] else ''}Limited by {limit}."


def _cache_was_full(result: Result, settings: Settings) -> bool:
    """Whether it ever lacked room for an average prompt, and what else the engine keeps free."""
    tokens = result.input_tokens[~result.rejected].mean() + settings.reserved_tokens(result)
    return bool(result.peak_used_blocks + tokens / settings.block_size >= settings.num_gpu_blocks)
