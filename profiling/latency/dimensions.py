"""A signature's dimensions, each with its origin, for display."""

from typing import Any, NamedTuple

from profiling.costs.formats import SignatureFields

_BY_REQUEST = {
    "tokens": [("tokens", "tokens")],
    "requests": [("requests", "requests")],
    "batch": [("requests", "requests"), ("new tokens", "tokens"), ("cached tokens", "tokens")],
    "host": [("requests", "requests"), ("tokens", "tokens")],
}


class Size(NamedTuple):
    text: str
    origin: str  # model, tokens or requests


class Dimension(NamedTuple):
    name: str
    shapes: list[list[Size]]


def dimensions(signature: SignatureFields) -> list[Dimension]:
    """What the model fixes."""
    return [
        Dimension(name, _shapes(value))
        for name, value in signature.dims.items()
        if value not in (None, [])
    ]


def swept(signature: SignatureFields) -> list[Size]:
    """What the requests decide."""
    return [Size(*size) for size in _BY_REQUEST[signature.axis]]


def _shapes(value: Any) -> list[list[Size]]:
    if isinstance(value, dict):
        return [[Size(f"{count} {name}", "model")] for name, count in value.items()]
    rows = value if isinstance(value, list) else [value]
    return [[_size(dim) for dim in (row if isinstance(row, list) else [row])] for row in rows]


def _size(dim: Any) -> Size:
    origin = next((name for name in ("tokens", "requests") if name in str(dim)), "model")
    return Size(str(dim), origin)
