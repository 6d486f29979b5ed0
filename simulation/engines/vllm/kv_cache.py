"""Which blocks each request holds: prefix hits, admission, growth and sliding windows."""

from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray

from simulation.core.prefixes import Prefixes
from simulation.core.structs import Ints, Struct
from simulation.engines.vllm.block_pool import NULL_BLOCK, BlockPool
from simulation.engines.vllm.block_tables import BlockTables
from simulation.engines.vllm.capacity import window_blocks
from simulation.engines.vllm.request import Requests

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings

NEVER = 2**60  # as a window, full attention
MAX_BLOCKS = 2**27  # gigabytes of bookkeeping, and far more than a GPU holds


class KVCache(Struct):
    """One replica's cache. A request has a table of blocks in each group, all from one pool."""

    requests: Requests
    prefixes: Prefixes
    tables: BlockTables
    pool: BlockPool
    block_size: int
    caching: bool
    windows: Ints  # by group
    most_blocks: Ints  # by group: the most that one request holds at a time
    hits: Annotated[NDArray[np.uint32], np.uint32, 2]  # [group, position], from the last look-up

    def __init__(
        self,
        settings: "SchedulerSettings",
        requests: Requests,
        widths: Ints,
        prefixes: Prefixes,
        tables: BlockTables,
    ) -> None:
        """`widths` are those of the requests that it may be asked to serve."""
        windows = settings.group_windows
        self.requests, self.prefixes, self.tables = requests, prefixes, tables
        # A pool that holds every request at once never evicts, so a larger one behaves the same.
        num_blocks = min(settings.num_gpu_blocks, int(widths.sum()) * len(windows) + 1)
        if num_blocks > MAX_BLOCKS:
            raise ValueError(f"A KV cache of more than {MAX_BLOCKS:,} blocks cannot be simulated.")
        self.pool = BlockPool(num_blocks)
        self.block_size, self.caching = settings.block_size, settings.enable_prefix_caching
        self.windows = np.array([window or NEVER for window in windows])
        self.most_blocks = np.array(
            [window_blocks(settings, w, settings.max_model_len) if w else NEVER for w in windows]
        )
        self.hits = np.empty((len(windows), widths.max(initial=0)), np.uint32)

    def longest_hit(self, index: int) -> int:
        """The tokens of a waiting request that need no computing. Leaves their blocks in `hits`."""
        if not self.caching:
            return 0
        request = self.requests[index]
        tokens = request.num_tokens - 1  # the last is always computed, for its logits
        if not request.was_preempted:
            tokens = min(tokens, self.prefixes.shared_tokens[index])
        blocks = tokens // self.block_size
        for group in range(len(self.windows)):
            if self.windows[group] == NEVER:
                blocks = self._leading_hits(index, group, blocks)
        settled = False
        while not settled:  # a shorter hit in one group moves the window of every other
            settled = True
            for group in range(len(self.windows)):
                if self.windows[group] != NEVER:
                    found = self._window_hits(index, group, blocks)
                    settled, blocks = settled and found == blocks, found
        return blocks * self.block_size

    def admit(self, index: int, hit_tokens: int, new_tokens: int) -> bool:
        """Give a waiting request its hits and its first blocks, if all its tokens would fit."""
        request, pool, groups = self.requests[index], self.pool, len(self.windows)
        hit_blocks = hit_tokens // self.block_size
        all_blocks = self._blocks_for(request.num_tokens)
        needed_now = groups * (self._blocks_for(hit_tokens + new_tokens) - hit_blocks)
        needed_in_all = revived = 0
        for group in range(groups):
            needed_in_all += max(min(all_blocks, self.most_blocks[group]) - hit_blocks, 0)
            for position in range(self._first_in_window(group, hit_tokens), hit_blocks):
                revived += pool.blocks[self.hits[group, position]].users == 0
        if max(needed_now, needed_in_all) + revived > pool.num_free:
            return False

        request.table = self.tables.reserve(groups * request.width)
        for group in range(groups):
            table, first = self._table(index, group), self._first_in_window(group, hit_tokens)
            table[:first] = NULL_BLOCK
            for position in range(first, hit_blocks):
                table[position] = self.hits[group, position]
                pool.use(table[position])
        request.computed = request.slots = request.hashed = request.slid = hit_tokens
        request.slide_at = 0
        return self.grow(index, new_tokens)

    def grow(self, index: int, new_tokens: int) -> bool:
        """Make room for a running request's next tokens, or say that there is none."""
        request = self.requests[index]
        if request.computed - request.in_flight >= request.slide_at:
            self._slide(index)
        end = request.computed + new_tokens
        if end > request.slots:
            held, wanted = request.slots // self.block_size, self._blocks_for(end)
            if (wanted - held) * len(self.windows) > self.pool.num_free:
                return False
            for group in range(len(self.windows)):
                table = self._table(index, group)
                for position in range(held, wanted):
                    table[position] = self.pool.take()
            request.slots = wanted * self.block_size
        self.cache_full_blocks(index, min(end, request.num_tokens))
        return True

    def cache_full_blocks(self, index: int, tokens: int) -> None:
        """Offer the prefix cache the full blocks among a request's first `tokens` tokens."""
        request = self.requests[index]
        if tokens < request.hashed + self.block_size:
            return
        first, last = request.hashed // self.block_size, tokens // self.block_size
        request.hashed = last * self.block_size
        if not self.caching:
            return
        # A block that no one shares can only be hit after a preemption, so is listed only then.
        listed_tokens = NEVER if request.was_preempted else self.prefixes.shared_tokens[index]
        for group in range(len(self.windows)):
            table = self._table(index, group)
            for position in range(first, last):
                self.pool.blocks[table[position]].key = self._key(index, group, position)
                if (position + 1) * self.block_size <= listed_tokens:
                    self.pool.enlist(table[position])

    def preempt(self, index: int) -> None:
        """Free a request's blocks, such that it can hit those that survive until it resumes."""
        request = self.requests[index]
        if self.caching and not request.was_preempted:
            first = self.prefixes.shared_tokens[index] // self.block_size
            for group in range(len(self.windows)):
                table = self._table(index, group)
                for position in range(first, request.hashed // self.block_size):
                    if self.pool.blocks[table[position]].key == self._key(index, group, position):
                        self.pool.enlist(table[position])
        request.was_preempted = True
        self.free(index)

    def free(self, index: int) -> None:
        request = self.requests[index]
        for group in range(len(self.windows)):
            first = self._first_in_window(group, request.slid)
            self._release(index, group, first, request.slots // self.block_size)
        self.tables.give_back(request.table, len(self.windows) * request.width)

    def _slide(self, index: int) -> None:
        """Free the blocks behind each window. Steps in flight still read theirs."""
        request = self.requests[index]
        finished = request.computed - request.in_flight
        request.slide_at = NEVER
        for group in range(len(self.windows)):
            first = self._first_in_window(group, finished)
            self._release(index, group, self._first_in_window(group, request.slid), first)
            next_at = (first + 1) * self.block_size + self.windows[group] - 1
            request.slide_at = min(request.slide_at, next_at)
        request.slid = finished

    def _release(self, index: int, group: int, first: int, last: int) -> None:
        """Last block first, so that the end of a prefix is evicted before its start."""
        table, pool = self._table(index, group), self.pool
        for position in range(last - 1, first - 1, -1):
            pool.release(table[position])

    def _leading_hits(self, index: int, group: int, limit: int) -> int:
        for position in range(limit):
            if not self._look_up(index, group, position):
                return position
        return limit

    def _window_hits(self, index: int, group: int, limit: int) -> int:
        """The longest prefix, in blocks, whose last window is cached."""
        needed = self._blocks_for(self.windows[group] - 1)
        end = limit
        for position in range(limit - 1, -1, -1):
            if not self._look_up(index, group, position):
                end = position
            elif end - position == needed:
                break
        return end

    def _look_up(self, index: int, group: int, position: int) -> bool:
        self.hits[group, position] = block_id = self.pool.find(self._key(index, group, position))
        return block_id != NULL_BLOCK

    def _key(self, index: int, group: int, position: int) -> int:
        node = self.prefixes.node(index, (position + 1) * self.block_size)
        return (node * len(self.windows) + group) << 32 | position

    def _table(self, index: int, group: int) -> NDArray[np.uint32]:
        request = self.requests[index]
        start = request.table + group * request.width
        return self.tables.entries[start : start + request.width]

    def _first_in_window(self, group: int, tokens: int) -> int:
        """The first block that the token after `tokens` attends to."""
        return max(tokens - self.windows[group] + 1, 0) // self.block_size

    def _blocks_for(self, tokens: int) -> int:
        return (tokens + self.block_size - 1) // self.block_size
