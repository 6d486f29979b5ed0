"""Which of the engine's samplers a config's `sampling` runs."""

from collections.abc import Mapping
from typing import Any

from profiling.probe.samplers import GREEDY, SAMPLERS

AUTO = "auto"
_SHORT_NAMES = {"top_p": "temperature+top_p"}
SAMPLINGS = (AUTO, *SAMPLERS, *_SHORT_NAMES)
_COLDEST = 1e-5  # Below this temperature vLLM is greedy.


def sampler_of(params: Mapping[str, Any]) -> str:
    """For a request with this `temperature`, `top_k` and `top_p`. What is left out is neutral."""
    if params.get("temperature", 1) < _COLDEST:
        return GREEDY
    filters = {"top_k": params.get("top_k", 0) > 0, "top_p": params.get("top_p", 1) < 1}
    return "+".join(["temperature", *(name for name, is_on in filters.items() if is_on)])


def sampler_for(sampling: str, generation_config: Mapping[str, Any]) -> str:
    """Both engines give a request that names no sampling the model's own."""
    if sampling == AUTO:
        return sampler_of(generation_config)
    return _SHORT_NAMES.get(sampling, sampling)
