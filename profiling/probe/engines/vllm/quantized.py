"""Quantized layers, whose kernels vLLM picks by the GPU and the layer's shape.

A trace names the product and its format, and no kernel, as it does for cuBLAS. The bench then
builds vLLM's own layer on the GPU, so it times what a server would run there.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from profiling.costs import weight_formats
from profiling.costs.weight_formats import PLAIN, Weights
from profiling.probe import Json
from profiling.probe.errors import not_modelled
from profiling.probe.tracing import program, signing
from profiling.probe.tracing.resolver import Unit


def _fp8(method: Any) -> Weights:
    if method.block_quant:
        if list(method.weight_block_size) != [128, 128]:
            raise not_modelled("FP8 weights in blocks other than 128 × 128")
        return Weights("fp8_block")
    is_static = method.quant_config.activation_scheme == "static"
    return Weights("fp8", activations="" if is_static else "dynamic")


def _compressed_fp8(weights: Any, is_static: bool) -> Weights:
    name = {"tensor": "fp8", "channel": "fp8_channel", "block": "fp8_block"}[weights.strategy]
    return Weights(name, activations="dynamic" if name == "fp8" and not is_static else "")


def _integers(bits: int, group_size: int | None, is_symmetric: bool) -> Weights:
    """AWQ and GPTQ run on the same kernels, the one with zero points and the other without."""
    if bits != 4:
        raise not_modelled(f"{bits}-bit integer weights")
    return Weights("gptq" if is_symmetric else "awq", group_size or -1)


def _nvfp4(in_16_bits: bool) -> Weights:
    return Weights("nvfp4", activations="16-bit" * in_16_bits)


def _packed(method: Any) -> Weights:
    return _integers(method.num_bits, method.group_size, method.weight_quant.symmetric)


def _by_config(is_symmetric: bool) -> Callable[[Any], Weights]:
    return lambda m: _integers(m.quant_config.weight_bits, m.quant_config.group_size, is_symmetric)


# By the class of vLLM's method or, for a compressed-tensors linear layer, of its scheme.
_FORMATS: Mapping[str, Callable[[Any], Weights]] = {
    "UnquantizedLinearMethod UnquantizedFusedMoEMethod": lambda _: Weights(),
    "Fp8LinearMethod Fp8MoEMethod": _fp8,
    "ModelOptFp8LinearMethod ModelOptFp8MoEMethod": lambda _: Weights("fp8"),
    "ModelOptFp8PcPtLinearMethod FBGEMMFp8LinearMethod": lambda _: Weights("fp8_channel"),
    "CompressedTensorsW8A8Fp8": lambda m: _compressed_fp8(m.weight_quant, m.is_static_input_scheme),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda m: _compressed_fp8(
        m.weight_quant, m.static_input_scales
    ),
    "ModelOptNvFp4LinearMethod CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: _nvfp4(False),
    "ModelOptNvFp4W4A16LinearMethod": lambda _: _nvfp4(True),
    "ModelOptNvFp4FusedMoE CompressedTensorsW4A4Fp4": lambda m: _nvfp4(m.use_a16),
    "GptOssMxfp4MoEMethod Mxfp4MoEMethod CompressedTensorsW4A4Mxfp4 "
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: Weights("mxfp4"),
    "AutoAWQMarlinLinearMethod AutoAWQLinearMethod AutoAWQMoEMethod": _by_config(False),
    "AutoGPTQLinearMethod AutoGPTQMoEMethod": _by_config(True),
    "MoeWNA16Method": lambda m: _by_config(not m.quant_config.has_zp)(m),
    "CompressedTensorsWNA16": lambda m: _integers(m.num_bits, m.group_size, m.symmetric),
    "CompressedTensorsWNA16MoEMethod CompressedTensorsWNA16MarlinMoEMethod": _packed,
}


def weights_of(layer: Any) -> Weights:
    """Of a linear layer or of routed experts."""
    method = layer.quant_method
    if isinstance(method, _Traced):
        return method.weights
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    name = type(method).__name__
    for names, read in _FORMATS.items():
        if name in names.split():
            return read(method)
    known = [title for title in ("MXFP8", "INT8", "W4A8", "GGUF") if title in name.upper()]
    raise not_modelled(f"weights in {known[0] if known else 'a special format'} (vLLM's {name})")


@torch.library.custom_op("dooly::quantized_linear", mutates_args=(), device_types="cuda")
def _product(x: torch.Tensor, outputs: int, bias: bool, weights: str) -> torch.Tensor:
    raise NotImplementedError("it is only ever traced")


@_product.register_fake
def _result(x: torch.Tensor, outputs: int, bias: bool, weights: str) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


class _Traced:
    def __init__(self, layer: Any) -> None:
        self.weights = weights_of(layer)
        self.shape = layer.output_size_per_partition, layer.input_size_per_partition

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return _product(x, self.shape[0], bias is not None, " ".join(map(str, self.weights)))


def _drop_unused_indices(layer: Any) -> None:
    """4-bit experts keep an index for each input only if the checkpoint reorders activations."""
    method = layer.quant_method
    is_gptq_reordered = getattr(getattr(method, "quant_config", None), "desc_act", False)
    if not is_gptq_reordered and getattr(method, "actorder", None) != "group":
        for name in [name for name, _ in layer.named_parameters(recurse=False) if "g_idx" in name]:
            setattr(layer, name, None)


def trace_as_products(model: torch.nn.Module) -> bool:
    """Whether any is quantized. Weights stay as a checkpoint has them: repacking takes a GPU."""
    found = False
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        multiplies = isinstance(method, LinearMethodBase | FusedMoEMethodBase)
        is_quantized = multiplies and weights_of(layer).format != PLAIN
        found |= is_quantized
        if is_quantized and isinstance(method, LinearMethodBase):
            layer.quant_method = _Traced(layer)
        elif is_quantized or isinstance(method, BaseKVCacheMethod):
            layer.quant_method.process_weights_after_loading = _drop_unused_indices
    return found


def shapes_in(module: Any) -> list[list[int]]:
    """Of its own weights, as they would be in 16 bits."""
    if isinstance(method := getattr(module, "quant_method", None), _Traced):
        return [list(method.shape)]
    return [list(weight.shape) for weight in module.parameters(recurse=False)]


def is_product(unit: Unit) -> bool:
    return unit.nodes[0].op is torch.ops.dooly.quantized_linear.default


def sign(unit: Unit) -> Json:
    node = unit.nodes[0]
    x, outputs, bias, stored = node.args
    name, group_size, activations = stored.split(" ")
    weights, dtype = Weights(name, int(group_size), activations), program.torch_name(x.dtype)
    entry = weight_formats.product(x.shape[-1], outputs, dtype, bias, weights)
    entry["signature"]["axis"] = signing.axis_of(unit)
    return entry | {"calls": 1, "stage": node.stage}
