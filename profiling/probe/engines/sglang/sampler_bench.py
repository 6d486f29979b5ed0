"""Measures SGLang's sampler, which takes logits in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import create_sampler
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from profiling.probe import Json
from profiling.probe.sweeps.sampling import SamplingBench


class SamplerBench(SamplingBench):
    def __init__(self, task: Json) -> None:
        super().__init__(task, torch.float32)
        self.sampler = create_sampler()

    def sampler_for(self, size: int) -> Callable[[torch.Tensor], Any]:
        each = partial(self.each, size)
        # SGLang turns a temperature of 0 into this.
        params = {"temperature": 1.0, "top_k": 1} if self.is_greedy else self.params
        info = SamplingBatchInfo(
            temperatures=each(params["temperature"])[:, None],
            top_ps=each(params.get("top_p", 1.0)),
            top_ks=each(params.get("top_k", TOP_K_ALL)),
            min_ps=each(0.0),
            is_all_greedy=self.is_greedy,
            is_any_greedy=self.is_greedy,
            need_top_p_sampling="top_p" in params,
            need_top_k_sampling="top_k" in params,
            need_min_p_sampling=False,
            vocab_size=self.vocab_size,
        )
        no_logprobs, positions = (False, None, None), each(0).long()
        return lambda logits: self.sampler(
            LogitsProcessorOutput(next_token_logits=logits), info, *no_logprobs, positions
        )
