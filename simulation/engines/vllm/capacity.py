"""How many KV cache blocks a model gets, and how long a request they hold, as vLLM counts."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from profiling.costs.layers import Cache

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings


class CacheLayout(NamedTuple):
    """Layers split into cache groups of equal size, which draw blocks from one pool."""

    group_windows: tuple[int | None, ...]
    bytes_per_block: int


def cache_layout(caches: Mapping[Cache, int], block_size: int, dtype: str) -> CacheLayout:
    """Group the layers, given how many keep each cache."""
    layers: Counter[tuple[int | None, int]] = Counter()
    for cache, count in caches.items():
        layers[cache.window, cache.bytes_per_token(dtype) * block_size] += count
    windows = {window for window, _ in layers}
    if len(windows) == 1:
        return CacheLayout(tuple(windows), sum(page * n for (_, page), n in layers.items()))
    pages = {page for _, page in layers}
    if len(pages) > 1:
        raise ValueError("Layers that differ in both window and KV size are not modelled.")
    # Groups are as large as the rarest kind of layer, unless the kinds are about as common.
    fewest, most = min(layers.values()), max(layers.values())
    group_size = most if most < 1.5 * fewest else fewest
    groups = [window for (window, _), n in layers.items() for _ in range(0, n, group_size)]
    return CacheLayout(tuple(groups), group_size * pages.pop())


def window_blocks(settings: "SchedulerSettings", window: int, max_model_len: int) -> int:
    """The most blocks that one request can hold in a sliding-window group."""
    tokens = min(window - 1 + settings.max_in_flight_tokens, max_model_len)
    return -(-tokens // settings.block_size) + 1  # the window need not start on a block's edge


def blocks_needed(settings: "SchedulerSettings", max_model_len: int) -> int:
    """The blocks that vLLM demands at start-up, to hold one request of this length."""
    return sum(
        -(-max_model_len // settings.block_size)
        if window is None
        else window_blocks(settings, window, max_model_len)
        for window in settings.group_windows
    )


def longest_request(settings: "SchedulerSettings") -> int:
    """The most tokens, prompt plus output, of a request that is sure to finish.

    vLLM's pool keeps one null block that the start-up check forgets, so a request that needs the
    whole pool would wait for ever.
    """

    def peak_blocks(tokens: int) -> int:
        blocks = -(-(tokens - 1) // settings.block_size)  # the last token is never computed
        return sum(
            min(blocks, window_blocks(settings, window, settings.max_model_len))
            if window
            else blocks
            for window in settings.group_windows
        )

    lengths = range(1, settings.max_model_len + 1)
    return bisect_right(lengths, settings.num_gpu_blocks - 1, key=peak_blocks)
