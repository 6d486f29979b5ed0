"""The engine settings that decide scheduling, under vLLM's names."""

from dataclasses import dataclass

from simulation.core.sglang.settings import SglangSettings


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings:
    """One engine's settings. The defaults are those of `vllm serve` on an H100."""

    max_model_len: int
    num_gpu_blocks: int
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 1024
    block_size: int = 16
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    async_scheduling: bool = True
    long_prefill_token_threshold: int = 0
    enforce_eager: bool = False
    max_cudagraph_capture_size: int | None = None
    # The sliding window of each KV cache group; None is full attention.
    group_windows: tuple[int | None, ...] = (None,)

    def __post_init__(self) -> None:
        positive = "max_model_len num_gpu_blocks max_num_batched_tokens max_num_seqs block_size"
        for name in positive.split():
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.long_prefill_token_threshold < 0:
            raise ValueError("long_prefill_token_threshold must not be negative.")
        if not self.group_windows or any(w is not None and w < 2 for w in self.group_windows):
            raise ValueError("group_windows needs a group, and each window at least 2 tokens.")
        budget = f"max_num_batched_tokens ({self.max_num_batched_tokens})"
        if self.max_num_batched_tokens < self.max_num_seqs:
            raise ValueError(f"{budget} must be at least max_num_seqs ({self.max_num_seqs}).")
        if self.max_num_batched_tokens < self.max_model_len and not self.enable_chunked_prefill:
            raise ValueError(
                f"Without chunked prefill, {budget} must be at least "
                f"max_model_len ({self.max_model_len})."
            )

    @property
    def max_in_flight_tokens(self) -> int:
        """Tokens that can be scheduled and not yet finished: two steps' worth when async."""
        return self.max_num_batched_tokens * (2 if self.async_scheduling else 1)


Settings = SchedulerSettings | SglangSettings
