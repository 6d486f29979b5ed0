"""The kinds of layer that keep a cache. Timing and memory both read them from here.

A kind's name is the `op` of its signatures, and the `kind` of its entries in a trace's `kv_layers`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

ATTENTION = "attention"
ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}

Dims = Mapping[str, Any]


class Cache(NamedTuple):
    """What one layer keeps on one GPU, and so what a step reads of it."""

    elements_per_token: int
    window: int | None = None  # A token attends to this many, itself included. None: to all.
    bytes_per_request: int = 0  # A state of fixed size, which each step reads and writes.
    kind: str = ATTENTION

    def bytes_per_token(self, dtype: str) -> int:
        return self.elements_per_token * ELEMENT_BYTES[dtype]


class LayerKind(NamedTuple):
    """Each function takes a signature's `dims`."""

    title: str  # As in "The model uses attention".
    dims: tuple[str, ...]  # Those that a signature must have.
    cache: Callable[[Dims], Cache]
    flops_per_pair: Callable[[Dims], int]  # Of a new token and one that it attends to.
    elements_in_and_out: Callable[[Dims], int]  # For each new token.
    ratios: Callable[[Dims], list[float]] = lambda _: []  # Those by which kernels are chosen.


LAYER_KINDS: dict[str, LayerKind] = {
    ATTENTION: LayerKind(
        title="attention",
        dims=("num_heads", "num_kv_heads", "head_size"),
        cache=lambda d: Cache(2 * d["num_kv_heads"] * d["head_size"], d.get("window")),
        flops_per_pair=lambda d: 4 * d["num_heads"] * d["head_size"],
        elements_in_and_out=lambda d: 2 * d["num_heads"] * d["head_size"],
        ratios=lambda d: [d["num_heads"] / d["num_kv_heads"]],
    ),
}
