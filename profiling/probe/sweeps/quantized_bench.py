"""Measures a quantized product in the engine's own layer, which picks a server's kernel."""

from abc import abstractmethod
from typing import Any

import torch

from profiling.costs.weight_formats import Weights
from profiling.probe import Json
from profiling.probe.default_dtype import default_dtype
from profiling.probe.sweeps import timing
from profiling.probe.sweeps.bench import CurveBench
from profiling.probe.sweeps.weights import fill_quantized
from profiling.probe.tracing import program


class QuantizedBench(CurveBench):
    warm_up_sizes = (8192, 1023, 1)
    compiles_by_size = True  # DeepGEMM has a kernel for each tiling.

    def __init__(self, task: Json) -> None:
        super().__init__(task)
        dims, self.attrs = task["signature"]["dims"], task["signature"]["attrs"]
        self.shape = dims["in_features"], dims["out_features"]
        weights = Weights.named_in(self.attrs)
        copies = timing.copies_to_stay_cold(weights.num_bytes(self.shape[0] * self.shape[1]))
        self.layers = [self._layer() for _ in range(copies)]

    @abstractmethod
    def new_layer(self, inputs: int, outputs: int, bias: bool) -> Any: ...

    @abstractmethod
    def fill_with_dummies(self, layer: torch.nn.Module) -> None: ...

    def _layer(self) -> Any:
        with default_dtype(getattr(torch, self.attrs["dtype"])), timing.device():
            layer = self.new_layer(*self.shape, self.attrs.get("bias", False))
            is_dummy = self.attrs.get("load_format") == "dummy"
            for weight in layer.parameters():  # Dummy integers stay as new memory is.
                weight.data.zero_()
            (self.fill_with_dummies if is_dummy else fill_quantized)(layer)
            layer.quant_method.process_weights_after_loading(layer)
        return layer

    def call_at(self, size: int) -> timing.Call:
        width, dtype = self.shape[0], self.attrs["dtype"]
        spec = {"shape": [size, width], "stride": [width, 1], "dtype": dtype, "weight": False}
        x = program.random_tensor(spec, {}, timing.device())
        return lambda repeat: self.layers[repeat % len(self.layers)](x)
