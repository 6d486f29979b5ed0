"""Dimensions labelled by origin.

A dimension that the model fixes is an integer. One that the request fixes is text: `tokens`,
`requests`, or a product such as `48*tokens`.
"""

import math
import re
from collections.abc import Iterable, Mapping

from profiling.probe.errors import not_modelled

Dim = int | str
Sizes = Mapping[str, int]

_FACTOR = r"(\d+|tokens|requests)"
_PRODUCT = re.compile(rf"{_FACTOR}(\*{_FACTOR})*")


def label(expression: str) -> Dim:
    """Turn a symbolic size into a label, refusing anything but a product."""
    if not _PRODUCT.fullmatch(expression):
        raise not_modelled(f"a tensor whose size ({expression}) is not in proportion to the batch")
    return int(expression) if expression.isdigit() else expression


def evaluate(dim: Dim, sizes: Sizes) -> int:
    if isinstance(dim, int):
        return dim
    return math.prod(int(name) if name.isdigit() else sizes[name] for name in dim.split("*"))


def shape_at(shape: Iterable[Dim], sizes: Sizes) -> list[int]:
    return [evaluate(dim, sizes) for dim in shape]


def both(size: int) -> Sizes:
    """Sizes for an operation that is swept along one axis."""
    return {"tokens": size, "requests": size}
