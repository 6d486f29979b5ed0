"""Which measured signatures can stand for one that has no measurement."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from profiling.costs import roofline, routing
from profiling.costs.configuration import IMPLIED
from profiling.costs.engines import VLLM
from profiling.costs.formats import SignatureFields, Subject
from profiling.costs.layers import ATTENTION
from profiling.costs.snapshot import Pool

# Attributes that pick another kernel. Neighbours share each one if any does, the first first.
_KERNEL_CHOICES = (
    "enforce_eager", "layer_kinds", "attention_backend", "model_runner", "kv_cache_dtype",
    "compiled", "method", "sampling", *IMPLIED,
)  # fmt: skip
_FEWEST_AROUND = 3


def _choice(signature: SignatureFields, name: str) -> object:
    """Engines repack AWQ's and GPTQ's weights for one kernel, Machete or Marlin."""
    value = signature.attrs.get(name)
    return "awq" if (name, value) == ("weight_format", "gptq") else value


def of_same_operation(subject: Subject, pools: Iterable[Pool]) -> list[Pool]:
    signature = subject.signature
    found = [pool for pool in pools if _may_stand_for(pool.subject, subject)]
    for name in _KERNEL_CHOICES:
        wanted = _choice(signature, name)
        found = [pool for pool in found if _choice(pool.subject.signature, name) == wanted] or found
    return found


def of_same_kind(subject: Subject, pools: Iterable[Pool]) -> list[Pool]:
    """For an operation or a format that was never measured: work of a like kind.

    That is in 16 bits, but for a product in FP8 where another such was measured.
    """
    if (wanted := _kind(subject)) in (None, ATTENTION):  # Backends differ too much for that.
        return []
    pools = list(pools)
    found = [pool for pool in pools if _kind(pool.subject) == wanted]
    if subject.signature.axis == "batch":
        return found or [pool for pool in pools if _is_plainest_attention(pool.subject.signature)]
    in_fp8 = [pool for pool in found if _is_usual_fp8(pool.subject) and _is_usual_fp8(subject)]
    return in_fp8 or [pool for pool in found if not roofline.is_quantized(pool.subject)]


def _is_usual_fp8(subject: Subject) -> bool:
    attrs = subject.signature.attrs
    is_usual = attrs.get("dtype") == "bfloat16" and "load_format" not in attrs
    return (
        subject.signature.op == "quantized_linear"
        and is_usual
        and roofline.weight_bits(subject) == 8
    )


def _kind(subject: Subject) -> str | None:
    signature, work = subject.signature, subject.work
    if signature.axis == "batch" or "rank" in signature.dims:  # LoRA's are no plain products.
        return signature.op
    if routing.is_routed(signature.dims) and work.flops_per_unit:
        return "experts"
    if work.bytes_per_unit or work.bytes_fixed:
        return "product" if work.flops_per_unit else "moving data"
    return None


def _is_plainest_attention(signature: SignatureFields) -> bool:
    attrs = signature.attrs
    settings = (
        attrs.get("attention_backend"),
        attrs.get("kv_cache_dtype"),
        signature.dims.get("window"),
    )
    return signature.op == ATTENTION and settings == (VLLM.backends[0], "auto", None)


def surround(signature: SignatureFields, pools: Sequence[Pool]) -> bool:
    """Whether enough ran its kernel, at sizes on both sides of its own, to beat a kernel table.

    For experts they never do: a table has the very shapes of most models.
    """
    theirs = [pool.subject.signature for pool in pools]
    is_same = all(_choice(theirs[0], name) == _choice(signature, name) for name in _KERNEL_CHOICES)
    if len(pools) < _FEWEST_AROUND or not is_same or signature.op == "moe":
        return False
    others = list(map(sizes, theirs))
    return all(
        any(each.get(name, math.inf) <= size for each in others)
        # More heads of keys only stream more bytes through the same kernel.
        and (name == "num_kv_heads" or any(each.get(name, 0) >= size for each in others))
        for name, size in sizes(signature).items()
    )


def nearest(signature: SignatureFields, pools: Sequence[Pool]) -> Pool:
    own = sizes(signature)

    def distance(pool: Pool) -> float:
        other = sizes(pool.subject.signature)
        return sum(
            abs(math.log1p(own.get(name, 0)) - math.log1p(other.get(name, 0)))
            for name in sorted(own.keys() | other.keys())
        )

    return min(pools, key=distance)


def sizes(signature: SignatureFields) -> dict[str, float]:
    """The dimensions that are plain numbers, those of a nested table included."""
    flat: dict[str, Any] = {}
    for name, value in signature.dims.items():
        flat |= value if isinstance(value, dict) else {name: value}
    return {
        name: value for name, value in flat.items() if type(value) in (int, float) and value >= 0
    }


def _may_stand_for(neighbour: Subject, subject: Subject) -> bool:
    own, other = subject.signature, neighbour.signature
    if other.op != own.op:
        return False
    if own.axis == "host":
        if not 1 / 2 <= (1 + own.dims.get("kib", 0)) / (1 + other.dims.get("kib", 0)) <= 2:
            return False  # Reading an adapter takes longer with its size.
        # An eager engine has no graphs, so it tells nothing of the steps that replay one.
        return other.axis == "host" and other.attrs.get("enforce_eager") in (
            None, False, own.attrs.get("enforce_eager"),
        )  # fmt: skip
    # In float16, block FP8 runs a kernel that is several times slower at some sizes.
    same = (
        "sampling",
        "weight_format",
        *["dtype"] * (own.attrs.get("weight_format") == "fp8_block"),
    )
    if any(_choice(other, name) != _choice(own, name) for name in same):
        return False
    if "batch" in (own.axis, other.axis):
        backend = own.attrs.get("attention_backend")
        return other.axis == own.axis and other.attrs.get("attention_backend") == backend
    if not roofline.has_work(subject):  # Nothing to scale by.
        return (other.axis, other.dims) == (own.axis, own.dims)
    return roofline.has_work(neighbour)
