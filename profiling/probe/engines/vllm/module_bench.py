"""Measures a stateful module, such as a mixture of experts, by calling it."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from profiling.probe import Json
from profiling.probe.engines.vllm.weights import route_evenly
from profiling.probe.sweeps import timing
from profiling.probe.sweeps.bench import CurveBench
from profiling.probe.tracing import program
from profiling.probe.tracing.labels import both

_INPUTS_UP_TO = 512  # so few tokens leave some experts idle, and which ones is a matter of chance


def arguments(recipe: Json, size: int) -> tuple[list[Any], Json]:
    tensors = [
        program.random_tensor(spec, both(size), timing.device()) for spec in recipe["inputs"]
    ]

    def decode(argument: Any) -> Any:
        return tensors[argument["tensor"]] if isinstance(argument, dict) else argument

    kwargs = {name: decode(item) for name, item in recipe["kwargs"].items()}
    return [decode(item) for item in recipe["args"]], kwargs


class ModuleBench(CurveBench):
    # Triton compiles a kernel for each tiling, and for sizes that 16 does and does not divide.
    warm_up_sizes = (*(2**k for k in range(14)), 24, 48, 72, 96, 136, 743, 1485, 2969, 5939)

    def __init__(self, task: Json, settings: VllmConfig, module: torch.nn.Module) -> None:
        super().__init__(task)
        self.settings, self.module = settings, module
        if experts := task["signature"]["dims"].get("num_experts"):
            route_evenly(module, experts)

    def call_at(self, size: int) -> timing.Call:
        count = timing.MAX_REPEATS if size <= _INPUTS_UP_TO else 2
        inputs = [arguments(self.task["recipe"], size) for _ in range(count)]

        def call(repeat: int) -> Any:
            args, kwargs = inputs[repeat % count]
            with set_forward_context(None, self.settings, num_tokens=size):
                return self.module(*args, **kwargs)

        return call

    def time(self, call: timing.Call, hot: bool) -> Json:
        return timing.in_graph(call, sample_ms=6.0, hot=hot)  # long enough to average over routings
