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


def multiplies_fp8(work: Work) -> bool:
    """A weight takes two FLOPs a token, so its FLOPs to its bytes tell its size."""
    return work.flops_per_unit > 1.5 * work.bytes_fixed > 0


def has_work(subject: Subject) -> bool:
    return subject.signature.axis == "batch" or _bytes_per_unit(subject) > 0


def times_at_sizes(subject: Subject, sizes: Floats, gpu: Gpu, least: bool = False) -> Times:
    """For a tokens or requests signature. With `least`, every token picks the same experts."""
    work, dims = subject.work, subject.signature.dims
    weights: Floats | float = work.bytes_fixed
    if not least and {"num_experts", "top_k"} <= dims.keys():
        share = dims["top_k"] / dims["num_experts"]
        weights = weights * (1 - (1 - share) ** sizes) / share
    fp8 = multiplies_fp8(work) and gpu.fp8_flops_per_s
    return Times(
        (weights + _bytes_per_unit(subject) * sizes) * 1e3 / gpu.bandwidth_bytes_per_s,
        work.flops_per_unit * sizes * 1e3 / (fp8 or gpu.flops_per_s),
    )


def attention_rates(signature: SignatureFields, gpu: Gpu) -> tuple[float, float]:
    """The least milliseconds to read one cached token, and to score and sum one query-key pair."""
    dims, fp8 = signature.dims, signature.attrs.get("kv_cache_dtype") == "fp8"
    key_bytes = 2 * dims["num_kv_heads"] * dims["head_size"] * (1 if fp8 else 2)
    peak = (fp8 and gpu.fp8_flops_per_s) or gpu.flops_per_s
    return key_bytes * 1e3 / gpu.bandwidth_bytes_per_s, _pair_flops(signature) * 1e3 / peak


def _pair_flops(signature: SignatureFields) -> int:
    return int(4 * signature.dims["num_heads"] * signature.dims["head_size"])


def times_at(subject: Subject, points: Sequence[At], gpu: Gpu, least: bool = False) -> Times:
    """For points on any axis but the host's."""
    signature = subject.signature
    if signature.axis != "batch":
        sizes = np.array([at[signature.axis] for at in points], float)
        return times_at_sizes(subject, sizes, gpu, least)
    window = signature.dims.get("window") or np.inf
    keys, pairs, tokens = np.array([_attended(at["batch"], window) for at in points]).T
    ms_per_key, ms_per_pair = attention_rates(signature, gpu)
    if not least:  # A prefill on an fp8 cache was measured to be no faster than on a 16-bit one.
        ms_per_pair = _pair_flops(signature) * 1e3 / gpu.flops_per_s
    query_bytes = 2 * 2 * signature.dims["num_heads"] * signature.dims["head_size"]  # In and out.
    queries_ms = tokens * query_bytes * 1e3 / gpu.bandwidth_bytes_per_s
    return Times(keys * ms_per_key + queries_ms, pairs * ms_per_pair)


def _attended(batch: Sequence[Sequence[int]], window: float) -> tuple[float, float, float]:
    keys = pairs = tokens = 0.0
    for computed, new, count in batch:
        growing = min(new, max(window - computed, 0))  # The queries that see less than a window.
        seen = growing * computed + growing * (growing + 1) / 2
        pairs += count * (seen + (new - growing) * min(window, computed + new))
        keys += count * min(computed + new, window + new - 1)
        tokens += count * new
    return keys, pairs, tokens


def _bytes_per_unit(subject: Subject) -> float:
    """The sampler is not traced, but it reads every request's 16-bit logits."""
    return subject.work.bytes_per_unit or 2.0 * subject.signature.dims.get("vocab_size", 0)
