"""How badly a trace's prompts bunch up, in a measure that needs no model or GPU."""

import numpy as np
from numpy.typing import NDArray

from simulation.traffic.traffic import Traffic

UTILISATIONS = (0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
RANKS = ((0.45, 0.55), (0.7, 0.8), (0.88, 0.92), (0.95, 1))
SIZE = len(UTILISATIONS) * len(RANKS)


def congestion(traffic: Traffic) -> NDArray[np.float64]:
    """The tokens that a request finds ahead of it, with its own, in a queue that only prefills.

    For each speed of that queue, the logarithm of their mean over each range of ranks.
    """
    assert traffic.arrival_us is not None
    arrived = np.cumsum(traffic.input_tokens)
    elapsed = traffic.arrival_us / max(traffic.arrival_us[-1], 1)
    figures = []
    for utilisation in UTILISATIONS:
        ahead = arrived - elapsed * arrived[-1] / utilisation
        backlog = np.sort(ahead - np.minimum.accumulate(ahead - traffic.input_tokens))
        for low, high in np.array(RANKS) * len(backlog):
            figures.append(backlog[int(low) : int(high) + 1].mean())
    return np.log(np.maximum(figures, 1))
