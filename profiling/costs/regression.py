"""Non-negative least squares and its held-out error, shared by the latency models."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

FOLDS = 10


def non_negative_fit(features: Floats, targets: Floats, weights: Floats) -> Floats:
    """The coefficients >= 0 that minimise the sum of (weight * residual) squared."""
    from scipy.optimize import nnls  # Slow to import, and a stored fit does not need it.

    weighted = features * weights[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    norms[norms == 0] = 1.0
    solution, _ = nnls(weighted / norms, targets * weights, maxiter=100 * features.shape[1])
    return np.asarray(solution / norms, dtype=np.float64)


def held_out_error(
    targets: Floats,
    predict: Callable[[Indices, Indices], Floats],
    weights: Floats | None = None,
) -> float | None:
    """Mean relative error of `predict(train, test)` over k folds; None for a single point."""
    if len(targets) < 2:
        return None
    index = np.arange(len(targets))
    predicted = np.empty(len(targets))
    for fold in range(min(FOLDS, len(targets))):
        held = index % FOLDS == fold
        predicted[held] = predict(index[~held], index[held])
    return float(np.average(np.abs(predicted - targets) / targets, weights=weights))
