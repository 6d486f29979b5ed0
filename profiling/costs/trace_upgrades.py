"""Brings the operations of a trace that an earlier release stored to what the probe gives now."""

from typing import Any

from profiling.costs.formats import Operation, SignatureFields
from profiling.costs.launches import with_layers_named

VERSION = 3  # Stored traces are gone through again when this changes.
_BLOCK_QUANTIZER, _CUTLASS = "per_token_group_fp8_quant", "cutlass_scaled_mm"


def upgraded(operations: list[Operation]) -> list[Operation]:
    if any(each.signature.op == _BLOCK_QUANTIZER for each in operations):
        kept = (each for each in operations if each.signature.op != _BLOCK_QUANTIZER)
        operations = [_as_product(each) if each.signature.op == _CUTLASS else each for each in kept]
    return list(map(_with_variants, with_layers_named(operations)))


def _with_variants(operation: Operation) -> Operation:
    if operation.stage == "sample":  # The host launches the sampler's kernels, whichever they are.
        return operation.model_copy(update={"varies_with": ["sampling"]})
    if operation.signature.op == "quantized_linear":
        return operation.model_copy(update={"varies_with": ["load_format"]})
    return operation


def _as_product(operation: Operation) -> Operation:
    """Block FP8 was traced as two kernels, which vLLM runs only with DeepGEMM turned off."""
    inputs, outputs = operation.signature.dims["weights"][0]
    signature = SignatureFields(
        op="quantized_linear",
        axis=operation.signature.axis,
        dims={"in_features": inputs, "out_features": outputs},
        attrs={"dtype": operation.signature.attrs["dtype"], "weight_format": "fp8_block"},
    )
    recipe: dict[str, Any] = {"kind": "quantized_linear", "builds_kernels": True}
    recipe["engine_args"] = operation.recipe["engine_args"]
    work = operation.work.model_copy(update={"bytes_per_unit": 2 * (inputs + outputs)})
    return operation.model_copy(update={"signature": signature, "recipe": recipe, "work": work})
