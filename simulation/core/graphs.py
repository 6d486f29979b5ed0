"""How a step is padded to fit a CUDA graph."""

import numpy as np
from numpy.typing import NDArray


def padding(graph_sizes: list[int]) -> NDArray[np.int64]:
    """The padded size of a step, indexed by its tokens, as far as the graphs reach."""
    sizes = np.array([0, *graph_sizes])
    return sizes[np.searchsorted(sizes, np.arange(sizes[-1] + 1))]
