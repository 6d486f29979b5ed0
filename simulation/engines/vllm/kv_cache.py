"""Which blocks each request holds: prefix hits, admission, growth, and what a group lets go."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.prefixes import Prefixes
from simulation.core.structs import Ints, Struct, int_record
from simulation.engines.vllm.block_pool import NULL_BLOCK, BlockPool
from simulation.engines.vllm.block_tables import BlockTables
from simulation.engines.vllm.capacity import most_blocks
from simulation.engines.vllm.request import Requests

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings

NEVER = 2**60
MAX_BLOCKS = 2**27  # gigabytes of bookkeeping, and far more than a GPU holds
FREED = 2**31  # Added to a block that a table has let go. It may keep its tokens for a while.

GROUP = int_record(
    "size",  # the tokens in a block
    "window",  # NEVER if it has none. A state is a window of 2: a token needs only the last.
    "chunk",  # 0 if it has none
    "most_blocks",  # that admission allows for
    "is_aligned",  # it has a block only where a step ends
    "spare",  # blocks beyond those of its tokens: a state for each draft
)


class KVCache(Struct):
    """One replica's cache. A request has a table of blocks in each group, all from one pool."""

    requests: Requests
    prefixes: Prefixes
    tables: BlockTables
    pool: BlockPool
    groups: Annotated[NDArray[Any], GROUP, 1]
    all_widths: int  # the sum of its requests'
    hash_size: int  # prefixes are cached in multiples of this, which whole blocks fill
    caching: bool
    caches_every_window: bool
    has_full_attention: bool
    is_plain: bool  # that is its only group
    lookahead: int  # tokens past a step's, which the draft writes
    max_model_len: int
    dropped_blocks: int  # at the end of a hit
    hits: Annotated[NDArray[np.uint32], np.uint32, 2]  # [group, position], from the last look-up
    attention_hit: int  # the tokens that full attention alone had then, or else the first group
    state_group: int  # one of recurrent layers, or -1
    unwritten: Ints  # the keys of its blocks that the step being scheduled will fill
    num_unwritten: int
    # The last request that found no room, the key at which its hit ended, and the pool's releases.
    refused: int
    refused_key: int
    refused_at: int

    def __init__(
        self,
        settings: "SchedulerSettings",
        requests: Requests,
        widths: Ints,
        prefixes: Prefixes,
        tables: BlockTables,
    ) -> None:
        """`widths` are those of the requests that it may be asked to serve."""
        groups, length = settings.groups, settings.max_model_len
        self.requests, self.prefixes, self.tables, self.refused = requests, prefixes, tables, -1
        # A pool that holds every request at once never evicts, so a larger one behaves the same.
        self.all_widths = int(widths.sum())
        num_blocks = min(settings.num_gpu_blocks, self.all_widths * len(groups) + 1)
        if num_blocks > MAX_BLOCKS:
            raise ValueError(f"A KV cache of more than {MAX_BLOCKS:,} blocks cannot be simulated.")
        self.pool, self.caching = BlockPool(num_blocks), settings.enable_prefix_caching
        self.caches_every_window = settings.release.caches_every_window
        self.has_full_attention = any(not (g.window or g.chunk or g.state) for g in groups)
        self.is_plain = self.has_full_attention and len(groups) == 1
        self.lookahead, self.max_model_len = settings.drafting.passes, length
        self.dropped_blocks = settings.drops_last_block
        self.hash_size = settings.block_size * math.lcm(*(group.multiple for group in groups))
        rows = [
            (
                group.block_tokens(settings.block_size, length),
                2 if group.state in ("align", "all") else group.window or NEVER,
                group.chunk or 0,
                most_blocks(settings, group, length),
                group.state == "align",
                settings.drafting.drafts if group.state else 0,
            )
            for group in groups
        ]
        self.groups = np.array(rows, GROUP)
        self.hits = np.empty((len(groups), widths.max(initial=0)), np.uint32)
        self.state_group = next((at for at, group in enumerate(groups) if group.state), -1)
        room = settings.max_num_batched_tokens // settings.block_size + 2 * settings.max_num_seqs
        self.unwritten = np.empty(2 * room if self.state_group >= 0 else 0, np.int64)

    def is_still_refused(self, index: int) -> bool:
        """Whether nothing that could admit it has happened. A long hit takes long to look up."""
        if index != self.refused or self.pool.num_releases != self.refused_at:
            return False
        return self.pool.find(self.refused_key) == NULL_BLOCK

    def longest_hit(self, index: int) -> int:
        """The tokens of a waiting request that need no computing. Leaves their blocks in `hits`."""
        if not self.caching:
            return 0
        request, groups = self.requests[index], self.groups
        tokens = request.num_tokens - 1  # the last is always computed, for its logits
        if not request.was_preempted:
            tokens = min(tokens, self.prefixes.shared_tokens[index])
        if tokens < self.hash_size:
            self.attention_hit = 0
            return 0
        tokens -= tokens % self.hash_size
        for group in range(len(groups)):
            if groups[group].window == NEVER and not groups[group].chunk:
                tokens = self._leading_hit(index, group, tokens)
        if not self.has_full_attention and groups[0].window != NEVER:
            tokens = self._window_hit(index, 0, tokens)
        self.attention_hit = tokens
        settled = False
        while not settled:  # a shorter hit in one group moves the window of every other
            before = tokens
            for group in range(len(groups)):
                if groups[group].chunk:
                    tokens = self._leading_hit(index, group, tokens)
                elif groups[group].window != NEVER:
                    tokens = self._window_hit(index, group, tokens)
            settled = tokens == before
        return max(tokens - self.dropped_blocks * self.hash_size, 0)

    def admit(self, index: int, hit_tokens: int, new_tokens: int) -> bool:
        """Give a waiting request its hits and its first blocks, if all its tokens would fit."""
        request, pool, groups = self.requests[index], self.pool, self.groups
        if hit_tokens and self._is_unwritten(index, hit_tokens):
            return False
        needed_now = needed_in_all = revived = 0
        end = self.slots_for(hit_tokens + new_tokens)
        for group in range(len(groups)):
            hit_blocks = hit_tokens // groups[group].size
            needed_now += self._blocks_to_add(group, hit_blocks, end)
            most = min(request.num_tokens, groups[group].most_blocks * groups[group].size)
            tokens = request.num_tokens if groups[group].is_aligned else most
            needed_in_all += self._blocks_to_add(group, hit_blocks, tokens)
            for position in range(self._first_needed(group, hit_tokens), hit_blocks):
                revived += pool.blocks[self.hits[group, position]].users == 0
        if max(needed_now, needed_in_all) + revived > pool.num_free:
            return self._refuse(index, hit_tokens)
        self._take_hits(index, hit_tokens, hit_tokens)
        return self.grow(index, new_tokens)

    def admit_for_load(self, index: int, hit_tokens: int, end: int, promised: int) -> bool:
        """As `admit`, with blocks to load tokens into. Others have been `promised` so many."""
        request, first, revived = self.requests[index], hit_tokens // self.hash_size, 0
        for position in range(first):
            revived += self.pool.blocks[self.hits[0, position]].users == 0
        blocks = max(self._blocks_for(0, request.num_tokens), end // self.hash_size + promised)
        if blocks - first + revived > self.pool.num_free:
            return self._refuse(index, hit_tokens)
        self._take_hits(index, hit_tokens, hit_tokens)
        request.computed = request.slots = self._add_blocks(index, 0, end)
        return True

    def blocks_lacking(self, index: int) -> int:
        """For all the tokens that an admitted request has, in a model with one group."""
        request = self.requests[index]
        return self._blocks_to_add(0, self._blocks_for(0, request.slots), request.num_tokens)

    def _refuse(self, index: int, hit_tokens: int) -> bool:
        if self.is_plain:
            self.refused, self.refused_at = index, self.pool.num_releases
            self.refused_key = self.key(index, 0, hit_tokens // self.groups[0].size)
        return False

    def reserve(self, index: int, hit_tokens: int) -> bool:
        """Give a waiting request the blocks for a prompt that is computed elsewhere, if they fit.

        Its last token is computed again here, for its logits.
        """
        request, pool, groups = self.requests[index], self.pool, self.groups
        tokens, needed = request.num_tokens, 0
        for group in range(len(groups)):
            first, hits = self._first_needed(group, tokens - 1), hit_tokens // groups[group].size
            needed += self._blocks_for(group, tokens) - max(first, hits)
            for position in range(first, hits):
                needed += pool.blocks[self.hits[group, position]].users == 0
        if needed > pool.num_free:
            return False
        self._take_hits(index, hit_tokens, tokens - 1)
        request.computed, request.slots = tokens - 1, NEVER
        for group in range(len(groups)):
            size = groups[group].size
            first = max(self._first_needed(group, tokens - 1), hit_tokens // size)
            self._take_blocks(index, group, first, self._blocks_for(group, tokens))
            request.slots = min(request.slots, (tokens + size - 1) // size * size)
        return True

    def grow(self, index: int, new_tokens: int) -> bool:
        """Make room for a running request's next tokens, or say that there is none."""
        request, groups = self.requests[index], self.groups
        if request.computed - request.in_flight >= request.slide_at:
            self._slide(index)
        end = self.slots_for(request.computed + new_tokens)
        if end > request.slots:
            needed, slots = 0, NEVER
            for group in range(len(groups)):
                needed += self._blocks_to_add(group, self._blocks_for(group, request.slots), end)
            if needed > self.pool.num_free:
                return False
            for group in range(len(groups)):
                slots = min(slots, self._add_blocks(index, group, end))
            request.slots = slots
        self.cache_full_blocks(index, min(request.computed + new_tokens, request.num_tokens))
        return True

    def slots_for(self, tokens: int) -> int:
        return min(tokens + self.lookahead, self.max_model_len)

    def cache_full_blocks(self, index: int, tokens: int) -> None:
        """Offer the prefix cache the full blocks among a request's first `tokens` tokens."""
        request = self.requests[index]
        if tokens < request.hashed + self.hash_size:
            return
        start, request.hashed = request.hashed, tokens - tokens % self.hash_size
        if not (self.caching and request.named):
            return
        # A block that no one shares can only be hit after a preemption, so is listed only then.
        listed_tokens = NEVER if request.was_preempted else self.prefixes.shared_tokens[index]
        for group in range(len(self.groups)):
            table, size = self._table(index, group), self.groups[group].size
            for position in range(start // size, min(request.hashed // size, request.named)):
                is_held = NULL_BLOCK < table[position] < FREED
                if not is_held or not self._is_worth_caching(index, group, position):
                    continue
                self.pool.blocks[table[position]].key = key = self.key(index, group, position)
                if (position + 1) * size <= listed_tokens:
                    self.pool.enlist(table[position])
                if group == self.state_group and self.num_unwritten < len(self.unwritten):
                    self.unwritten[self.num_unwritten] = key
                    self.num_unwritten += 1

    def preempt(self, index: int) -> None:
        """Before `free`, so that it can hit those of its blocks that survive until it resumes."""
        request = self.requests[index]
        if self.caching and not request.was_preempted:
            self._name_blocks(index)
            for group in range(len(self.groups)):
                table, size = self._table(index, group), self.groups[group].size
                first = self.prefixes.shared_tokens[index] // size
                for position in range(first, request.hashed // size):
                    block = table[position] % FREED
                    if self.pool.blocks[block].key == self.key(index, group, position):
                        self.pool.enlist(block)
        request.was_preempted = True

    def free(self, index: int) -> None:
        """Last block first, so that the end of a prefix is evicted before its start."""
        request = self.requests[index]
        for group in range(len(self.groups)):
            table, held = self._table(index, group), self._blocks_for(group, request.slots)
            if held > request.named:
                with_keys = self.caching * max(request.hashed // self.hash_size - request.named, 0)
                self.pool.release_unnamed(held - request.named, with_keys)
            for position in range(min(held, request.named) - 1, -1, -1):
                if NULL_BLOCK < table[position] < FREED:
                    self.pool.release(table[position])
        self.tables.give_back(request.table, len(self.groups) * request.width)

    def _take_hits(self, index: int, hit_tokens: int, start: int) -> None:
        """Make a request's tables, with the hits that the token after `start` attends to."""
        request, groups = self.requests[index], self.groups
        request.table = self.tables.reserve(len(groups) * request.width)
        for group in range(len(groups)):
            table, first = self._table(index, group), self._first_needed(group, start)
            table[:first] = NULL_BLOCK
            for position in range(first, hit_tokens // groups[group].size):
                table[position] = self.hits[group, position]
                self.pool.use(table[position])
        request.computed = request.slots = request.hashed = hit_tokens
        request.slide_at, request.last_state, request.named = 0, -1, NEVER
        if self.is_plain and not (self.caching and request.was_preempted):
            request.named = self.caching * self.prefixes.shared_tokens[index] // self.hash_size

    def _take_blocks(self, index: int, group: int, start: int, stop: int) -> None:
        if stop > start:
            self.pool.take_unnamed(stop - start)
        table = self._table(index, group)
        for position in range(start, min(stop, self.requests[index].named)):
            table[position] = self.pool.name()

    def _name_blocks(self, index: int) -> None:
        request, table = self.requests[index], self._table(index, 0)
        for position in range(request.named, self._blocks_for(0, request.slots)):
            table[position] = block = self.pool.name()
            if position < request.hashed // self.hash_size:
                self.pool.blocks[block].key = self.key(index, 0, position)
        request.named = NEVER

    def _blocks_to_add(self, group: int, held: int, tokens: int) -> int:
        missing = max(self._blocks_for(group, tokens) - held, 0)
        return min(missing, 1) if self.groups[group].is_aligned else missing

    def _add_blocks(self, index: int, group: int, tokens: int) -> int:
        """Returns the tokens that its blocks in this group then hold."""
        request, table = self.requests[index], self._table(index, group)
        held, wanted = self._blocks_for(group, request.slots), self._blocks_for(group, tokens)
        if self.groups[group].is_aligned and wanted > held:
            table[held : wanted - 1] = NULL_BLOCK
            request.last_state, held = held - 1, wanted - 1
        self._take_blocks(index, group, held, wanted)
        return (wanted - self.groups[group].spare) * self.groups[group].size

    def _slide(self, index: int) -> None:
        """Free the blocks behind each window. Steps in flight still read theirs."""
        request = self.requests[index]
        finished = max(request.computed - request.in_flight, 0)
        request.slide_at = NEVER
        for group in range(len(self.groups)):
            table, first = self._table(index, group), self._first_needed(group, finished)
            position, own = first - 1, self.groups[group]
            while position >= 0 and self._let_go(table, position):
                position -= 1
            if own.is_aligned and 0 <= request.last_state < first:
                self._let_go(table, request.last_state)
            next_at = (first + 1) * own.size + own.window - 1
            if own.chunk:
                next_at = (finished // own.chunk + 1) * own.chunk
            request.slide_at = min(request.slide_at, next_at)

    def _let_go(self, table: NDArray[np.uint32], position: int) -> bool:
        """False if it has no block there."""
        if not NULL_BLOCK < table[position] < FREED:
            return False
        self.pool.release(table[position])
        table[position] += FREED
        return True

    def _leading_hit(self, index: int, group: int, tokens: int) -> int:
        size = self.groups[group].size
        for position in range(self._first_needed(group, tokens), tokens // size):
            if not self._look_up(index, group, position):
                return position * size // self.hash_size * self.hash_size
        return tokens

    def _window_hit(self, index: int, group: int, tokens: int) -> int:
        """The longest prefix whose last window is cached."""
        size = self.groups[group].size
        needed, end = self._blocks_for(group, self.groups[group].window - 1), tokens // size
        needed += self.dropped_blocks
        for position in range(end - 1, -1, -1):
            if position >= end:
                continue
            if not self._look_up(index, group, position):
                end = position - position % (self.hash_size // size)
            elif end - position == needed:
                break
        return end * size

    def _is_worth_caching(self, index: int, group: int, position: int) -> bool:
        """Whether it lies in the window of a place where a hit can end, or is expected to."""
        own, request = self.groups[group], self.requests[index]
        if own.window == NEVER:
            return True
        reach, per_hash = self._blocks_for(group, own.window - 1), self.hash_size // own.size
        if self.caches_every_window:
            return -(position + 1) % per_hash < reach
        # The same prompt again, one that continues it, or a third that shares what two have.
        for tokens in (request.prompt_tokens - 1, request.prompt_tokens, request.shared_end):
            if 0 < tokens // self.hash_size * per_hash - position <= reach:
                return True
        return False

    def _is_unwritten(self, index: int, tokens: int) -> bool:
        """Attention can read what the same step writes, but a recurrent layer cannot."""
        if self.state_group < 0:
            return False
        key = self.key(index, self.state_group, tokens // self.groups[self.state_group].size - 1)
        for at in range(self.num_unwritten):  # noqa: SIM110 (Numba compiles no generators)
            if self.unwritten[at] == key:
                return True
        return False

    def _look_up(self, index: int, group: int, position: int) -> bool:
        self.hits[group, position] = block_id = self.pool.find(self.key(index, group, position))
        return block_id != NULL_BLOCK

    def key(self, index: int, group: int, position: int) -> int:
        node = self.prefixes.node(index, (position + 1) * self.groups[group].size)
        return (node * len(self.groups) + group) << 32 | position

    def _table(self, index: int, group: int) -> NDArray[np.uint32]:
        request = self.requests[index]
        start = request.table + group * request.width
        return self.tables.entries[start : start + request.width]

    def _first_needed(self, group: int, tokens: int) -> int:
        """The first block that the token after `tokens` attends to."""
        own = self.groups[group]
        skipped = tokens - tokens % own.chunk if own.chunk else max(tokens - own.window + 1, 0)
        return skipped // own.size

    def _blocks_for(self, group: int, tokens: int) -> int:
        own = self.groups[group]
        return (tokens + own.size - 1) // own.size + (own.spare if tokens else 0)
