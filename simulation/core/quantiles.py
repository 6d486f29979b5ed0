"""NumPy's quantiles to the bit, several times as fast. A search takes thousands."""

import numpy as np
from numpy.typing import ArrayLike

from simulation.core.structs import Floats


def quantiles(ordered: Floats, levels: ArrayLike) -> Floats:
    """Of values in rising order. Sorting them all is quicker than selecting a few."""
    ranks = (len(ordered) - 1) * np.asarray(levels)
    below = ranks.astype(np.int64)
    low, high = ordered[below], ordered[np.minimum(below + 1, len(ordered) - 1)]
    share, gap = ranks - below, high - low
    return np.where(share < 0.5, low + gap * share, high - gap * (1 - share))


def percentiles(values: Floats, percents: ArrayLike) -> Floats:
    return quantiles(np.sort(values), np.divide(percents, 100))


def median(values: Floats) -> float:
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
