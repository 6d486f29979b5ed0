"""vLLM's OffloadingConnector: a second cache, of prompts' full blocks, in the CPU's memory.

A prompt's blocks are stored as they are computed, and a reply's never. The least recently used go
first. A store runs beside later steps, and is taken to end at once.
"""

from simulation.core.batch import Batch
from simulation.core.request_queue import RequestQueue
from simulation.core.structs import Struct
from simulation.engines.vllm.block_pool import NULL_BLOCK, BlockPool
from simulation.engines.vllm.kv_cache import MAX_BLOCKS, KVCache
from simulation.engines.vllm.request import LOADED, LOADING, Requests

BUSY = -1
WRITING = 2**30  # As the users of a block that is being stored.


class CpuCache(Struct):
    """For a model whose layers all have full attention. A block has users while it is loaded."""

    requests: Requests
    cache: KVCache
    pool: BlockPool
    reported: RequestQueue  # those whose loads have ended, until a step's output says so
    steps_ended: int
    enabled: bool
    size: int  # the tokens in a block

    def __init__(self, num_blocks: int, cache: KVCache, reported: RequestQueue) -> None:
        self.requests, self.cache, self.size = cache.requests, cache, cache.hash_size
        self.enabled, self.reported = num_blocks > 0, reported
        if self.enabled:  # A pool that holds every prompt never evicts.
            num_blocks = min(num_blocks, cache.all_widths + len(cache.requests))
        if num_blocks > MAX_BLOCKS:
            raise ValueError(f"A cache of more than {MAX_BLOCKS:,} blocks cannot be simulated.")
        self.pool = BlockPool(num_blocks + 1)

    def longest_hit(self, index: int, gpu_tokens: int) -> int:
        """The tokens that it has beyond those, or BUSY if another request is loading some."""
        first = position = gpu_tokens // self.size
        is_busy = False
        while position < self.requests[index].num_tokens // self.size:
            block = self._find(index, position)
            if block == NULL_BLOCK:
                break
            is_busy |= self.cache.caching and self.pool.blocks[block].users > 0
            position += 1
        self._touch(index)
        return BUSY if is_busy else (position - first) * self.size

    def begin_load(self, index: int, start: int, end: int) -> None:
        request = self.requests[index]
        request.copied_from, request.offloaded = start // self.size, end // self.size
        request.load_step = LOADING
        for position in range(request.copied_from, request.offloaded):
            self.pool.use(self._find(index, position))

    def report_load(self, index: int, step: int) -> None:
        """The worker finds that it has ended, and says so in this step's output."""
        self.requests[index].load_step = step
        self.reported.append(index)

    def end_step(self) -> None:
        self.steps_ended += 1
        while (
            self.reported.size and self.requests[self.reported.head].load_step <= self.steps_ended
        ):
            index = self.reported.pop()
            request = self.requests[index]
            request.load_step = LOADED
            for position in range(request.offloaded - 1, request.copied_from - 1, -1):
                self.pool.release(self._find(index, position))

    def store(self, batch: Batch) -> None:
        """The prompts' blocks that a step completes. One's cannot evict another's."""
        for index in batch.request[: batch.size]:
            self._begin_store(index)
        for index in batch.request[: batch.size]:
            request = self.requests[index]
            for position in range(request.offloaded - 1, request.copied_from - 1, -1):
                block = self._find(index, position)
                if self.pool.blocks[block].users == WRITING:
                    self.pool.blocks[block].users = 1
                    self.pool.release(block)

    def _begin_store(self, index: int) -> None:
        """If they do not all fit, they are tried again with its next step."""
        request, pool = self.requests[index], self.pool
        start, end = request.offloaded, min(request.computed, request.prompt_tokens) // self.size
        missing, kept, request.copied_from = 0, 0, start
        for position in range(start, end):
            block = self._find(index, position)
            missing += block == NULL_BLOCK
            kept += block != NULL_BLOCK and pool.blocks[block].users == 0
        if missing > pool.num_free - kept:
            return
        request.offloaded = max(start, end)
        if not missing:
            return
        self._touch_range(index, start, end)  # So that none of these is evicted for the others.
        for position in range(start, end):
            if self._find(index, position) == NULL_BLOCK:
                block = pool.take()
                pool.blocks[block].key = self.cache.key(index, 0, position)
                pool.enlist(block)
                pool.blocks[block].users = WRITING
        self._touch(index)

    def _touch(self, index: int) -> None:
        self._touch_range(index, 0, self.requests[index].num_tokens // self.size)

    def _touch_range(self, index: int, start: int, end: int) -> None:
        for position in range(end - 1, start - 1, -1):
            block = self._find(index, position)
            if block != NULL_BLOCK:
                self.pool.use(block)
                self.pool.release(block)

    def _find(self, index: int, position: int) -> int:
        return self.pool.find(self.cache.key(index, 0, position))
