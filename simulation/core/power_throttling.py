"""A GPU's clocks, which its power limit lowers while steps that are bound by arithmetic go on.

The state is how long such load has lasted. It picks the stage of the measured slowdown, and fades
whenever the GPU does anything else.
"""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from simulation.core.batch import Batch
from simulation.core.costs import SustainedLoad
from simulation.core.structs import Floats, Struct, inlined

# A step is load if it reaches this share of the GPU's peak FLOPs. A dense prefill reaches twice it.
LEAST_SHARE_OF_PEAK = 1 / 3


class PowerThrottling(Struct):
    """Holds no state, so replicas share one. Each batch carries its GPU's."""

    arithmetic_ms_per_token: float
    ratios: Annotated[NDArray[np.float64], np.float64, 2]
    edges_ms: Floats
    fading_per_ms: float

    def __init__(self, load: SustainedLoad | None) -> None:
        self.ratios = np.ascontiguousarray(load.ratios) if load else np.ones((1, 1))
        self.edges_ms = np.array([*(load.stages_ms if load else [0]), np.inf])
        if load:
            self.arithmetic_ms_per_token = load.arithmetic_ms_per_token
            # The last stage fades into the first in the measured time.
            fall = load.stages_ms[-1] / load.stages_ms[1]
            self.fading_per_ms = math.log(fall) / load.recovery_ms

    def is_load(self, batch: Batch, gpu_ms: float) -> bool:
        return self.arithmetic_ms_per_token * batch.padded_tokens > LEAST_SHARE_OF_PEAK * gpu_ms

    @inlined
    def slowdown(self, batch: Batch, gpu_ms: float) -> float:
        """The factor, at least 1, on the body of a step that takes `gpu_ms` by the sweeps."""
        if not self.is_load(batch, gpu_ms):
            return 1.0
        edges_ms, stages = self.edges_ms, len(self.edges_ms) - 1
        rest_ms = max(batch.gpu_start_s - batch.load_ended_s, 0.0) * 1e3
        start_ms = batch.load_ms * math.exp(-self.fading_per_ms * rest_ms)
        end_ms, total = start_ms + gpu_ms, 0.0
        for stage in range(stages):
            inside_ms = min(end_ms, edges_ms[stage + 1]) - max(start_ms, edges_ms[stage])
            total += max(inside_ms, 0.0) * self.ratios[batch.padded_tokens, stage]
        factor = max(total / gpu_ms, 1.0) if gpu_ms else 1.0
        batch.load_ms = min(end_ms, edges_ms[stages - 1])
        batch.load_ended_s = batch.gpu_start_s + gpu_ms * factor * 1e-3
        return factor
