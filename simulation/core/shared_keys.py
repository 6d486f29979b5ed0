"""The keys that a step's decodes have in common, and so may find in the GPU's L2 cache."""

import numpy as np

from simulation.core.batch import Batch
from simulation.core.prefixes import Prefixes
from simulation.core.structs import Ints, Struct

NOBODY = -1


class SharedKeys(Struct):
    """A row finds what it shares with the last row before it that begins alike, if that is near.

    The chance of a hit is the cache's size over all that was read from that row on.
    """

    prefixes: Prefixes
    cached_tokens: Ints  # by request. Equal tokens are the same memory only after a hit.
    cache_keys: float  # of one layer, that the L2 cache holds; 0 if nothing is ever shared
    roots: Ints  # by request: a number for its first node, or NOBODY
    readers: Ints  # by root: the last request to read it
    read_at: Ints  # by root: `keys_read` before that
    keys_read: int
    partners: Ints  # by request: the last that it was compared with
    common: Ints  # by request: the tokens that those two share

    def __init__(self, prefixes: Prefixes, cached_tokens: Ints, cache_keys: float) -> None:
        self.prefixes, self.cached_tokens = prefixes, cached_tokens
        sharing = np.flatnonzero(prefixes.depths)
        self.cache_keys = cache_keys if len(sharing) else 0.0
        size = len(cached_tokens) if self.cache_keys else 0
        self.roots, self.partners, self.common, self.readers, self.read_at = np.full(
            (5, size), NOBODY
        )
        if size:
            firsts = prefixes.nodes[prefixes.starts[sharing]]
            self.roots[sharing] = np.unique(firsts, return_inverse=True)[1]

    def count(self, batch: Batch, ahead: int = 0) -> float:
        """Or in the step so many `ahead`, if its rows only decode until then."""
        if not self.cache_keys:
            return 0.0
        found, start = 0.0, self.keys_read
        read = start
        for row in range(batch.num_counted, batch.size):
            index, keys = batch.request[row], batch.computed[row] + ahead
            root = self.roots[index]
            if root != NOBODY and batch.scheduled[row] == 1 + batch.drafts[row]:
                if self.read_at[root] >= start:
                    chance = min(self.cache_keys / (read - self.read_at[root]), 1.0)
                    found += chance * min(self._common(index, self.readers[root]), keys)
                self.readers[root], self.read_at[root] = index, read
            read += keys + 1
        self.keys_read = read
        return found

    def _common(self, index: int, other: int) -> int:
        if self.partners[index] != other:
            most = max(self.cached_tokens[index], self.cached_tokens[other])
            self.partners[index] = other
            self.common[index] = self.prefixes.agreement(index, other, 0, most)
        return self.common[index]
