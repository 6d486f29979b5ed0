"""The FLOPs and bytes that a call needs, and how long a GPU takes for them at its peak rates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from profiling.costs.formats import SignatureFields, Subject, Work
from profiling.costs.records import Gpu
from profiling.costs.regression import Floats

At = Mapping[str, Any]


class Times(NamedTuple):
    """Milliseconds at peak rates, one entry for each point."""

    memory_ms: Floats
    compute_ms: Floats

    @property
    def ideal_ms(self) -> Floats:
        """The larger of the two, with the corner rounded: no kernel peaks in both at once."""
        return np.asarray(np.cbrt(self.memory_ms**3 + self.compute_ms**3))


def weight_bits(work: Work) -> float:
    """A weight takes two FLOPs a token, so its bytes to its FLOPs tell its size."""
    is_product = work.flops_per_unit and work.bytes_fixed
    return 16 * work.bytes_fixed / work.flops_per_unit if is_product else 16


def is_quantized(work: Work) -> bool:
    return weight_bits(work) < 10


def _peak_flops_per_s(work: Work, gpu: Gpu) -> float:
    """Weights of fewer than 8 bits are widened to 16 before they are multiplied."""
    return (6 < weight_bits(work) < 10 and gpu.fp8_flops_per_s) or gpu.flops_per_s


def has_work(subject: Subject) -> bool:
    return subject.signature.axis == "batch" or _bytes_per_unit(subject) > 0


def times_at_sizes(subject: Subject, sizes: Floats, gpu: Gpu, least: bool = False) -> Times:
    """For a tokens or requests signature. With `least`, every token picks the same experts."""
    work, dims = subject.work, subject.signature.dims
    weights: Floats | float = work.bytes_fixed
    if not least and {"num_experts", "top_k"} <= dims.keys():
        share = dims["top_k"] / dims["num_experts"]
        weights = weights * (1 - (1 - share) ** sizes) / share
    return Times(
        (weights + _bytes_per_unit(subject) * sizes) * 1e3 / gpu.bandwidth_bytes_per_s,
        work.flops_per_unit * sizes * 1e3 / _peak_flops_per_s(work, gpu),
    )


def attention_rates(signature: SignatureFields, gpu: Gpu) -> tuple[float, float]:
    """The least milliseconds to read one cached token, and to score and sum one query-key pair."""
    fp8 = signature.attrs.get("kv_cache_dtype") == "fp8"
    key_bytes = signature.cache.bytes_per_token("fp8" if fp8 else "bfloat16")
    peak = (fp8 and gpu.fp8_flops_per_s) or gpu.flops_per_s
    flops = signature.layer.flops_per_pair(signature.dims)
    return key_bytes * 1e3 / gpu.bandwidth_bytes_per_s, flops * 1e3 / peak


def times_at(subject: Subject, points: Sequence[At], gpu: Gpu, least: bool = False) -> Times:
    """For points on any axis but the host's."""
    signature = subject.signature
    if signature.axis != "batch":
        sizes = np.array([at[signature.axis] for at in points], float)
        return times_at_sizes(subject, sizes, gpu, least)
    layer, cache = signature.layer, signature.cache
    counts = [_attended(at["batch"], cache.window or np.inf) for at in points]
    keys, pairs, tokens, requests = np.array(counts).T
    ms_per_key, ms_per_pair = attention_rates(signature, gpu)
    if not least:  # A prefill on an fp8 cache was measured to be no faster than on a 16-bit one.
        ms_per_pair = layer.flops_per_pair(signature.dims) * 1e3 / gpu.flops_per_s
    other_bytes = tokens * 2 * layer.elements_in_and_out(signature.dims)
    other_bytes += requests * 2 * cache.bytes_per_request
    other_ms = other_bytes * 1e3 / gpu.bandwidth_bytes_per_s
    return Times(keys * ms_per_key + other_ms, pairs * ms_per_pair)


def _attended(batch: Sequence[Sequence[int]], window: float) -> tuple[float, ...]:
    keys = pairs = tokens = 0.0
    for computed, new, count in batch:
        growing = min(new, max(window - computed, 0))  # The queries that see less than a window.
        seen = growing * computed + growing * (growing + 1) / 2
        pairs += count * (seen + (new - growing) * min(window, computed + new))
        keys += count * min(computed + new, window + new - 1)
        tokens += count * new
    return keys, pairs, tokens, sum(count for *_, count in batch)


def _bytes_per_unit(subject: Subject) -> float:
    """The sampler is not traced, but it reads every request's 16-bit logits."""
    return subject.work.bytes_per_unit or 2.0 * subject.signature.dims.get("vocab_size", 0)
