"""Reads a simulation for what a planner asks next: did it keep up, and what held it back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from profiling.costs.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, SEND
from profiling.costs.engines import Engine
from simulation.core.costs import LORA_COPY, LORA_READ, StepCosts
from simulation.core.layout import DECODE_ONLY
from simulation.core.quantiles import median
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
    "bubbles": "pipeline bubbles",
}
FEWEST_FOR_A_TREND = 30
SATURATED = 0.8  # A link that is busy for this share of the time holds requests back.
QUEUED = 0.3  # Of TTFT, spent in a front end that holds requests back.
HELD_UP = 0.1  # Of a prefill pool's working time, in which it could only wait.
FIXED = 0.4  # Of a full step, that one token would take too. With more, a larger budget pays.
LARGE_BUDGET = 8192  # The engines' default. If the host holds that up, the host is to blame.
MOST_PADDING = 64
SLOW_FRONT_END_MS = 100
OVERLOAD = (
    "Overloaded: requests arrive faster than they are served, so the queue and TTFT grow "
    "for as long as that goes on. "
)


def falls_behind(workload: Workload, result: Result) -> bool:
    """Whether these very requests overload it. A closed loop's queue cannot outgrow its clients."""
    # Once the last session has started, the load can only fall.
    until_s = workload.arrival_s.max() if workload.has_waits else np.inf
    return not workload.concurrency and has_growing_queue(result, until_s)


def has_growing_queue(result: Result, until_s: float = np.inf) -> bool:
    """Whether the wait for a first token grows through the run, by 2% of the time or more.

    A burst also makes a queue, but one that shrinks again.
    """
    served = np.flatnonzero(~result.rejected & (result.arrival_s <= until_s))
    if len(served) < FEWEST_FOR_A_TREND:
        return False
    thirds = np.array_split(served[np.argsort(result.arrival_s[served], kind="stable")], 3)
    ttft_s = result.first_token_s - result.arrival_s
    elapsed_s = median(result.arrival_s[thirds[2]]) - median(result.arrival_s[thirds[0]])
    return is_rising([median(ttft_s[third]) for third in thirds], elapsed_s)


def is_rising(medians_s: Sequence[float], elapsed_s: float) -> bool:
    """Of the TTFT of a run's thirds, and the time from the first to the last."""
    first, middle, last = medians_s
    grows = last > 1.25 * middle and last > 3 * first and last - first > 0.02 * elapsed_s
    return bool(elapsed_s > 0 and grows and last > 1)


def time_shares(result: Result, signatures: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """How the time with a request in the engine divides. The host counts while the GPU idles.

    Of a pipeline, that is the time which not even one stage fills. Its other idle time is bubbles.
    """
    spent_ms = {part: 0.0 for part in PARTS if part != "bubbles" or result.stages > 1}
    if result.rejected.all():
        return spent_ms
    for row in signatures:
        if row["axis"] != "host":
            spent_ms[_part(row["op"], row["axis"])] += row["time_ms"]
    busy_ms = _busy_ms(result)
    spent_ms["host"] = max(busy_ms - sum(spent_ms.values()), 0) * result.stages
    if result.stages > 1:
        spent_ms["bubbles"] = max(busy_ms * result.stages - sum(spent_ms.values()), 0)
    return {part: round(ms / sum(spent_ms.values()), 4) for part, ms in spent_ms.items()}


def _part(op: str, axis: str) -> str:
    if axis == "batch":
        return "attention"
    if op == "moe":
        return op
    if op in (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, SEND, *ALL_TO_ALL):
        return "communication"
    return "linear" if "linear" in op or op.endswith("mm") else "other"


def _busy_ms(result: Result) -> float:
    """The time in which an engine core had a request to work on, summed over cores."""
    served = ~result.rejected
    apart = result.core[served] * (result.finish_s[served].max() + 1)
    starts = np.sort(result.queued_s[served] + apart)
    ends = np.sort(result.finish_s[served] + apart)
    idle = np.maximum(starts[1:] - ends[:-1], 0).sum()
    return float(ends[-1] - starts[0] - idle - result.stalled_s) * 1e3


class PoolRun(NamedTuple):
    result: Result  # Of the window.
    settings: Settings
    shares: Mapping[str, float]
    costs: StepCosts
    budget: int  # A step's tokens, as the engine's own setting gives them. SGLang's -1 is none.


def bottleneck(
    pools: Sequence[PoolRun], whole: Result, metrics: Mapping[str, Any], engine: Engine
) -> str:
    """A sentence or two. A prefill pool is the second. `whole` is the run that the window is of."""
    if not metrics["completed"]:
        return f"No request fits within {engine.setting('max_model_len')}."
    overload, (own, *others) = OVERLOAD if metrics["overloaded"] else "", pools
    if not others:
        in_front_end, ttft_ms = metrics["ttft_parts_ms"]["front_end"], metrics["ttft_ms"]["mean"]
        if in_front_end > max(ttft_ms / 2, SLOW_FRONT_END_MS):
            return (
                f"{overload}Limited by the host's CPU: {in_front_end / ttft_ms:.0%} of the mean "
                "TTFT is spent in the front end."
            )
        return f"{overload}Limited by {_slots(own)}{_limit(own, engine)}."
    prefill, busy = others[0], link_share(whole)
    if busy > SATURATED:
        limit = f"the link between the pools, which is busy {busy:.0%} of the time"
    elif name := _slow_front_end(own.result, prefill.result):
        limit = f"the host's CPU: requests queue in the {name} pool's front end"
    elif _waits_for_prefill(whole.pools[1]):
        limit = f"the prefill pool, where prompts queue, and there by {_limit(prefill, engine)}"
    else:
        limit = f"the decode pool, and there by {_limit(own, engine)}"
    return f"{overload}Limited by {limit}."


def link_share(result: Result) -> float:
    """Of the time, in which the busiest link between two pools was in use."""
    served = ~result.rejected
    span_s = result.transferred_s[served].max() - result.reserved_s[served].min()
    return float(max(pool.link_busy_s for pool in result.pools) / span_s)


def _slow_front_end(decode: Result, prefill: Result) -> str:
    """The pool, if any, whose front end holds requests up, while its engine has no such queue."""
    pools = {
        "decode": (decode, prefill.finish_s, decode.reserved_s),
        "prefill": (prefill, decode.reserved_s, prefill.finish_s),
    }
    for name, (pool, handed_s, served_s) in pools.items():
        came_s = np.where(handed_s <= pool.queued_s, handed_s, decode.arrival_s)
        before_s, inside_s = np.nanmean(pool.sent_s - came_s), np.nanmean(served_s - pool.queued_s)
        if before_s * 1e3 > QUEUED * np.nanmean(decode.ttft_ms) and before_s > 10 * inside_s:
            return name
    return ""


def _waits_for_prefill(prefill: Result) -> bool:
    """Whether most prompts there wait, and not for blocks that the decode pool has yet to read."""
    timeline, is_held_up = prefill.timeline, prefill.stalled_s > HELD_UP * _busy_ms(prefill) / 1e3
    return bool(timeline.waiting.mean() > max(timeline.running.mean(), 1)) and not is_held_up


def _slots(pool: PoolRun) -> str:
    """Comes first: requests that waited for a slot then start together, and meet other limits."""
    paid = pool.result.usage.host_features
    if not (paid[LORA_COPY].any() and pool.result.timeline.waiting.max() >= 1):
        return ""
    turns = f"adapters took turns on the GPU, {pool.settings.lora_slots:,} at a time"
    disk = ", and those beyond max_cpu_loras were read from disk" * bool(paid[LORA_READ].any())
    return f"max_loras: {turns}{disk}. After that, by "


def _limit(pool: PoolRun, engine: Engine) -> str:
    result, settings, shares, *_ = pool
    had_a_queue = result.timeline.waiting.max() >= 1
    if count := int(result.preemptions.sum()):
        return f"KV cache: {count:,} {engine.preemption}{'s' if count > 1 else ''}"
    if (share := _in_small_steps(pool)) > 0.5:
        return (
            f"{engine.setting('max_num_batched_tokens')}: {share:.0%} of the tokens ran in steps "
            f"that used up its {pool.budget:,}, so prompts wait for step "
            "after step"
        )
    if had_a_queue and result.peak_running >= settings.max_num_seqs:
        name, where = engine.setting("max_num_seqs"), " on a rank" * (settings.layout.ranks > 1)
        return f"{name}: {settings.max_num_seqs:,} ran at once{where} while others waited"
    if had_a_queue and _cache_was_full(result, settings):
        return "KV cache: requests waited for free blocks"
    if shares["host"] > 0.3:
        return f"the host's CPU: the GPU waits for it {shares['host']:.0%} of the time"
    first, second = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
    return (
        f"the GPU: {shares[first]:.0%} of step time goes to {PARTS[first]}, "
        f"and {shares[second]:.0%} to {PARTS[second]}"
    )


def _in_small_steps(pool: PoolRun) -> float:
    """The share of the tokens in steps that fill a budget which is too small to be efficient."""
    budget, body_ms = pool.budget, pool.costs.body_ms
    if pool.settings.layout.role == DECODE_ONLY or not 0 < budget < min(LARGE_BUDGET, len(body_ms)):
        return 0.0
    if pool.shares["host"] + body_ms[1] / body_ms[budget] < FIXED:
        return 0.0
    steps = pool.result.usage.steps_by_tokens
    tokens = steps * np.arange(len(steps))
    return float(tokens[budget : budget + MOST_PADDING].sum() / tokens.sum())


def _cache_was_full(result: Result, settings: Settings) -> bool:
    """Whether it ever lacked room for an average prompt, and what else the engine keeps free."""
    tokens = result.input_tokens[~result.rejected].mean() + settings.reserved_tokens(result)
    return bool(result.peak_used_blocks + tokens / settings.block_size >= settings.num_gpu_blocks)
