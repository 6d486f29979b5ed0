"""How vLLM sorts a model's layers into groups that draw equal blocks from one pool."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from profiling.costs.layers import Cache

# vLLM's mamba_cache_mode: one state, one for the end of each step, or one for every block.
StateMode = Literal["none", "align", "all"]


class CacheGroup(NamedTuple):
    """With no field given, layers of full attention."""

    window: int | None = None
    chunk: int | None = None
    state: StateMode | None = None  # Of recurrent layers.
    multiple: int = 1  # Of block_size, in its blocks: its layers keep that much less per token.

    def block_tokens(self, block_size: int, max_model_len: int) -> int:
        return max_model_len if self.state == "none" else block_size * self.multiple


class CacheLayout(NamedTuple):
    groups: tuple[CacheGroup, ...]
    bytes_per_block: int


def hybrid_block_size(caches: Mapping[Cache, int], dtype: str, unit: int) -> int:
    """The least multiple of `unit` at which a block of attention holds a layer's state."""
    state_bytes = max(cache.bytes_per_request for cache in caches)
    token_bytes = max(cache.bytes_per_token(dtype) for cache in caches)
    return unit * max(math.ceil(state_bytes / (unit * token_bytes)) if token_bytes else 1, 1)


def cache_layout(
    caches: Mapping[Cache, int], block_size: int, dtype: str, mode: StateMode = "none"
) -> CacheLayout:
    """Group the layers, given how many keep each cache."""
    pages = {c: c.bytes_per_request or c.bytes_per_token(dtype) * block_size for c in caches}
    kinds = {
        c: CacheGroup(c.window, c.chunk, mode if c.bytes_per_request else None) for c in caches
    }
    if len({*kinds.values()}) == 1:
        return CacheLayout((*{*kinds.values()},), sum(pages[c] * n for c, n in caches.items()))
    page, layers = max(pages.values()), Counter[tuple[CacheGroup, Cache]]()
    for cache, count in caches.items():
        # A smaller page takes more tokens if they fill it exactly, and is otherwise padded.
        fills = not cache.bytes_per_request and page % pages[cache] == 0
        layers[kinds[cache]._replace(multiple=page // pages[cache] if fills else 1), cache] = count
    # Groups are as large as the rarest kind of layer, unless the kinds are about as common.
    fewest, most = min(layers.values()), max(layers.values())
    size = most if most < 1.5 * fewest else fewest
    groups = [group for (group, _), n in layers.items() for _ in range(0, n, size)]
    return CacheLayout(tuple(groups), size * page)
