"""What the benches of all samplers share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from profiling.probe import timing
from profiling.probe.bench import CurveBench, Json

TOP_P = 0.9
_LOGIT_SPREAD = 3.0


class SamplingBench(CurveBench):
    warm_up_sizes = (1, 2, 8, 16, 24, 256)

    def __init__(self, task: Json, logits_dtype: torch.dtype) -> None:
        super().__init__(task)
        self.device, self.logits_dtype = timing.device(), logits_dtype
        self.vocab_size = task["signature"]["dims"]["vocab_size"]
        self.is_greedy = task["signature"]["attrs"]["sampling"] == "greedy"

    @abstractmethod
    def sampler_for(self, size: int) -> Callable[[torch.Tensor], Any]:
        """Takes the logits of that many requests."""

    def logits(self, size: int) -> torch.Tensor:
        logits = torch.empty(size, self.vocab_size, dtype=self.logits_dtype, device=self.device)
        return logits.normal_(std=_LOGIT_SPREAD)

    def call_at(self, size: int) -> timing.Call:
        sample, logits = self.sampler_for(size), self.logits(size)
        # Top-p may mask its input, which would make the next call easier, so each gets a copy.
        copies = [logits if self.is_greedy else logits.clone() for _ in range(timing.STREAM_CALLS)]
        return lambda repeat: sample(copies[repeat])

    def time(self, call: timing.Call, hot: bool) -> Json:
        return timing.in_stream(call)
