"""One step: what a scheduler decided, and when the engine carried it out."""

import numpy as np

from simulation.core.costs import FEATURES
from simulation.core.structs import Floats, Ids, Ints, Struct

# An engine either mixes prefills and decodes, or keeps them apart and has passes that find no work.
MIXED, PREFILL, DECODE, IDLE = range(4)


class Batch(Struct):
    # Set by the scheduler. Row i gives request[i] scheduled[i] tokens after its first computed[i].
    request: Ids
    computed: Ints
    scheduled: Ints
    samples: Ints  # 1 where the row reaches the request's last token, and so yields another
    kind: int
    size: int
    tokens: int
    num_admitted: int  # the last rows, which came from the waiting queue
    preempted: Ints
    num_preempted: int
    num_running: int
    num_waiting: int
    used_blocks: int

    # Set by the step timer.
    mode: int
    padded_tokens: int
    features: Floats  # what the host's costs depend on
    scheduled_s: float
    launch_s: float
    launched_s: float
    gpu_start_s: float
    gpu_end_s: float
    done_s: float
    host_ms: float
    gpu_ms: float
    attention_ms: float

    # The state of the GPU's clocks: given as the step before left it, and then brought up to date.
    load_ms: float
    load_ended_s: float

    def __init__(self, most_rows: int) -> None:
        columns = np.zeros((4, most_rows), np.int64)
        self.request = np.zeros(most_rows, np.uint32)
        self.computed, self.scheduled, self.samples, self.preempted = columns
        self.features = np.zeros(len(FEATURES))
