"""Measures SGLang's sampler, which takes logits in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import create_sampler
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from profiling.probe.bench import Json
from profiling.probe.sampling import TOP_P, SamplingBench


class SamplerBench(SamplingBench):
    def __init__(self, task: Json) -> None:
        super().__init__(task, torch.float32)
        self.sampler = create_sampler()

    def sampler_for(self, size: int) -> Callable[[torch.Tensor], Any]:
        def each(value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.full((size,), value, dtype=dtype, device=self.device)

        info = SamplingBatchInfo(
            temperatures=each(1.0)[:, None],
            top_ps=each(1.0 if self.is_greedy else TOP_P),
            top_ks=each(1 if self.is_greedy else TOP_K_ALL, torch.int32),
            min_ps=each(0.0),
            is_all_greedy=self.is_greedy,
            is_any_greedy=self.is_greedy,
            need_top_p_sampling=not self.is_greedy,
            need_top_k_sampling=self.is_greedy,
            need_min_p_sampling=False,
            vocab_size=self.vocab_size,
        )
        no_logprobs, positions = (False, None, None), each(0, torch.int64)
        return lambda logits: self.sampler(
            LogitsProcessorOutput(next_token_logits=logits), info, *no_logprobs, positions
        )
