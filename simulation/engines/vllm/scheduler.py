"""vLLM's v1 scheduling policy, first come first served.

There is no prefill phase and no decode phase. A request has tokens, some of them computed, and
each step spends a budget on letting the computed catch up: running requests first, in the order
of their admission, then waiting ones. When blocks run out the newest running request loses its
own, and computes them again later.

With speculation a request's drafts count as its tokens, until a step rejects them.

In a decode pool a new request is first given blocks for its prompt, which NixlConnector then reads
from the prefill pool. Once they have arrived it goes ahead of the queue. So does a request
that is skipped while its blocks are loaded from a cache on the CPU, or for want of a slot for its
LoRA adapter.
"""

from typing import TYPE_CHECKING

import numpy as np

from simulation.core.batch import Batch
from simulation.core.drafting import Text
from simulation.core.layout import DECODE_ONLY, PREFILL_ONLY, WHOLE
from simulation.core.prefixes import Prefixes
from simulation.core.request_queue import RequestQueue
from simulation.core.structs import Ids, Ints, Struct, inlined, interpreted
from simulation.core.workload import Workload
from simulation.engines.vllm.block_pool import BlockPool
from simulation.engines.vllm.block_tables import BlockTables
from simulation.engines.vllm.cruising import Cruise
from simulation.engines.vllm.kv_cache import KVCache
from simulation.engines.vllm.lora_limit import LoraLimit
from simulation.engines.vllm.offloading import BUSY, CpuCache
from simulation.engines.vllm.request import (
    FINISHED,
    HELD,
    LOADED,
    RUNNING,
    WAITING,
    Requests,
    RequestTable,
)

if TYPE_CHECKING:
    from simulation.engines.vllm.settings import SchedulerSettings

TAKEN, SKIPPED, REFUSED = range(3)  # A waiting request. None behind a refused one is looked at.


class Scheduler(Struct):
    table: RequestTable
    requests: Requests
    cache: KVCache
    waiting: RequestQueue
    running: Ids  # but for those in the convoy
    num_listed: int  # in that
    num_running: int
    num_started: int  # ever
    cruise: Cruise
    token_budget: int
    longest_chunk: int
    longest_lone_chunk: int  # of a request that has the engine to itself
    chunked_prefill: bool
    aligns_states: bool
    step: int
    token_lag: int
    role: int
    loaded: RequestQueue  # in a decode pool, those whose prompts have arrived
    num_loading: int
    cpu_cache: CpuCache
    skipped: RequestQueue
    lora: LoraLimit
    refused_at: int  # the releases of that cache's pool at the last look-up
    # With that cache and two steps in flight, a preempted request's blocks outlast its step.
    unfreed: Ints
    num_unfreed: int
    drafts: int
    text: Text
    is_async: bool
    pads: bool  # the step being scheduled only verifies so far, so a lone token gets drafts too

    def __init__(
        self,
        settings: "SchedulerSettings",
        table: RequestTable,
        cpu_cache: CpuCache,
        waiting: RequestQueue,
        lora: LoraLimit,
    ) -> None:
        cache, self.cpu_cache, self.skipped = (
            cpu_cache.cache,
            cpu_cache,
            RequestQueue(waiting.behind),
        )
        self.requests, self.cache, self.waiting, self.lora = cache.requests, cache, waiting, lora
        self.table = table
        self.running = np.zeros(min(settings.max_num_seqs, len(cache.requests)), np.uint32)
        self.token_budget, self.is_async = settings.token_budget, settings.async_scheduling
        self.drafts, self.text = settings.drafting.drafts, Text(settings.drafting)
        self.longest_chunk = settings.long_prefill_token_threshold or settings.max_model_len
        caps_lone = settings.release.caps_lone_prompt
        self.longest_lone_chunk = self.longest_chunk if caps_lone else settings.max_model_len
        if not caps_lone and not settings.enable_chunked_prefill:
            self.longest_chunk = settings.max_model_len
        self.chunked_prefill = settings.enable_chunked_prefill
        self.aligns_states = any(group.state == "align" for group in settings.groups)
        self.token_lag, self.role = settings.token_lag, settings.layout.role
        self.loaded, self.cruise = RequestQueue(waiting.behind), Cruise(settings, cache)
        self.unfreed = np.zeros(len(self.running) * cpu_cache.enabled, np.int64)

    def has_room(self) -> bool:
        return True

    @interpreted
    def make_room(self) -> None:
        """Its tables are made large enough for any run."""

    @interpreted
    def flush_cache(self) -> None:
        self.cache.pool = BlockPool(len(self.cache.pool.blocks))
        self.cpu_cache.pool = BlockPool(len(self.cpu_cache.pool.blocks))

    def add(self, index: int) -> None:
        self.table.open(index)
        self.waiting.append(index)

    def end_transfer(self, index: int) -> None:
        if self.role == DECODE_ONLY:
            self.num_loading -= 1
            self.loaded.append(index)
        elif self.cpu_cache.enabled:
            self.cpu_cache.report_load(index, self.step + 1)
        elif self.requests[index].status == HELD:
            self.cache.free(index)

    @inlined
    def schedule(self, batch: Batch) -> None:
        batch.num_admitted = batch.num_preempted = batch.num_reserved = batch.num_drafts = 0
        self.cache.num_unwritten = 0
        self.step += 1
        is_alone = self.num_running + self.waiting.size <= 1
        longest_chunk = self.longest_lone_chunk if is_alone else self.longest_chunk
        self._schedule_running(batch, longest_chunk)
        if self.loaded.size and not batch.num_preempted:
            self._schedule_loaded(batch)
        if self.waiting.size + self.skipped.size and not batch.num_preempted:
            self._schedule_waiting(batch, longest_chunk)
        if self.cpu_cache.enabled:
            self.cpu_cache.store(batch)
        batch.num_running = self.num_running
        batch.num_waiting = (
            self.waiting.size + self.skipped.size + self.num_loading + self.loaded.size
        )
        batch.used_blocks = self.used_blocks()

    def used_blocks(self) -> int:
        return self.cache.pool.num_used()

    @inlined
    def update(self, batch: Batch) -> None:
        requests, cache, hash_size = self.requests, self.cache, self.cache.hash_size
        indices, scheduled, yields = batch.request, batch.scheduled, batch.yields
        if self.cpu_cache.enabled:
            self.cpu_cache.end_step()
            for victim in self.unfreed[: self.num_unfreed]:
                cache.free(victim)
            self.num_unfreed = 0
        self.cruise.updates += 1
        if self.cruise.num_left:
            self.cruise.write_leavers(batch)
        for row in range(batch.num_counted, batch.size):
            index = indices[row]
            request = requests[index]
            if request.quiet_until:
                continue
            request.in_flight -= scheduled[row]
            if request.status >= FINISHED:  # It ended while this step was in flight.
                yields[row] = 0
            if not yields[row]:
                continue
            rejected = 1 + batch.drafts[row] - yields[row]
            kept = min(yields[row], request.final_tokens - request.num_tokens)
            request.num_tokens += kept
            request.computed -= rejected
            request.placeholders -= rejected + kept
            known = request.computed - request.placeholders
            if known >= request.hashed + hash_size and request.status == RUNNING and self.is_async:
                cache.cache_full_blocks(index, known)
            if request.num_tokens == request.final_tokens:
                self._finish(index)
            elif self.cruise.enabled:
                self.cruise.join(index, self.step)

    def steady_steps(self, batch: Batch) -> int:
        admits_none = not self.waiting.size or self.num_running == len(self.running)
        is_same = batch.size == self.num_running and batch.num_waiting == self.waiting.size
        if not (admits_none and is_same):
            return 0
        return self.cruise.steady_steps(batch, self.running[: self.num_listed], self.step)

    def skip(self, steps: int, blocks: int) -> None:
        self.step += steps
        self.cruise.updates += steps
        self.cache.pool.take_unnamed(blocks)

    @inlined
    def _schedule_running(self, batch: Batch, longest_chunk: int) -> None:
        requests, running, hash_size = self.requests, self.running, self.cache.hash_size
        step = self.step
        if self.cruise.size and batch.convoy.enabled:
            self.num_listed = self.cruise.regroup(batch.convoy, running, self.num_listed, step)
            self._grow_convoy(batch)
        batch.convoy.count(batch)
        position, rows, chunks = 0, batch.num_counted, 0
        budget = self.token_budget - rows
        lookahead, longest = self.cache.lookahead, self.cache.max_model_len - 1
        while position < self.num_listed and budget > 0:
            index = running[position]
            request = requests[index]
            if request.quiet_until:
                later = running[position : min(self.num_listed, position + budget)]
                count = self.cruise.write_rows(batch, rows, later, step)
                if count:
                    position, rows, budget = position + count, rows + count, budget - count
                    continue
                self.cruise.wake(index, step)
            position += 1
            # A token still being sampled is scheduled unseen, unless it is the last.
            if request.placeholders and request.num_tokens + 1 >= request.final_tokens:
                continue
            most = longest if self.drafts else request.final_tokens - 1
            goal = min(request.num_tokens + request.placeholders + request.drafts, most)
            new = min(goal - request.computed, longest_chunk, budget)
            if self.aligns_states:
                new = self._aligned(index, request.computed, new)
            if new <= 0 or step < request.next_step:
                continue
            end = request.computed + new
            cache_changes = (
                end + lookahead > request.slots
                or min(end, request.num_tokens) >= request.hashed + hash_size
                or request.computed - request.in_flight >= request.slide_at
            )
            if cache_changes and not self._make_room(batch, index, new):
                break
            chunks += request.is_chunked
            self._write_row(batch, rows, index, new)
            rows += 1
            budget -= new
        for passed_over in range(position, self.num_listed):
            self.cruise.wake(running[passed_over], step)
        batch.size, batch.tokens = rows, self.token_budget - budget
        self.pads = self.drafts > 0 and rows > 0 and not chunks

    def _make_room(self, batch: Batch, index: int, new_tokens: int) -> bool:
        """Preempt the newest requests until this one can grow, or is itself preempted."""
        while not self.cache.grow(index, new_tokens):
            if self._preempt_newest(batch) == index:
                return False
        return True

    def _grow_convoy(self, batch: Batch) -> None:
        pool, needed = self.cache.pool, batch.convoy.new_blocks(self.step)
        while True:
            taken = min(needed, pool.num_free)
            pool.take_unnamed(taken)
            needed -= taken
            if not needed:
                return
            self._preempt_newest(batch)

    def _preempt_newest(self, batch: Batch) -> int:
        self.num_listed -= 1
        self.num_running -= 1
        victim = self.running[self.num_listed]
        self.cruise.wake(victim, self.step)
        self.cache.preempt(victim)
        if self.cpu_cache.enabled and self.requests[victim].in_flight:
            self.unfreed[self.num_unfreed] = victim
            self.num_unfreed += 1
        else:
            self.cache.free(victim)
        self.requests[victim].status, self.requests[victim].drafts = WAITING, 0
        self.waiting.prepend(victim)
        batch.preempted[batch.num_preempted] = victim
        batch.num_preempted += 1
        return victim

    def _has_place(self, batch: Batch) -> bool:
        return self.num_running < len(self.running) and batch.tokens < self.token_budget

    def _schedule_loaded(self, batch: Batch) -> None:
        while self.loaded.size and self._has_place(batch):
            index = self.loaded.head
            new = self._padded(batch, self.requests[index].computed, 1)
            if not new or not self.cache.grow(index, new):  # Only drafts can lack a block.
                return
            self._start(batch, self.loaded.pop(), new)

    def _padded(self, batch: Batch, computed: int, new_tokens: int) -> int:
        """So that the step keeps its full graph. 0 if there is no room for that."""
        if new_tokens > 1 or not self.pads:
            return new_tokens
        room = min(self.token_budget - batch.tokens, self.cache.max_model_len - computed)
        return 1 + self.drafts if self.drafts < room else 0

    def _schedule_waiting(self, batch: Batch, longest_chunk: int) -> None:
        skipped, waiting, index = self.skipped, self.waiting, self.skipped.head
        if self.lora.enabled:
            self.lora.in_step.gather(batch)
        for _ in range(0 if self.lora.excludes_all_skipped() else skipped.size):
            behind = skipped.behind[index]
            verdict = self._admit(batch, index, longest_chunk)
            if verdict == REFUSED:
                return
            if verdict == TAKEN:
                skipped.remove(index)
                self.lora.count_skipped(index, -1)
            index = behind
        while waiting.size:
            verdict = self._admit(batch, waiting.head, longest_chunk)
            if verdict == REFUSED:
                return
            index = waiting.pop()
            if verdict == SKIPPED:
                skipped.append(index)
                self.lora.count_skipped(index, 1)

    def _admit(self, batch: Batch, index: int, longest_chunk: int) -> int:
        request, cache, on_cpu = self.requests[index], self.cache, self.cpu_cache
        if not self._has_place(batch) or request.in_flight:  # Preempted, and still in the pipeline.
            return REFUSED
        if self.lora.excludes(index):
            return SKIPPED
        if request.load_step:
            return self._resume(batch, index, longest_chunk)
        if cache.is_still_refused(index) and on_cpu.pool.num_releases == self.refused_at:
            return REFUSED
        hit = cache.longest_hit(index)
        if self.role == DECODE_ONLY and not request.was_preempted:
            if batch.num_reserved == len(batch.reserved) or not cache.reserve(index, hit):
                return REFUSED
            batch.reserve(index, request.num_tokens - hit)
            self.num_loading += 1
            return TAKEN
        further = on_cpu.longest_hit(index, hit) if on_cpu.enabled else 0
        if further == BUSY:
            return SKIPPED
        self.refused_at = on_cpu.pool.num_releases
        if further:
            return self._load(batch, index, hit, further)
        new = self._first_chunk(batch, index, hit, longest_chunk)
        request.shared_end = cache.attention_hit if cache.attention_hit > hit else 0
        if self.aligns_states:
            new = self._aligned(index, hit, new)
        if new == 0 or not cache.admit(index, hit, new):
            return REFUSED
        self._start(batch, index, new)
        return TAKEN

    def _first_chunk(self, batch: Batch, index: int, computed: int, longest_chunk: int) -> int:
        """0 if it must wait for another step."""
        new = self._padded(batch, computed, self.requests[index].num_tokens - computed)
        new, budget = min(new, longest_chunk), self.token_budget - batch.tokens
        return min(new, budget) if new <= budget or self.chunked_prefill else 0

    def _load(self, batch: Batch, index: int, hit: int, tokens: int) -> int:
        """A load leaves alone the blocks that the prompts already begun will need."""
        cache, promised, other = self.cache, 0, self.skipped.head
        for position in range(self.num_listed):
            promised += cache.blocks_lacking(self.running[position])
        for _ in range(self.skipped.size):
            promised += cache.blocks_lacking(other) if self.requests[other].load_step else 0
            other = self.skipped.behind[other]
        is_full = batch.num_reserved == len(batch.reserved)
        if is_full or not cache.admit_for_load(index, hit, hit + tokens, promised):
            return REFUSED
        self.cpu_cache.begin_load(index, hit, hit + tokens)
        batch.reserve(index, tokens)
        return SKIPPED

    def _resume(self, batch: Batch, index: int, longest_chunk: int) -> int:
        request, cache = self.requests[index], self.cache
        if request.load_step != LOADED:
            return SKIPPED
        cache.cache_full_blocks(index, request.computed)
        request.computed = min(request.computed, request.num_tokens - 1)
        new = self._first_chunk(batch, index, request.computed, longest_chunk)
        if new == 0 or cache.blocks_lacking(index) > cache.pool.num_free:
            return REFUSED
        cache.grow(index, new)
        request.load_step = 0
        self._start(batch, index, new)
        return TAKEN

    @inlined
    def _start(self, batch: Batch, index: int, new_tokens: int) -> None:
        self.requests[index].status, self.requests[index].admitted = RUNNING, self.num_started
        self.running[self.num_listed] = index
        self.num_listed += 1
        self.num_running += 1
        self.num_started += 1
        batch.num_admitted += 1
        if self.lora.enabled:
            self.lora.in_step.add(index)
        self._write_row(batch, batch.size, index, new_tokens)
        batch.size += 1
        batch.tokens += new_tokens

    def _aligned(self, index: int, start: int, new_tokens: int) -> int:
        """Cut a prompt's chunk where a state is worth caching, since only a step's last is kept."""
        request, size = self.requests[index], self.cache.hash_size
        if start >= max(request.prompt_tokens, request.num_tokens - 1):
            return new_tokens
        end, last_edge = start + new_tokens, request.num_tokens - request.num_tokens % size
        if end < last_edge:
            end -= end % size
        next_edge = start - start % size + size
        shared_edge = start + (request.shared_end - start) // size * size
        stops = (
            next_edge if start % size and next_edge <= last_edge else 0,
            last_edge,
            shared_edge if start < request.shared_end < end else 0,
        )
        for stop in stops:
            if start < stop < end:
                end = stop
        return max(end - start, 0)

    @inlined
    def _write_row(self, batch: Batch, row: int, index: int, new_tokens: int) -> None:
        request = self.requests[index]
        computed = request.computed
        beyond = computed + new_tokens - request.num_tokens - request.placeholders
        yields, drafts = beyond >= 0, max(beyond, 0)
        batch.request[row], batch.computed[row] = index, computed
        batch.scheduled[row], batch.yields[row] = new_tokens, yields
        request.computed = computed + new_tokens
        request.in_flight += new_tokens
        request.placeholders += yields + drafts
        request.next_step = self.step + yields * self.token_lag
        if self.drafts:
            batch.drafts[row], request.is_chunked = drafts, not yields
            batch.num_drafts += drafts
            request.drafts = self.drafts * yields * self.text.has_match(index, computed)

    @inlined
    def _finish(self, index: int) -> None:
        request, running = self.requests[index], self.running
        if request.status == WAITING:  # preempted while its last token was being sampled
            self.waiting.remove(index)
        else:
            if self.role != PREFILL_ONLY:
                self.cache.free(index)
            position = 0
            while running[position] != index:
                position += 1
            self.num_listed -= 1
            self.num_running -= 1
            for later in range(position, self.num_listed):
                running[later] = running[later + 1]
        is_held = self.role == PREFILL_ONLY and request.status == RUNNING
        request.status = HELD if is_held else FINISHED


def new_schedulers(
    settings: "SchedulerSettings",
    workload: Workload,
    accepted: Ints,
    prefixes: Prefixes,
    count: int,
) -> list[Scheduler]:
    """A scheduler for each rank. They share the requests, as each goes to only one."""
    table = RequestTable(workload, settings.block_size, settings.overshoot)
    requests, widths = table.requests, table.widths[accepted]
    # Those that wait for a transfer do not count as running.
    has_transfers = settings.layout.role != WHOLE or settings.num_cpu_blocks
    holders = settings.num_gpu_blocks if has_transfers else settings.max_num_seqs
    tables = BlockTables(widths * len(settings.groups), holders * count)
    behind, behind_load = np.empty((2, len(workload)), np.int64)
    caches = (KVCache(settings, requests, widths, prefixes, tables) for _ in range(count))
    tiers = (CpuCache(settings.num_cpu_blocks, each, RequestQueue(behind_load)) for each in caches)
    lora = workload.adapter, workload.num_adapters, settings.lora_slots
    return [
        Scheduler(settings, table, tier, RequestQueue(behind), LoraLimit(*lora)) for tier in tiers
    ]
