"""When a step's work happens, on a host and a GPU that run side by side."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from profiling.costs.attention_model import PARAMS_SIZE, attention_ms
from simulation.core import costs
from simulation.core.adapters import AdapterKernels
from simulation.core.batch import DECODE, IDLE, PREFILL, Batch
from simulation.core.contention import Contention
from simulation.core.drafting import Drafter
from simulation.core.power_throttling import PowerThrottling
from simulation.core.result import Usage
from simulation.core.settings import Settings
from simulation.core.structs import Floats, Ints, Struct, inlined, interpreted

HostTable = Annotated[NDArray[np.float64], np.float64, 3]


class StepTimer(Struct):
    """Reads the costs, and counts how often each is paid. A replica group shares one."""

    body_ms: Floats
    head_ms: Floats
    group_ms: Floats
    handoff_ms: Floats
    ranks: int  # that take a step together
    stages: int
    attention_params: Annotated[NDArray[np.float64], np.float64, 2]
    attention_calls: Floats
    own_signatures: int  # the rest are the draft's
    verify_shares: Floats
    shared_key_savings: Floats
    load_ms: float
    load_token_ms: float
    drafter: Drafter
    lora: AdapterKernels
    host_table_ms: HostTable
    waits_for_gpu: bool
    throttling: PowerThrottling
    contention: Contention
    prefill_waits_for_gpu: bool
    full_sizes: Ints
    piecewise_sizes: Ints
    idle_stages_s: Floats

    steps_by_tokens: Ints
    steps_by_requests: Ints
    steps_by_group_tokens: Ints
    attention_total_ms: Floats
    attention_outside_ms: Floats
    host_features: HostTable
    load_total_ms: float

    def __init__(self, settings: Settings, step_costs: costs.StepCosts) -> None:
        if len(step_costs.body_ms) <= settings.max_num_batched_tokens:
            raise ValueError(f"body_ms must reach {settings.max_num_batched_tokens} tokens.")
        if len(step_costs.head_ms) <= settings.max_num_seqs:
            raise ValueError(f"head_ms must reach {settings.max_num_seqs} requests.")
        self.ranks, self.stages = settings.layout.ranks_per_core, settings.layout.stages
        self.group_ms, self.handoff_ms = step_costs.group_ms, step_costs.handoff_ms
        tokens = settings.max_num_batched_tokens
        if self.ranks > 1 and len(self.group_ms) <= self.ranks * tokens:
            raise ValueError(f"group_ms must reach {self.ranks * tokens} tokens.")
        if self.stages > 1 and len(self.handoff_ms) <= tokens:
            raise ValueError(f"handoff_ms must reach {tokens} tokens.")
        self.steps_by_group_tokens = np.zeros(len(self.group_ms), np.int64)
        self.idle_stages_s = np.zeros(self.stages - 1)
        signatures = len(step_costs.attention_calls)
        self.body_ms, self.head_ms = step_costs.body_ms, step_costs.head_ms
        self.attention_params = step_costs.attention_params.reshape(signatures, PARAMS_SIZE)
        self.attention_calls = step_costs.attention_calls
        self.own_signatures = signatures - step_costs.draft_signatures
        self.verify_shares = np.array(step_costs.verify_shares or [0.0] * signatures, np.float64)
        self.shared_key_savings = np.array(step_costs.shared_key_savings or [0.0] * signatures)
        self.load_ms, self.load_token_ms = step_costs.load_ms, step_costs.load_token_ms
        self.drafter = Drafter(settings.drafting, step_costs, settings.max_num_seqs)
        self.lora = AdapterKernels(settings.lora_slots, step_costs)
        self.host_table_ms, self.waits_for_gpu = step_costs.host_ms, step_costs.waits_for_gpu
        self.throttling = PowerThrottling(step_costs.sustained_load)
        self.contention = Contention(step_costs.host_load)
        self.prefill_waits_for_gpu = step_costs.prefill_waits_for_gpu
        self.full_sizes, self.piecewise_sizes = settings.graph_tables()
        self.steps_by_tokens = np.zeros(len(self.body_ms), np.int64)
        self.steps_by_requests = np.zeros(len(self.head_ms), np.int64)
        self.attention_total_ms, self.attention_outside_ms = np.zeros((2, signatures))
        self.host_features = np.zeros(costs.HOST_SHAPE)

    @interpreted
    def usage(self) -> Usage:
        draft = self.drafter
        return Usage(
            self.steps_by_tokens,
            self.steps_by_requests,
            self.attention_total_ms,
            self.attention_outside_ms,
            self.host_features,
            self.steps_by_group_tokens,
            (draft.passes_by_tokens, draft.passes_by_requests, draft.passes_by_group_tokens),
            self.load_total_ms,
            (self.lora.one_steps, self.lora.all_steps, self.lora.head_steps),
        )

    def launch(self, batch: Batch, new_tokens: int, now_s: float, gpu_free_s: float) -> None:
        """Time a step that every rank runs alike, and that has a pipeline to itself."""
        self.describe(batch, new_tokens)
        self.idle_stages_s[:] = 0
        self.run(batch, now_s, gpu_free_s, self.idle_stages_s)

    @inlined
    def describe(self, batch: Batch, new_tokens: int) -> None:
        """Set its features and graph. `new_tokens` is the whole length of those it admitted."""
        features = batch.features
        features[costs.CONSTANT] = 1
        features[costs.REQUESTS] = batch.size
        features[costs.TOKENS] = batch.tokens - batch.num_drafts  # They stay on the GPU.
        features[costs.NEW_REQUESTS], features[costs.NEW_TOKENS] = batch.num_admitted, new_tokens
        mode, padded = self.graph_for(batch.tokens, self.can_be_full(batch), batch.kind != DECODE)
        batch.mode, batch.padded_tokens, batch.group_tokens = mode, padded, padded * self.ranks

    @inlined
    def run(self, batch: Batch, now_s: float, gpu_free_s: float, later_free_s: Floats) -> None:
        """Time a step from the call to the scheduler until its last kernel ends.

        A pipeline's stages share the layers evenly, and each launches its own kernels.
        `later_free_s` says when those after the first are free, and is brought up to date.
        """
        batch.scheduled_s, batch.host_ms, batch.load_wait_s = now_s, 0, 0
        if self.contention.is_on:
            self.contention.move_to(now_s)
        if batch.kind != IDLE:
            now_s += self.core_s(batch, costs.SCHEDULE)
        if not batch.size:
            batch.launched_s = batch.gpu_end_s = batch.gpu_free_s = now_s
            return
        now_s += self.core_s(batch, costs.PREPARE)
        if self.lora.slots:
            now_s = self._map_adapters(batch, now_s, gpu_free_s)
        if self.waits_for(batch):
            now_s = max(now_s, gpu_free_s)
        batch.launch_s = now_s + self.core_s(batch, costs.PLAN)
        launch = costs.LORA_LAUNCH if batch.num_adapters else costs.LAUNCH
        launch_s = self.core_s(batch, launch) / self.stages
        launch_end_s = batch.launch_s + launch_s
        batch.launched_s = launch_end_s + self.core_s(batch, costs.SAMPLE)

        batch.attention_ms = self._attention_ms(batch, 0, self.own_signatures)
        logits = self._logits(batch)
        body_ms, head_ms = self.body_ms[batch.padded_tokens], self.head_ms[logits]
        self.steps_by_tokens[batch.padded_tokens] += 1
        self.steps_by_requests[logits] += 1
        if self.ranks > 1:
            body_ms += self.group_ms[batch.group_tokens]
            self.steps_by_group_tokens[batch.group_tokens] += 1
        # The GPU cannot finish a kernel that the host has yet to launch.
        batch.gpu_start_s = max(gpu_free_s, batch.launch_s)
        body_ms *= self.throttling.slowdown(batch, body_ms + batch.attention_ms + head_ms)
        body_ms += batch.attention_ms
        if batch.num_adapters:
            body_ms += self.lora.ms(batch)
        stage_s = body_ms * 1e-3 / self.stages
        batch.gpu_free_s = end_s = max(batch.gpu_start_s + stage_s, launch_end_s)
        if batch.loaded_s > end_s:
            batch.load_wait_s = batch.loaded_s - end_s
            batch.gpu_free_s = end_s = batch.loaded_s
        for stage in range(len(later_free_s)):
            start_s = max(end_s + self.handoff_ms[batch.padded_tokens] * 1e-3, later_free_s[stage])
            later_free_s[stage] = end_s = start_s + max(stage_s, launch_s)
        batch.gpu_end_s = max(end_s + head_ms * 1e-3, batch.launched_s)
        if len(later_free_s):
            later_free_s[-1] = batch.gpu_end_s
        else:
            batch.gpu_free_s = batch.gpu_end_s
        batch.gpu_ms = body_ms + head_ms
        if self.drafter.passes:
            self._draft(batch, end_s + head_ms * 1e-3)

    def _map_adapters(self, batch: Batch, now_s: float, gpu_free_s: float) -> float:
        """Returns when that ends. Tokens are sorted by adapter on the GPU, and the host waits."""
        for _ in range(batch.adapters_read):
            now_s += self.core_s(batch, costs.LORA_READ)
        for _ in range(batch.adapters_copied):
            gpu_free_s = max(gpu_free_s, now_s) + self.lora.copy_ms * 1e-3
            now_s += self.core_s(batch, costs.LORA_COPY)
        now_s += self.core_s(batch, costs.LORA_PREPARE)
        if batch.is_remapped:
            now_s = max(now_s, gpu_free_s) + self.core_s(batch, costs.LORA_SORT)
        return now_s

    def _draft(self, batch: Batch, start_s: float) -> None:
        """Add the draft's passes, which follow the sampler."""
        drafter, first, last = self.drafter, self.own_signatures, len(self.attention_calls)
        ms = drafter.passes_ms(1, batch.padded_tokens, batch.size, batch.group_tokens)
        layers_ms = self._attention_ms(batch, first, last)
        later = 0 if batch.kind == PREFILL else drafter.passes - 1
        if later:
            tokens = batch.size * drafter.width
            ms += drafter.passes_ms(later, tokens, tokens, tokens * self.ranks)
            for signature in range(first, last):
                size = drafter.as_decodes(batch, self.verify_shares[signature], drafter.width)
                params, rows = self.attention_params[signature], drafter.scheduled
                one_ms, swept = attention_ms(params, drafter.computed, rows, size, costs.FULL)
                layers_ms += self._layers_ms(signature, one_ms, later, swept)
        batch.attention_ms += layers_ms
        batch.gpu_ms += ms + layers_ms
        batch.gpu_free_s = max(start_s + (ms + layers_ms) * 1e-3, batch.launched_s)
        if not drafter.sends_first:
            batch.gpu_end_s = batch.gpu_free_s

    def own_ms(self, batch: Batch) -> float:
        """The GPU's time for the part of a step that differs between ranks."""
        head_ms = self.head_ms[self._logits(batch)]
        layers_ms = self._attention_ms(batch, 0, self.own_signatures)
        return self.body_ms[batch.padded_tokens] + layers_ms + head_ms

    def can_be_full(self, batch: Batch) -> bool:
        return batch.kind != PREFILL and batch.is_uniform_decode(self.drafter.drafts)

    def waits_for(self, batch: Batch) -> bool:
        """Whether the host plans this step only once the GPU is idle."""
        return self.waits_for_gpu or (self.prefill_waits_for_gpu and batch.mode != costs.FULL)

    def load_s(self, tokens: int) -> float:
        """Pay for a copy from the CPU's memory."""
        ms = self.load_ms + tokens * self.load_token_ms
        self.load_total_ms += ms
        return ms * 1e-3

    def core_s(self, batch: Batch, phase: int) -> float:
        """Pay for one of a step's phases in the engine core."""
        seconds = self.host_s(phase, batch.mode, batch.features)
        batch.host_ms += seconds * 1e3
        return seconds

    def host_s(self, phase: int, mode: int, features: Floats) -> float:
        """Pay for one phase of the host's work."""
        self.pay(phase, mode, features, 1)
        ms = self.price_ms(phase, mode, features)
        if self.contention.is_on:
            ms = self.contention.stretched_ms(phase, ms)
        return ms * 1e-3

    def price_ms(self, phase: int, mode: int, features: Floats) -> float:
        ms, row = 0.0, self._row(phase, mode)
        for feature in range(len(costs.FEATURES)):
            ms += self.host_table_ms.flat[row + feature] * features[feature]
        return ms

    def pay(self, phase: int, mode: int, features: Floats, times: int) -> None:
        row = self._row(phase, mode)
        for feature in range(len(costs.FEATURES)):
            self.host_features.flat[row + feature] += times * features[feature]

    def _row(self, phase: int, mode: int) -> np.uint32:
        """Where it starts in a host's table. With the shape known, that takes no arithmetic."""
        return np.uint32((phase * len(costs.MODES) + mode) * len(costs.FEATURES))

    def graph_for(self, tokens: int, can_be_full: bool, can_be_piecewise: bool) -> tuple[int, int]:
        """A step's mode and its padded size."""
        if can_be_full and tokens < len(self.full_sizes) and self.full_sizes[tokens]:
            return costs.FULL, self.full_sizes[tokens]
        if can_be_piecewise and self.has_piecewise(tokens):
            return costs.PIECEWISE, self.piecewise_sizes[tokens]
        return costs.NO_GRAPH, tokens

    def has_piecewise(self, tokens: int) -> bool:
        return tokens < len(self.piecewise_sizes) and self.piecewise_sizes[tokens] > 0

    def _logits(self, batch: Batch) -> int:
        if batch.size + batch.num_drafts >= len(self.head_ms):
            raise ValueError("head_ms must reach a step's requests plus its draft tokens.")
        return batch.size + batch.num_drafts

    @inlined
    def _attention_ms(self, batch: Batch, first: int, last: int) -> float:
        """Of these signatures."""
        total_ms, drafter, drafts = 0.0, self.drafter, batch.num_drafts
        for signature in range(first, last):
            computed, scheduled, size = batch.computed, batch.scheduled, batch.size
            if drafts and self.verify_shares[signature]:
                size = drafter.as_decodes(batch, self.verify_shares[signature], 0)
                computed, scheduled = drafter.computed, drafter.scheduled
            spared = self.shared_key_savings[signature] * batch.shared_keys
            params, counted = self.attention_params[signature], batch.convoy.reads()
            ms, swept = attention_ms(params, computed, scheduled, size, batch.mode, spared, counted)
            # No sweep has rows that verify.
            total_ms += self._layers_ms(signature, ms, 1, swept and not drafts)
        return total_ms

    def _layers_ms(self, signature: int, ms: float, passes: int, is_swept: bool) -> float:
        """Pay for all the layers that share a signature, of which one takes `ms`."""
        if not 0 <= ms < np.inf:
            raise ValueError("An attention model gave a time that is negative or not finite.")
        ms *= self.attention_calls[signature] * passes
        self.attention_total_ms[signature] += ms
        if not is_swept:
            self.attention_outside_ms[signature] += ms
        return ms
