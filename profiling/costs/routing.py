"""How many experts a step's tokens touch, and so how many experts' weights it reads.

Sweeps have random weights, which spread tokens evenly. Trained routers favour some experts. Their
popularity is taken to follow a beta distribution, as docs/accuracy.md explains.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import betaln

from profiling.costs.regression import Floats

# The distribution's first parameter, and the least sum of both: few experts are used more evenly.
SHAPE, LEAST_CONCENTRATION = 0.7, 11.0
ERROR = 0.12  # Half of what the skew takes off a decode step's experts.

Dims = Mapping[str, Any]


def is_routed(dims: Dims) -> bool:
    return {"num_experts", "top_k"} <= dims.keys() and dims["top_k"] < dims["num_experts"]


def _share(dims: Dims) -> float:
    return float(dims["top_k"] / dims["num_experts"])


def touched_at_random(dims: Dims, tokens: Floats) -> Floats:
    return np.asarray(dims["num_experts"] * (1 - (1 - _share(dims)) ** tokens))


def touched_when_trained(dims: Dims, tokens: Floats) -> Floats:
    share = _share(dims)
    total = max(SHAPE / share, LEAST_CONCENTRATION)
    a, b = total * share, total * (1 - share)
    return np.asarray(dims["num_experts"] * -np.expm1(betaln(a, b + tokens) - betaln(a, b)))


def trained_ms(dims: Dims, tokens: Floats, random_ms: Floats) -> Floats:
    """From a rising sweep: the time of fewer tokens that touch as many experts, and the rest's.

    A further token takes what it does at the sweep's far end, where every expert is read anyway.
    """
    idle = 1 - touched_when_trained(dims, tokens) / dims["num_experts"]
    fewer = np.log(np.maximum(idle, 1e-12)) / np.log1p(-_share(dims))
    half_ms = np.interp(tokens[-1] / 2, tokens, random_ms)
    token_ms = max(random_ms[-1] - half_ms, 0) / (tokens[-1] / 2)
    return np.minimum(np.interp(fewer, tokens, random_ms) + token_ms * (tokens - fewer), random_ms)


def trained_points(dims: Dims, tokens: Floats, random_ms: Floats) -> Sequence[Mapping[str, Any]]:
    pairs = zip(tokens.tolist(), trained_ms(dims, tokens, random_ms).tolist(), strict=True)
    return [{"at": {"tokens": int(size)}, "median_ms": ms} for size, ms in pairs]
