"""Measures a stateless unit from its description alone, with no model and no engine."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from profiling.probe import Json
from profiling.probe.sweeps import timing
from profiling.probe.sweeps.bench import CurveBench
from profiling.probe.tracing import program
from profiling.probe.tracing.labels import both

# An engine compiles once, for its largest step, and Inductor picks its tiling for that size.
_COMPILED_FOR = 8192
_INDUCTOR = {
    "enable_auto_functionalized_v2": False,
    "combo_kernels": True,
    "benchmark_combo_kernel": True,
    "size_asserts": False,
    "guard_filter_fn": lambda guards: [False] * len(guards),
}


@functools.cache
def _runnable(text: str, compiled: bool) -> Callable[..., Any]:
    written = json.loads(text)
    forward: Callable[..., Any] = program.load(written, timing.device()).forward
    if not compiled or timing.device().type == "cpu":
        return forward
    inputs = program.random_inputs(written, both(_COMPILED_FOR), timing.device())
    for spec, tensor in zip(written["inputs"], inputs, strict=True):
        for at, dim in enumerate(spec["shape"]):
            if isinstance(dim, str):
                torch._dynamo.mark_dynamic(tensor, at)
    forward = torch.compile(forward, fullgraph=True, dynamic=False, options=dict(_INDUCTOR))
    forward(*inputs)
    return forward


class ProgramBench(CurveBench):
    def __init__(self, task: Json) -> None:
        super().__init__(task)
        self.program = task["recipe"]["program"]
        self.forward = _runnable(json.dumps(self.program), task["recipe"]["compiled"])
        self.follows_clocks = any("mm" in step["op"] for step in self.program["steps"])

    @functools.cached_property
    def weights(self) -> dict[int, list[torch.Tensor]]:
        """Copies of each weight to take turns with, since no layer finds its own in the cache."""
        weights = {}
        for number, spec in enumerate(self.program["inputs"]):
            if spec["weight"]:
                first = program.random_tensor(spec, {}, timing.device())
                spares = 0 if spec["table"] else timing.copies_to_stay_cold(first.nbytes) - 1
                weights[number] = [first, *(first.clone() for _ in range(spares))]
        return weights

    def call_at(self, size: int) -> timing.Call:
        sizes = both(size)
        below = program.index_bound(self.program, sizes)
        inputs = [
            self.weights.get(number) or [program.random_tensor(spec, sizes, timing.device(), below)]
            for number, spec in enumerate(self.program["inputs"])
        ]
        return lambda repeat: self.forward(*(copies[repeat % len(copies)] for copies in inputs))
