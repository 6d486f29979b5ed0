"""Peak activation memory, from how long each tensor of a trace stays in use."""

import math
from itertools import accumulate

import torch

from profiling.probe import Json
from profiling.probe.tracing.graph import Value
from profiling.probe.tracing.labels import Sizes
from profiling.probe.tracing.resolver import Unit


def _touched(unit: Unit) -> set[Value]:
    """The buffers that exist while a unit runs. Fusion never stores what stays inside one."""
    inputs = {value.base for node in unit.nodes for value in node.inputs}
    made = {value for node in unit.nodes for value in node.outputs if not value.view_of}
    kept = inputs - made | {value.base for value in unit.outputs}
    return {
        value for value in (kept if unit.kind == "fused" else kept | made) if not value.is_weight
    }


def peak_bytes(units: list[Unit], sizes: Sizes) -> int:
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for at, unit in enumerate(units):
        for value in _touched(unit):
            first.setdefault(value, at)
            last[value] = at
    change = [0] * (len(units) + 1)
    for value, at in first.items():
        change[at] += value.num_bytes(sizes)
        change[last[value] + 1] -= value.num_bytes(sizes)
    return max(accumulate(change, initial=0))


def memory_facts(model: torch.nn.Module, units: list[Unit]) -> dict[str, int]:
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "weight_bytes": sum({t.untyped_storage()._cdata: t.nbytes for t in tensors}.values()),
        "activation_bytes_per_token": peak_bytes(units, {"tokens": 1, "requests": 0}),
        "activation_bytes_per_request": peak_bytes(units, {"tokens": 0, "requests": 1}),
    }


def compiler_peak(operations: list[Json]) -> dict[str, int]:
    """Inductor tunes a kernel on copies of its arguments, and one of those is the embedding table.

    On a first start that happens during the pass by which vLLM sizes its cache.
    """

    def weight_bytes(entry: Json) -> int:
        weights = [spec for spec in entry["recipe"]["program"]["inputs"] if spec["weight"]]
        return sum(math.prod(w["shape"]) * getattr(torch, w["dtype"]).itemsize for w in weights)

    compiled = [entry for entry in operations if entry["recipe"].get("compiled")]
    largest = max(compiled, key=weight_bytes, default=None)
    return {
        "compiler_bytes": weight_bytes(largest) if largest else 0,
        "compiler_bytes_per_token": largest["work"]["bytes_per_unit"] if largest else 0,
    }
