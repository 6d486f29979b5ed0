"""One step: what a scheduler decided, and when the engine carried it out."""

import numpy as np

from simulation.core.convoy import NO_CONVOY, Convoy
from simulation.core.costs import FEATURES
from simulation.core.structs import Floats, Ids, Ints, Struct

# An engine either mixes prefills and decodes, or keeps them apart and has passes that find no work.
MIXED, PREFILL, DECODE, IDLE = range(4)


class Batch(Struct):
    holds_decodes: bool  # The scheduler may only prefill. If no rank does, it is asked again.
    was_held: bool
    convoy: Convoy  # its rank's

    # Set by the scheduler. Row i gives request[i] scheduled[i] tokens after its first computed[i].
    request: Ids
    computed: Ints
    scheduled: Ints
    drafts: Ints  # how many of the scheduled are guesses, which the row verifies
    yields: Ints  # its output tokens, final after `update`: 0 for a chunk, else up to drafts + 1
    kind: int
    size: int
    tokens: int
    num_drafts: int
    num_counted: int  # the first rows, which are not written: they stand for the convoy
    counted_in_window: int  # of those, the ones whose gaps are counted
    num_admitted: int  # the last rows, which came from the waiting queue
    preempted: Ints
    num_preempted: int
    num_running: int
    num_waiting: int
    used_blocks: int
    reserved: Ints  # in a decode pool, the requests that it has just given blocks for their prompts
    missing: Ints  # of each of those, the tokens that it did not have cached
    num_reserved: int  # With a cache on the CPU, they are those whose tokens are loaded from it.

    # Set by the engine core.
    shared_keys: float  # that its decodes are expected to find in the L2 cache
    loaded_s: float  # the step cannot end before its layers' caches have come from the CPU
    num_adapters: int
    adapters_copied: int  # to the GPU, for this step
    adapters_read: int  # of those, from disk
    is_remapped: bool  # with LoRA on: its tokens' adapters are not the last step's

    # Set by the step timer.
    mode: int
    padded_tokens: int
    group_tokens: int  # those of all the ranks that take the step together
    features: Floats  # what the host's costs depend on
    scheduled_s: float
    launch_s: float
    launched_s: float
    gpu_start_s: float
    gpu_end_s: float
    gpu_free_s: float  # earlier than that in a pipeline, whose first stage it is
    done_s: float
    host_ms: float
    gpu_ms: float
    attention_ms: float
    load_wait_s: float

    # The state of the GPU's clocks: given as the step before left it, and then brought up to date.
    load_ms: float
    load_ended_s: float

    def __init__(self, most_rows: int, convoy: Convoy = NO_CONVOY) -> None:
        self.convoy = convoy
        columns = np.zeros((7, most_rows), np.int64)
        self.request = np.zeros(most_rows, np.uint32)
        self.computed, self.scheduled, self.drafts, self.yields, self.preempted = columns[:5]
        self.reserved, self.missing = columns[5:]
        self.features = np.zeros(len(FEATURES))

    def reserve(self, index: int, missing: int) -> None:
        self.reserved[self.num_reserved], self.missing[self.num_reserved] = index, missing
        self.num_reserved += 1

    def has_tokens(self) -> bool:
        """Whether any row samples."""
        row = 0
        while row < self.size and not (self.num_counted or self.yields[row]):
            row += 1
        return row < self.size

    def share_times(self, slowest: "Batch") -> None:
        """Take them from another rank's part of the step."""
        self.scheduled_s, self.launch_s = slowest.scheduled_s, slowest.launch_s
        self.launched_s, self.gpu_start_s = slowest.launched_s, slowest.gpu_start_s
        self.gpu_end_s, self.gpu_ms = slowest.gpu_end_s, slowest.gpu_ms
        self.host_ms, self.attention_ms = slowest.host_ms, slowest.attention_ms
        self.load_ms, self.load_ended_s = slowest.load_ms, slowest.load_ended_s

    def is_uniform_decode(self, drafts: int) -> bool:
        """Whether every row runs one token of its own, and as many drafts as any: no fewer."""
        if self.tokens != self.size + self.num_drafts or self.num_drafts < self.size * drafts:
            return False
        for row in range(self.size if self.num_drafts else 0):
            if self.drafts[row] != self.drafts[0]:
                return False
        return True
