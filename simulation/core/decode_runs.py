"""Runs of steps that only decode, advanced in one move.

While no request comes or goes, a step is the last one with a token more in each row. Its costs are
the same but for attention's, and the scheduler has nothing to decide. So only the clocks are
followed from step to step, exactly as the core, its timer and its front end would move them.
"""

import numpy as np

from profiling.costs.attention_model import decodes_ms, reads_every_key
from simulation.core import costs
from simulation.core.batch import Batch
from simulation.core.engine_core import EngineCore
from simulation.core.front_end import FrontEnd
from simulation.core.layout import WHOLE
from simulation.core.structs import Ints, Struct, inlined, interpreted

_PAID_IN_EVERY_STEP = (
    *(costs.SCHEDULE, costs.PREPARE, costs.PLAN, costs.LAUNCH, costs.SAMPLE, costs.UPDATE),
    *(costs.EMIT, costs.DELIVER),
)


class DecodeRuns(Struct):
    enabled: bool  # Only a compiled scheduler can skip steps.
    growth: Ints  # the blocks that a run's steps take. It repeats with the size of a block.

    def __init__(self, cores: list[EngineCore]) -> None:
        self.growth = np.zeros(max(core.block_size for core in cores), np.int64)
        self.enabled, suited = True, {}
        for core in cores:
            if core.timer not in suited:
                is_plain, shares = self._decodes_plainly(core), self._shares_keys(core)
                suited[core.timer] = is_plain and self._is_regular(core), is_plain and not shares
            core.has_runs, has_convoys = suited[core.timer]
            for rank in core.ranks:
                rank.convoy.enabled = has_convoys

    @interpreted
    def _decodes_plainly(self, core: EngineCore) -> bool:
        """Whether only their keys matter of the requests that a step decodes. So for its group."""
        timer = core.timer
        return (
            timer.stages == core.block_size.bit_count() == 1
            and all(map(reads_every_key, timer.attention_params))
            and not (timer.drafter.drafts or timer.lora.slots)
            and not (core.has_cpu_cache or core.ranks[0].recorder.enabled)
        )

    @interpreted
    def _shares_keys(self, core: EngineCore) -> bool:
        return bool(core.shared_keys.cache_keys and core.timer.shared_key_savings.any())

    @interpreted
    def _is_regular(self, core: EngineCore) -> bool:
        """Whether nothing but its keys then changes from one such step to the next."""
        timer = core.timer
        is_plain = core.role == WHOLE and timer.ranks == len(timer.attention_params) == 1
        return is_plain and not timer.contention.is_on

    def could_repeat(self, core: EngineCore, batch: Batch) -> bool:
        """Whether `batch`, its last step, only decoded, and the core has kept its pace since."""
        is_plain = 0 < batch.size == batch.tokens and not batch.num_admitted + batch.num_preempted
        return self.enabled and is_plain and core.in_flight == len(core.slowest) - 1

    @inlined
    def advance(self, core: EngineCore, batch: Batch, used: int, most: int, until_s: float) -> int:
        """Repeat the core's last step so many times, or as often as ends before `until_s`.

        It is the core's turn to schedule, and is so again afterwards. `batch` becomes the last of
        the steps, and `used` are the blocks in use before the first. Returns their number.
        """
        timer, front_end, mask = core.timer, core.ranks[0].front_end, core.block_size - 1
        size, mode, growth = batch.size, batch.mode, self.growth
        in_window = self._in_window(front_end, batch)
        body_ms, head_ms = timer.body_ms[batch.padded_tokens], timer.head_ms[size]
        if in_window < 0 or timer.throttling.is_load(batch, body_ms + batch.attention_ms + head_ms):
            return 0
        counted, keys, longest = batch.convoy.reads()
        for ahead in range(mask + 1):
            growth[ahead] = batch.convoy.new_blocks(batch.convoy.step + 1 + ahead)
        for computed in batch.computed[counted:size]:
            keys, longest = keys + computed + 1, max(longest, computed + 1)
            growth[~computed & mask] += 1
        schedule_s = timer.price_ms(costs.SCHEDULE, mode, batch.features) * 1e-3
        prepare_s = timer.price_ms(costs.PREPARE, mode, batch.features) * 1e-3
        plan_s = timer.price_ms(costs.PLAN, mode, batch.features) * 1e-3
        launch_s = timer.price_ms(costs.LAUNCH, mode, batch.features) * 1e-3
        sample_s = timer.price_ms(costs.SAMPLE, mode, batch.features) * 1e-3
        update_s = timer.price_ms(costs.UPDATE, mode, batch.features) * 1e-3
        emit_s = timer.price_ms(costs.EMIT, mode, batch.features) * 1e-3
        write_s = timer.price_ms(costs.HTTP_OUT, mode, batch.features) * 1e-3
        deliver_s = timer.price_ms(costs.DELIVER, mode, batch.features) * 1e-3
        waits, overlaps = timer.waits_for(batch), core.in_flight > 0
        saving = timer.shared_key_savings[0] if core.shared_keys.cache_keys else 0.0
        now_s, free_s, steps, writes = core.now_s, core.gpu_free_s, 0, 0
        while steps < most:
            keys, longest = keys + size, longest + 1
            spared = saving * core.shared_keys.count(batch, steps + 1) if saving else 0.0
            ms, swept = decodes_ms(timer.attention_params[0], size, keys, longest, mode, spared)
            attention_ms = ms * timer.attention_calls[0]
            begin_s = now_s + schedule_s + prepare_s
            begin_s = (max(begin_s, free_s) if waits else begin_s) + plan_s
            launched_s, start_s = begin_s + launch_s + sample_s, max(free_s, begin_s)
            end_s = max(start_s + (body_ms + attention_ms) * 1e-3, begin_s + launch_s)
            end_s = max(end_s + head_ms * 1e-3, launched_s)
            done_s = max(launched_s, batch.gpu_end_s if overlaps else end_s)
            if not done_s + update_s < until_s:
                break
            core.occupancy.record(batch, now_s)
            used += growth[steps & mask]
            batch.used_blocks, batch.num_running = used, size
            batch.scheduled_s, batch.launch_s, batch.launched_s = now_s, begin_s, launched_s
            batch.gpu_start_s, batch.gpu_end_s, batch.attention_ms = start_s, end_s, attention_ms
            timer.attention_total_ms[0] += attention_ms
            if not swept:
                timer.attention_outside_ms[0] += attention_ms
            now_s, free_s, steps = done_s + update_s, end_s, steps + 1
            previous_s = front_end.last_delivery_s
            if front_end.hand_over(now_s, emit_s):
                front_end.write(write_s)
                writes += 1
            gap_s = front_end.deliver(deliver_s) - previous_s
            front_end.ledger.gaps.record(gap_s * 1e3, in_window)
        if steps:
            core.now_s, core.gpu_free_s, batch.gpu_free_s = now_s, free_s, free_s
            batch.gpu_ms = body_ms + batch.attention_ms + head_ms
            self._settle(core, batch, steps, writes)
        return steps

    def _in_window(self, front_end: FrontEnd, batch: Batch) -> int:
        """The rows whose gaps are counted, or -1 if one had no token in the last delivery."""
        ledger, count = front_end.ledger, batch.counted_in_window
        for index in batch.request[batch.num_counted : batch.size]:
            if ledger.streams[index].last_token_s != front_end.last_delivery_s:
                return -1
            count += ledger.is_in_window(index)
        return count

    @inlined
    def _settle(self, core: EngineCore, batch: Batch, steps: int, writes: int) -> None:
        timer, front_end = core.timer, core.ranks[0].front_end
        for phase in _PAID_IN_EVERY_STEP:
            timer.pay(phase, batch.mode, batch.features, steps)
        timer.pay(costs.HTTP_OUT, batch.mode, batch.features, writes)
        timer.steps_by_tokens[batch.padded_tokens] += steps
        timer.steps_by_requests[batch.size] += steps
        front_end.ledger.tokens_out += steps * batch.size
        batch.convoy.seen_s = front_end.last_delivery_s
        for row in range(batch.num_counted, batch.size):
            stream = front_end.ledger.streams[batch.request[row]]
            stream.tokens_left -= steps
            stream.last_token_s = front_end.last_delivery_s
            batch.computed[row] += steps
