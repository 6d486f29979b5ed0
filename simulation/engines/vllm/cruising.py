"""Running requests that need no decision for many steps.

A request *cruises* while each step decodes one token of it, and it neither ends nor touches a block
that has an id. The scheduler then only writes its row, and its counts are brought up to date when
it is woken. Where the core allows, it is in the convoy, and has no row either.
"""

from typing import TYPE_CHECKING

import numpy as np

from simulation.core.batch import Batch
from simulation.core.convoy import Convoy
from simulation.core.structs import Ids, Struct, inlined
from simulation.engines.vllm.kv_cache import KVCache
from simulation.engines.vllm.request import RUNNING, Requests

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings


class Cruise(Struct):
    requests: Requests
    cache: KVCache
    enabled: bool
    overlap: int  # the steps that are in flight when the next is scheduled
    mask: int  # a token that has none of these bits begins an unnamed block
    updates: int  # the steps that have ended
    size: int
    may_count: bool  # A step has a token for every request, and a block begins where `mask` says.
    left: Ids  # those that have left the convoy, and were counted in a step that is in flight
    num_left: int

    def __init__(self, settings: "SchedulerSettings", cache: KVCache) -> None:
        self.requests, self.cache, self.overlap = (
            cache.requests,
            cache,
            settings.steps_in_flight - 1,
        )
        self.enabled = not (
            settings.drafting.drafts or settings.num_cpu_blocks or settings.layout.stages > 1
        )
        self.mask = (
            cache.hash_size - 1 if cache.is_plain and cache.hash_size.bit_count() == 1 else -1
        )
        has_tokens = settings.max_num_seqs <= settings.token_budget
        self.may_count = has_tokens and self.mask == settings.block_size - 1
        self.left = np.empty(min(settings.max_num_seqs, len(cache.requests)), np.uint32)

    def join(self, index: int, step: int) -> None:
        """If it can, now that a step has given it a token. `step` is the last one scheduled."""
        request, size = self.requests[index], self.cache.hash_size
        is_steady = request.in_flight == request.placeholders == step - self.updates == self.overlap
        if not is_steady or request.status != RUNNING:
            return
        steps = request.final_tokens - request.num_tokens
        if self.mask < 0 or request.hashed < min(request.named, request.width) * size:
            steps = min(
                steps,
                request.slots - request.computed + 1,
                request.hashed + size - request.num_tokens + 1,
                request.slide_at - request.num_tokens + 2,
            )
        if steps > 1:
            request.quiet_from, request.quiet_until = step, step + steps
            self.size += 1

    @inlined
    def regroup(self, convoy: Convoy, running: Ids, listed: int, step: int) -> int:
        """Move requests between the convoy and the `listed` ones. Returns how many those are then.

        The convoy is scheduled first. That changes nothing, if none of it could be preempted.
        """
        convoy.step = step
        while convoy.size and convoy.ends_at() <= step:
            self._list(convoy, 0, running, listed)
            listed += 1
        lacking = convoy.new_blocks(step) + listed - self.cache.pool.num_free  # for decodes
        if lacking <= 0 and self.may_count:
            return self._fill_convoy(convoy, running[:listed], step)
        while lacking > 0 and convoy.size:
            index = self._list(convoy, self._newest(convoy), running, listed)
            own = self.requests[index].computed - self.cache.prefixes.shared_tokens[index]
            listed, lacking = listed + 1, lacking - max(own, 0) // (self.mask + 1)
        return listed

    def _newest(self, convoy: Convoy) -> int:
        """The place of the member that was admitted last."""
        newest, latest = 0, -1
        for at in range(convoy.size):
            admitted = self.requests[convoy.members[at].request].admitted
            if admitted > latest:
                newest, latest = at, admitted
        return newest

    @inlined
    def _list(self, convoy: Convoy, member: int, running: Ids, at: int) -> int:
        """Move one to its place among the first `at` that are running. Returns it."""
        requests, index = self.requests, convoy.leave(member, self.overlap)
        while at and requests[running[at - 1]].admitted > requests[index].admitted:
            running[at] = running[at - 1]
            at -= 1
        running[at] = self.left[self.num_left] = index
        self.num_left += self.overlap
        return index

    def _fill_convoy(self, convoy: Convoy, running: Ids, step: int) -> int:
        """Returns how many stay listed. None joins from behind a prompt, which may take all."""
        kept, is_behind = 0, False
        for index in running:
            request = self.requests[index]
            if request.quiet_until > step and not is_behind:
                before = request.computed + step - 1 - request.quiet_from
                convoy.join(index, before, request.quiet_until)
            else:
                running[kept] = index
                kept += 1
                is_behind |= request.num_tokens + request.placeholders - request.computed > 1
        return kept

    @inlined
    def write_leavers(self, batch: Batch) -> None:
        """Give those that have left the convoy their rows in the step that has ended, in order."""
        requests, indices = self.requests, batch.request
        for index in self.left[: self.num_left]:
            batch.counted_in_window -= batch.convoy.ledger.is_in_window(index)
            row = batch.num_counted = batch.num_counted - 1
            admitted = requests[index].admitted
            while row + 1 < batch.size and requests[indices[row + 1]].admitted < admitted:
                indices[row], batch.scheduled[row] = indices[row + 1], batch.scheduled[row + 1]
                batch.yields[row] = batch.yields[row + 1]
                row += 1
            indices[row], batch.scheduled[row], batch.yields[row] = index, 1, 1
        self.num_left = 0

    def write_rows(self, batch: Batch, row: int, running: Ids, step: int) -> int:
        """Schedule those that cruise at the start of `running`. Returns how many."""
        requests, pool, mask, count, blocks = self.requests, self.cache.pool, self.mask, 0, 0
        indices, computed, free = batch.request[row:], batch.computed[row:], pool.num_free
        for at in range(len(running)):
            request = requests[running[at]]
            before = request.computed + step - 1 - request.quiet_from
            needed = blocks + (before & mask == 0)
            if request.quiet_until <= step or needed > free:
                break
            indices[at], computed[at] = running[at], before
            count, blocks = at + 1, needed
        batch.scheduled[row : row + count] = 1
        batch.yields[row : row + count] = 1
        pool.take_unnamed(blocks)
        return count

    def steady_steps(self, batch: Batch, listed: Ids, step: int) -> int:
        """Those after `step` in which all of its requests cruise, and surely find blocks."""
        if self.size < batch.size or self.mask < 0:
            return 0
        until = step + 1 + self.cache.pool.num_free // batch.size * (self.mask + 1)
        if batch.num_counted:
            until = min(until, batch.convoy.ends_at())
        for index in listed:
            until = min(until, self.requests[index].quiet_until)
        return until - step - 1

    def wake(self, index: int, step: int) -> None:
        """While `step` is being scheduled, which has no row for it so far."""
        request = self.requests[index]
        if not request.quiet_until:
            return
        steps, request.quiet_until = step - 1 - request.quiet_from, 0
        self.size -= 1
        request.computed += steps
        request.num_tokens += steps
        if self.mask >= 0:
            request.slots = (request.computed + self.mask) & ~self.mask
        self.cache.cache_full_blocks(index, request.num_tokens - 1)
