"""What LoRA adds to a trace: kernels beside every matrix product, the host's work, and slots.

A slot has the largest rank in every product, whichever an adapter trains, and the kernels run on
all of it. So the costs follow from the engine's settings, and not from the adapters.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from profiling.costs import experts
from profiling.costs.configuration import Configuration
from profiling.costs.engines import VLLM, release
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import Operation, SignatureFields, Work
from profiling.costs.layers import ATTENTION
from profiling.costs.records import Trace
from profiling.costs.what_if import shape_of

LORA_LINEAR = "lora_linear"
FIELD = "enable_lora"
_BYTES = 2  # Of an element. Adapters are in the model's 16 bits, however its weights are stored.


def with_lora(trace: Trace, configuration: Configuration) -> Trace:
    """Raises CannotAnswer where it is not modelled."""
    if not (slots := configuration.max_loras):
        return trace
    products = [each for each in _body(trace) if all(shape_of(each))]
    _check(trace, configuration, products)
    rank, hidden = configuration.max_lora_rank, experts.hidden_size(trace)

    def kernels(inputs: int, slices: list[int], calls: int, stage: str) -> Operation:
        adapters = 1 if stage == "lora_one" else slots
        dims = {"in_features": inputs, "out_features": sum(slices), "slices": slices}
        dims |= {"rank": rank, "slots": slots, "adapters": adapters}
        axis: Any = "requests" if stage == "lora_head" else "tokens"
        signature = SignatureFields(
            op=LORA_LINEAR, axis=axis, dims=dims, attrs={"dtype": trace.dtype}
        )
        return Operation.model_validate(
            {"signature": signature, "work": work_of(dims), "calls": calls, "stage": stage}
            | {"recipe": {"kind": "lora"}}
        )

    added = [
        kernels(shape_of(each)[0], _slices(each, products, trace), each.calls, stage)
        for stage in ("lora_one", "lora_all")[:slots]
        for each in products
    ]
    added.append(kernels(hidden, [trace.vocab_size], 1, "lora_head"))
    at_both_ends = 2 * _BYTES * rank * (hidden + trace.vocab_size)
    return replace(
        trace,
        operations=[*trace.parsed_operations, *added, *_host(trace, added, configuration)],
        weight_bytes=trace.weight_bytes + slots * (adapter_bytes(added) + at_both_ends),
    )


def work_of(dims: Mapping[str, Any]) -> Work:
    rank, outputs = dims["rank"], dims["out_features"]
    weights = len(dims["slices"]) * dims["in_features"] + outputs
    return Work(
        flops_per_unit=2 * rank * weights,
        bytes_per_unit=_BYTES * (weights + outputs),  # The output is read, then written.
        bytes_fixed=_BYTES * rank * weights * dims["adapters"],
    )


def adapter_bytes(operations: list[Operation]) -> int:
    """One GPU's share of an adapter that trains every product of the layers."""
    return round(sum(e.calls * e.work.bytes_fixed for e in operations if e.stage == "lora_one"))


def _body(trace: Trace) -> list[Operation]:
    return [each for each in trace.parsed_operations if each.stage == "body"]


def _check(trace: Trace, configuration: Configuration, products: list[Operation]) -> None:
    is_dense = all(each.signature.op != "moe" for each in _body(trace))
    is_measured = trace.engine == VLLM.name and VLLM.is_usual(trace.engine_version)
    unmodelled = {
        f"on {release(trace.engine, trace.engine_version)}": not is_measured,
        "with speculation": configuration.speculation,
        "in a pipeline": configuration.pipeline_parallel_size > 1,
        "for a model with experts, MLA or recurrent layers": (
            not is_dense or trace.kinds != {ATTENTION}
        ),
        "for a model whose MLP has no gate": not any(_is_gated(e, products) for e in products),
    }
    if where := next((words for words, applies in unmodelled.items() if applies), None):
        raise CannotAnswer(f"Dooly does not model LoRA {where} yet.", FIELD)


def _is_gated(product: Operation, products: list[Operation]) -> bool:
    """Whether another takes half of its outputs back to its inputs' width."""
    inputs, outputs = shape_of(product)
    return any((2 * wide, high) == (outputs, inputs) for wide, high in map(shape_of, products))


def _slices(product: Operation, products: list[Operation], trace: Trace) -> list[int]:
    """The engine joins queries, keys and values, and an MLP's gate and input. Adapters do not."""
    inputs, outputs = shape_of(product)
    dims = next(each.signature.dims for each in _body(trace) if each.signature.op == ATTENTION)
    heads = [dims[n] * dims["head_size"] for n in ("num_heads", "num_kv_heads", "num_kv_heads")]
    if (inputs, outputs) == (experts.hidden_size(trace), sum(heads)):
        return heads
    return [outputs // 2] * 2 if _is_gated(product, products) else [outputs]


def _host(trace: Trace, kernels: list[Operation], configuration: Configuration) -> list[Operation]:
    launch = next(each for each in trace.parsed_operations if each.stage == "launch")
    layers, own = launch.calls, [each for each in kernels if each.stage == "lora_one"]
    matrices = round(2 * sum(e.calls * len(e.signature.dims["slices"]) for e in own) / layers)
    # Every worker reads the whole file.
    kib = round(adapter_bytes(own) * configuration.tensor_parallel_size / layers / 1024)
    attrs = {k: v for k, v in launch.signature.attrs.items() if k not in launch.varies_with}
    wrapped = {LORA_LINEAR: round(sum(each.calls for each in own) / layers)}
    phases: dict[str, tuple[dict[str, Any], int]] = {
        "lora_read": ({"matrices": matrices, "kib": kib}, layers),
        "lora_copy": ({"matrices": matrices}, layers),
        "lora_prepare": ({}, 1),
        "lora_sort": ({}, 1),
        "lora_launch": ({"operations": launch.signature.dims["layer"] | wrapped}, layers),
    }
    return [
        launch.model_copy(
            update={
                "signature": SignatureFields(
                    op=f"host_{name}", axis="host", dims=dims, attrs=attrs
                ),
                "stage": name,
                "calls": calls,
                "varies_with": launch.varies_with * (name == "lora_launch"),
                "recipe": launch.recipe | {"phase": name, "lora": {"layer_kib": kib}},
            }
        )
        for name, (dims, calls) in phases.items()
    ]
