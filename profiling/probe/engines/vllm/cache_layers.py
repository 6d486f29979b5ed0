"""What a model's layers keep in the KV cache. vLLM 0.35 describes this otherwise than 0.26."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu import attn_utils

from profiling.probe import Json
from profiling.probe.engines.vllm.environment import is_since
from profiling.probe.errors import not_modelled
from profiling.probe.tracing import refusals

Layer = tuple[Any, int | None]  # the layout of its pages, and its window

# By a part of the name of vLLM's class for such a cache.
_REFUSED = {
    "MLA": refusals.MLA,
    "Mamba": refusals.RECURRENT,
    "ChunkedLocal": refusals.CHUNKED,
    "CrossAttention": refusals.CROSS_ATTENTION,
}


def _require(kind: type, *supported: str) -> None:
    if (name := kind.__name__) not in supported:
        known = (words for part, words in _REFUSED.items() if part in name)
        raise not_modelled(next(known, f"a special kind of KV cache (vLLM's {name})"))


def _by_spec(settings: VllmConfig) -> Iterator[Layer]:
    for spec in attn_utils.get_kv_cache_spec(settings).values():
        _require(type(spec), "FullAttentionSpec", "SlidingWindowSpec")
        yield spec, spec.sliding_window


def _by_manager(settings: VllmConfig) -> Iterator[Layer]:
    for layer in attn_utils.get_kv_cache_layer_configs(settings).values():
        _require(type(layer.spec), "AttentionSpec")
        _require(layer.manager_cls, "FullAttentionManager", "SlidingWindowManager")
        slides = layer.manager_cls.__name__ == "SlidingWindowManager"
        yield layer.spec, layer.manager_config.params.sliding_window if slides else None


def kv_layers(settings: VllmConfig) -> list[Json]:
    layers = _by_manager if is_since("0.35") else _by_spec
    kinds = Counter(
        (spec.page_size_bytes // spec.block_size // spec.dtype.itemsize, window)
        for spec, window in layers(settings)
    )
    return [
        {"count": count, "elements_per_token": elements, "window": window}
        for (elements, window), count in kinds.items()
    ]
