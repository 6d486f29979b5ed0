"""The settings that decide SGLang's scheduling, under its names."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simulation.core.sglang import graphs
from simulation.core.workload import Workload

NO_CHUNKS = -1


@dataclass(frozen=True, kw_only=True)
class SglangSettings:
    """One engine's settings, as they are once it has started. The defaults are an H100's."""

    context_length: int
    max_total_tokens: int  # the size of the KV pool
    chunked_prefill_size: int = 8192  # or NO_CHUNKS
    max_prefill_tokens: int = 16384
    max_running_requests: int = 4096
    page_size: int = 1
    schedule_conservativeness: float = 1.0
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    cuda_graph_max_bs_decode: int = 256  # in requests; 0 for no graphs
    cuda_graph_max_bs_prefill: int = 8192  # in tokens; 0 for no graphs

    def __post_init__(self) -> None:
        least = dict.fromkeys(("cuda_graph_max_bs_decode", "cuda_graph_max_bs_prefill"), 0)
        least |= dict.fromkeys(("context_length", "max_total_tokens", "max_prefill_tokens"), 1)
        least |= dict.fromkeys(("max_running_requests", "page_size"), 1)
        for name, bound in least.items():
            if getattr(self, name) < bound:
                raise ValueError(f"{name} must be at least {bound}, not {getattr(self, name)}.")
        if not 0 <= self.schedule_conservativeness < math.inf:
            raise ValueError("schedule_conservativeness must be finite and not negative.")
        if self.chunked_prefill_size < 1 and self.chunked_prefill_size != NO_CHUNKS:
            raise ValueError(f"chunked_prefill_size must be at least 1, or {NO_CHUNKS} for none.")
        for name in ("max_total_tokens", "chunked_prefill_size"):
            if (tokens := getattr(self, name)) > 0 and tokens % self.page_size:
                raise ValueError(
                    f"{name} ({tokens}) must be a multiple of page_size ({self.page_size})."
                )

    @property
    def decode_graph_sizes(self) -> list[int]:
        return graphs.decode_sizes(min(self.cuda_graph_max_bs_decode, self.max_running_requests))

    @property
    def prefill_graph_sizes(self) -> list[int]:
        most = self.max_running_requests * self.context_length
        return graphs.prefill_sizes(min(self.cuda_graph_max_bs_prefill, most))

    @property
    def longest_request(self) -> int:
        """The most tokens, prompt plus output, of a request that is served in full."""
        return max(min(self.context_length - 2, self.max_total_tokens - self.page_size - 1), 0)

    def rejects(self, workload: Workload) -> NDArray[np.bool_]:
        """The requests that SGLang would refuse, or whose replies it would cut short."""
        prompts, outputs, page = workload.input_tokens, workload.output_tokens, self.page_size
        return (
            (prompts + outputs > self.longest_request)
            | (prompts > min(self.context_length, self.max_total_tokens) - 7)
            | (-(-prompts // page) * page + outputs + page >= self.max_total_tokens)
        )

    # The rest is what code that serves either engine asks, by the names of SchedulerSettings.

    @property
    def max_model_len(self) -> int:
        return self.context_length

    @property
    def block_size(self) -> int:
        return self.page_size

    @property
    def num_gpu_blocks(self) -> int:
        return self.max_total_tokens // self.page_size

    @property
    def max_num_seqs(self) -> int:
        return self.max_running_requests

    @property
    def max_num_batched_tokens(self) -> int:
        """The most tokens in a step, with its padding."""
        # The request that crosses max_prefill_tokens is still admitted.
        prefill = min(self.max_prefill_tokens + self.context_length, self.max_total_tokens)
        if self.chunked_prefill_size != NO_CHUNKS:
            prefill = min(prefill, self.chunked_prefill_size)
        padded = next((size for size in self.prefill_graph_sizes if size >= prefill), prefill)
        return max(padded, self.max_running_requests)

    @property
    def enable_prefix_caching(self) -> bool:
        return not self.disable_radix_cache

    @property
    def async_scheduling(self) -> bool:
        return not self.disable_overlap_schedule
