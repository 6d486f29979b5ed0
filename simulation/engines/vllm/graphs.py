"""Which CUDA graphs vLLM captures."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings

LARGEST_CAPTURE = 512


def capture_sizes(settings: "SchedulerSettings") -> list[int]:
    """The token counts that have a graph, in rising order."""
    if settings.enforce_eager:
        return []
    budget = settings.max_num_batched_tokens
    largest = settings.max_cudagraph_capture_size or min(2 * settings.max_num_seqs, LARGEST_CAPTURE)
    limit = min(largest, budget)
    sizes = {1, 2, 4, *range(8, 256, 8), *range(256, limit + 1, 16), budget}
    return sorted(size for size in sizes if size <= limit)
