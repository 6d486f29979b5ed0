"""Which CUDA graphs vLLM captures, and how either engine pads a step to fit one."""

import numpy as np
from numpy.typing import NDArray

from simulation.core.settings import SchedulerSettings, Settings
from simulation.core.sglang.graphs import PREFILL_PADDING_FACTOR
from simulation.core.sglang.settings import SglangSettings

LARGEST_CAPTURE = 512


def capture_sizes(settings: SchedulerSettings) -> list[int]:
    """The token counts that have a graph, in rising order."""
    if settings.enforce_eager:
        return []
    budget = settings.max_num_batched_tokens
    largest = settings.max_cudagraph_capture_size or min(2 * settings.max_num_seqs, LARGEST_CAPTURE)
    limit = min(largest, budget)
    sizes = {1, 2, 4, *range(8, 256, 8), *range(256, limit + 1, 16), budget}
    return sorted(size for size in sizes if size <= limit)


def padded_tokens(settings: SchedulerSettings) -> NDArray[np.int64]:
    """The padded size of a step, indexed by its tokens, as far as the graphs reach."""
    return _padding(capture_sizes(settings))


def graph_tables(settings: Settings) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """As `padded_tokens`, for full graphs and for piecewise ones. 0 stands for no graph."""
    if isinstance(settings, SglangSettings):
        prefill = _padding(settings.prefill_graph_sizes)
        prefill[prefill > PREFILL_PADDING_FACTOR * np.arange(len(prefill))] = 0
        return _padding(settings.decode_graph_sizes), prefill
    padded = padded_tokens(settings)
    return padded[padded <= settings.max_num_seqs], padded  # a request's slot for each token


def _padding(graph_sizes: list[int]) -> NDArray[np.int64]:
    sizes = np.array([0, *graph_sizes])
    return sizes[np.searchsorted(sizes, np.arange(sizes[-1] + 1))]
