"""Describes a unit by what decides its cost, and by nothing else.

A signature has no model name, layer index or request size. Floating-point constants (a norm's
epsilon) and the length of a table that is only indexed are left out too.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from profiling.costs.layers import ATTENTION
from profiling.probe import Json
from profiling.probe.tracing import program
from profiling.probe.tracing.graph import ModuleCall, Value
from profiling.probe.tracing.labels import both
from profiling.probe.tracing.resolver import Unit

ModuleName = Callable[[torch.nn.Module], str | None]

NO_WORK = {"flops_per_unit": 0, "bytes_per_unit": 0, "bytes_fixed": 0}
OF_A_PAGED_CACHE = ("attention_backend", "kv_cache_dtype", "block_size")


def operation(
    op: str, axis: str, dims: Json, attrs: Json, *, stage: str, recipe: Json, **extra: Any
) -> Json:
    """An entry of a trace's `operations`, called once."""
    return {
        "signature": {"op": op, "axis": axis, "dims": dims, "attrs": attrs},
        "calls": 1,
        "stage": stage,
        "varies_with": [],
        "work": NO_WORK,
        "recipe": recipe,
        **extra,
    }


def axis_of(unit: Unit) -> str:
    return "requests" if unit.nodes[0].stage == "head" else "tokens"


def _digest(written: program.Program) -> str:
    steps = tree_map_only(float, lambda _: "float", written["steps"])
    layouts = [(spec["stride"], spec["dtype"]) for spec in written["inputs"]]
    text = json.dumps([steps, layouts, written["outputs"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _name(unit: Unit, module_name: ModuleName) -> str:
    """Name fused operations after the modules that they come from."""
    if unit.kind == "operator":
        return unit.nodes[0].name
    work = (node for node in unit.nodes if not node.is_free)
    names = ((node.call and module_name(node.call.module)) or node.name for node in work)
    return "+".join(dict.fromkeys(names))


def _work(unit: Unit, written: program.Program) -> Json:
    """The least that the unit must read and write, and the FLOPs of a product with a weight."""
    specs = [spec for spec in written["inputs"] if not spec["table"]]
    inputs = [
        Value(spec["shape"], spec["stride"], getattr(torch, spec["dtype"]), spec["weight"])
        for spec in specs
    ]
    moved = inputs + unit.outputs
    fixed = sum(value.num_bytes(both(0)) for value in moved)
    matrices = [spec["shape"] for spec in specs if spec["weight"] and len(spec["shape"]) == 2]
    is_product = unit.kind == "operator" and re.search("mm|_proj$", unit.nodes[0].name)
    flops = max((2 * rows * columns for rows, columns in matrices), default=0)
    return {
        "flops_per_unit": flops if is_product else 0,
        "bytes_per_unit": sum(value.num_bytes(both(1)) for value in moved) - fixed,
        "bytes_fixed": fixed,
    }


def sign_stateless(unit: Unit, module_name: ModuleName, compiled: bool) -> Json:
    written = program.write(unit.nodes, unit.outputs)
    specs, first = written["inputs"], unit.nodes[0]
    compiled = compiled and unit.kind == "fused" and first.stage == "body"
    floats = [spec["dtype"] for spec in specs if "float" in spec["dtype"]]
    attrs: Json = {"dtype": floats[0] if floats else None}
    if first.name in ("mm", "addmm") and specs[-1]["weight"] and specs[-1]["stride"][0] == 1:
        name = "linear"
        dims = dict(zip(("in_features", "out_features"), specs[-1]["shape"], strict=True))
        attrs["bias"] = first.name == "addmm"
    else:
        name = _name(unit, module_name)
        shapes = [["rows", *s["shape"][1:]] if s["table"] else s["shape"] for s in specs]
        pairs = list(zip(shapes, specs, strict=True))
        dims = {
            "inputs": [shape for shape, spec in pairs if not spec["weight"]],
            "weights": [shape for shape, spec in pairs if spec["weight"]],
        }
        attrs.update(compiled=compiled, program=_digest(written))
    recipe = {"kind": "program", "program": written, "compiled": compiled}
    work = _work(unit, written)
    return operation(name, axis_of(unit), dims, attrs, stage=first.stage, recipe=recipe, work=work)


def module_recipe(call: ModuleCall, positional: int | None = None) -> Json:
    """With `positional`, only that many arguments are kept: a bench builds the others."""
    args, kwargs = (call.args, call.kwargs) if positional is None else (call.args[:positional], {})
    leaves = tree_leaves((args, kwargs))
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))
    numbers = {value: number for number, value in enumerate(inputs)}
    return {
        "kind": "module",
        "path": call.path,
        "inputs": [program.tensor_spec(value) for value in inputs],
        "args": program.encode(args, numbers),
        "kwargs": {name: program.encode(item, numbers) for name, item in kwargs.items()},
    }


def sign_module(unit: Unit) -> Json:
    """Sign a module of which nothing is known: by its weights and its plain attributes."""
    assert unit.call is not None
    module, recipe = unit.call.module, module_recipe(unit.call)
    dims = {
        "inputs": [spec["shape"] for spec in recipe["inputs"]],
        "weights": [list(weight.shape) for weight in module.parameters()],
    }
    attrs: Json = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int) and not name.startswith(("_", "layer", "training"))
    }
    attrs["dtypes"] = sorted({spec["dtype"] for spec in recipe["inputs"]})
    stage = unit.nodes[0].stage
    return operation(type(module).__name__, axis_of(unit), dims, attrs, stage=stage, recipe=recipe)


def sign_cached(
    kind: str, dims: Json, recipe: Json, varies_with: Sequence[str] = (), **attrs: Any
) -> Json:
    """Sign a layer of one of the kinds in `costs.layers`."""
    return operation(
        kind,
        "batch",
        dims,
        {"dtype": recipe["inputs"][0]["dtype"], **attrs},
        stage="body",
        recipe={**recipe, "kind": "attention"},
        varies_with=list(varies_with),
    )


def sign_attention(
    dims: Json, recipe: Json, soft_cap: bool, sinks: bool = False, alibi: bool = False
) -> Json:
    attrs = {"soft_cap": soft_cap, "sinks": sinks, "alibi": alibi}
    return sign_cached(ATTENTION, dims, recipe, OF_A_PAGED_CACHE, **attrs)


def sign_collective(unit: Unit, world_size: int, op: str, sent: Value) -> Json:
    dims = {"width": sent.shape[-1], "world_size": world_size}
    attrs = {"dtype": program.torch_name(sent.dtype)}
    stage, recipe = unit.nodes[0].stage, {"kind": "collective"}
    return operation(op, axis_of(unit), dims, attrs, stage=stage, recipe=recipe)
