"""The ways to sample that run other kernels, and the request that stands for each."""

from collections.abc import Mapping

GREEDY = "greedy"

# A kernel's time depends on which filters are on, and hardly on their values.
SAMPLERS: Mapping[str, Mapping[str, float]] = {
    GREEDY: {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "temperature+top_p": {"temperature": 0.7, "top_p": 0.9},
    "temperature+top_k": {"temperature": 0.7, "top_k": 20},
    "temperature+top_k+top_p": {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
}
