"""Block-FP8 linear layers, whose kernel vLLM picks by the GPU and the layer's shape.

A trace names the product and no kernel, as it does for cuBLAS. The bench then builds vLLM's own
layer on the GPU, so it times what a server would run there: on Hopper, DeepGEMM.
"""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.utils.torch_utils import set_default_torch_dtype

from profiling.probe import Json
from profiling.probe.engines.vllm.weights import fill_fp8
from profiling.probe.sweeps import curves, timing
from profiling.probe.sweeps.bench import CurveBench
from profiling.probe.tracing import program, signing
from profiling.probe.tracing.labels import both
from profiling.probe.tracing.resolver import Unit


@torch.library.custom_op("dooly::quantized_linear", mutates_args=(), device_types="cuda")
def _product(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("it is only ever traced")


@_product.register_fake
def _result(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


class _Traced:
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        product = _product(x, layer.weight, layer.weight_scale_inv)
        return product if bias is None else product + bias


def trace_as_products(model: torch.nn.Module) -> None:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, Fp8LinearMethod) and method.block_quant:
            layer.quant_method = _Traced()


def is_product(unit: Unit) -> bool:
    return unit.nodes[0].op is torch.ops.dooly.quantized_linear.default


def sign(unit: Unit) -> Json:
    x, weight, scales = unit.nodes[0].inputs
    outputs, inputs = map(int, weight.shape)
    work = {
        "flops_per_unit": 2 * inputs * outputs,
        "bytes_per_unit": (inputs + outputs) * x.dtype.itemsize,
        "bytes_fixed": weight.num_bytes(both(0)) + scales.num_bytes(both(0)),
    }
    return signing.operation(
        "quantized_linear",
        signing.axis_of(unit),
        {"in_features": inputs, "out_features": outputs},
        {"dtype": program.torch_name(x.dtype), "weight_format": "fp8_block"},
        stage=unit.nodes[0].stage,
        recipe={"kind": "quantized_linear", "builds_kernels": True},
        work=work,
        varies_with=["load_format"],
    )


class QuantizedLinearBench(CurveBench):
    warm_up_sizes = (8192, 1023, 1)

    def __init__(self, task: Json, settings: VllmConfig) -> None:
        super().__init__(task)
        dims, self.dtype = task["signature"]["dims"], settings.model_config.dtype
        self.shape = dims["in_features"], dims["out_features"]
        copies = timing.copies_to_stay_cold(self.shape[0] * self.shape[1])
        self.layers = [self._layer(settings) for _ in range(copies)]

    def _layer(self, settings: VllmConfig) -> torch.nn.Module:
        with set_default_torch_dtype(self.dtype), timing.device():
            layer = ReplicatedLinear(*self.shape, bias=False, quant_config=settings.quant_config)
            if self.task["signature"]["attrs"].get("load_format") == "dummy":
                for weight in layer.parameters():
                    initialize_single_dummy_weight(weight)
            else:
                fill_fp8(layer)
            layer.quant_method.process_weights_after_loading(layer)
        return layer

    def call_at(self, size: int) -> timing.Call:
        width, dtype = self.shape[0], program.torch_name(self.dtype)
        spec = {"shape": [size, width], "stride": [width, 1], "dtype": dtype, "weight": False}
        x = program.random_tensor(spec, {}, timing.device())
        return lambda repeat: self.layers[repeat % len(self.layers)](x)

    def warm_up(self) -> list[str]:
        """DeepGEMM compiles a kernel for each tiling, and picks the tiling by the size."""
        for size in curves.candidates(self.limit):
            self.call_at(size)(0)
        return super().warm_up()
