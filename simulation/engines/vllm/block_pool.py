"""The KV cache's blocks: which are free, which go first, and which hold a known prefix."""

import mmap
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.structs import Ids, Struct, inlined

NULL_BLOCK = 0  # never handed out, as in vLLM; here it also joins the free queue's ends
NO_KEY = -1
UNLISTED = 2**32 - 1

BLOCK = np.dtype(
    [
        ("key", np.int64),  # names the tokens of a full block; its low 32 bits are its position
        ("ahead", np.int64),  # the unnamed blocks between it and the one before it in the queue
        ("users", np.uint32),
        ("earlier", np.uint32),  # neighbours in the free queue
        ("later", np.uint32),
        ("chained", np.uint32),  # the next block in its bucket's ring, or UNLISTED
    ]
)


class BlockPool(Struct):
    """Free blocks with no key go first. The others wait in a queue, the least recently used first.

    A free block keeps its key, so it can be found and used again until it is handed out anew. One
    that nobody will look for needs no id: such *unnamed* blocks are only counted.
    """

    blocks: Annotated[NDArray[Any], BLOCK, 1]
    buckets: Ids  # a hash table: the newest of a ring of listed blocks, which leads to the oldest
    num_free: int
    num_blank: int  # of those, the ones with no key
    num_releases: int  # ever
    last_id: int  # the highest ever given
    spare_id: int  # one that no block has now, whose `later` is the next; or NULL_BLOCK

    def __init__(self, num_blocks: int) -> None:
        self.blocks = _untouched_zeros(num_blocks, BLOCK)
        self.blocks["key"][NULL_BLOCK] = NO_KEY
        self.buckets = _untouched_zeros(2 << num_blocks.bit_length(), np.dtype(np.uint32))
        self.num_free = self.num_blank = num_blocks - 1

    def num_used(self) -> int:
        return len(self.blocks) - 1 - self.num_free

    def take(self) -> int:
        self.take_unnamed(1)
        return self.name()

    @inlined
    def take_unnamed(self, count: int) -> None:
        """Hand out the first free blocks, evicting what they held."""
        blocks, blank = self.blocks, min(count, self.num_blank)
        self.num_free -= count
        self.num_blank -= blank
        count -= blank
        while True:
            block_id = blocks[NULL_BLOCK].later
            block = blocks[block_id]
            if count <= block.ahead:
                block.ahead -= count
                return
            count -= block.ahead + 1
            blocks[NULL_BLOCK].later, blocks[block.later].earlier = block.later, NULL_BLOCK
            if block.chained != UNLISTED:
                self._unlist(block_id)
            block.key, block.later, self.spare_id = NO_KEY, self.spare_id, block_id

    def name(self) -> int:
        """An id for an unnamed block that is in use."""
        block_id = self.spare_id
        if block_id == NULL_BLOCK:
            block_id = self.last_id = self.last_id + 1
        else:
            self.spare_id = self.blocks[block_id].later
        block = self.blocks[block_id]
        block.key, block.users, block.chained = NO_KEY, 1, UNLISTED
        return block_id

    def use(self, block_id: int) -> None:
        """Share a block that `find` has found."""
        blocks = self.blocks
        block = blocks[block_id]
        if block.users == 0:
            blocks[block.earlier].later = block.later
            blocks[block.later].earlier = block.earlier
            blocks[block.later].ahead += block.ahead
            self.num_free -= 1
        block.users += 1

    def release(self, block_id: int) -> None:
        block, ends = self.blocks[block_id], self.blocks[NULL_BLOCK]
        block.users -= 1
        self.num_releases += 1
        if block.users:
            return
        self.num_free += 1
        if block.key == NO_KEY:
            self.num_blank += 1
            block.later, self.spare_id = self.spare_id, block_id
        else:
            block.earlier, block.later, block.ahead = ends.earlier, NULL_BLOCK, ends.ahead
            self.blocks[ends.earlier].later = block_id
            ends.earlier, ends.ahead = block_id, 0

    def release_unnamed(self, count: int, with_keys: int) -> None:
        self.num_releases += count
        self.num_free += count
        self.num_blank += count - with_keys
        self.blocks[NULL_BLOCK].ahead += with_keys

    def find(self, key: int) -> int:
        """The block listed first under this key, or NULL_BLOCK."""
        block_id = newest = self.buckets[self._bucket(key)]
        while block_id != NULL_BLOCK:
            block_id = self.blocks[block_id].chained
            if self.blocks[block_id].key == key:
                return block_id
            if block_id == newest:
                break
        return NULL_BLOCK

    def enlist(self, block_id: int) -> None:
        """Let `find` see a block that has a key. Several blocks may have the same one."""
        block = self.blocks[block_id]
        bucket = self._bucket(block.key)
        if self.buckets[bucket] == NULL_BLOCK:
            block.chained = block_id
        else:
            newest = self.blocks[self.buckets[bucket]]
            block.chained, newest.chained = newest.chained, block_id
        self.buckets[bucket] = block_id

    def _unlist(self, block_id: int) -> None:
        blocks, bucket = self.blocks, self._bucket(self.blocks[block_id].key)
        before = self.buckets[bucket]
        while blocks[before].chained != block_id:
            before = blocks[before].chained
        blocks[before].chained = blocks[block_id].chained
        blocks[block_id].chained = UNLISTED
        if self.buckets[bucket] == block_id:
            self.buckets[bucket] = NULL_BLOCK if before == block_id else before

    def _bucket(self, key: int) -> int:
        # Successive blocks of one prefix fall in successive buckets, which suits the CPU's cache.
        return (((key >> 32) * 0x9E3779B1 >> 8) + key) & (len(self.buckets) - 1)


def _untouched_zeros(length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Takes memory a page at a time, so that a thousand barely used pools cost little."""
    return np.frombuffer(mmap.mmap(-1, length * dtype.itemsize, access=mmap.ACCESS_COPY), dtype)
