"""What the scheduler knows of a request."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.structs import Ints, Struct, int_record
from simulation.core.workload import Workload

# A prefill pool holds the blocks of a request that has finished, until they have been read.
WAITING, RUNNING, FINISHED, HELD = range(4)
LOADING, LOADED = -1, -2

REQUEST = int_record(
    "quiet_until",  # 0, or the step at which it stops cruising
    "quiet_from",  # while it cruises, the step after which its counts were last right
    "admitted",  # its place in the order of its scheduler's admissions
    "num_tokens",  # the prompt and the output so far
    "final_tokens",  # the prompt and the whole output
    "computed",  # tokens whose KV is cached, or will be by a step in flight
    "in_flight",  # those of them that belong to a step in flight
    "placeholders",  # output tokens that steps in flight will sample
    "drafts",  # that its next step may verify
    "is_chunked",  # its last step left some of its prompt
    "slots",  # tokens that its blocks can hold
    "hashed",  # tokens in its blocks that have been given a key for the prefix cache
    "slide_at",  # finished tokens at which a sliding window next leaves a block behind
    "last_state",  # the position of the aligned state before its newest, or -1
    "shared_end",  # where attention's hit ended at its admission, if that was past the others'
    "next_step",  # in a pipeline, the first at which its last token is back
    "prompt_tokens",
    "table",  # where its block tables start
    "named",  # the blocks in its table. Later ones are unnamed.
    "width",  # the length of its table in each cache group
    # With a cache on the CPU:
    "offloaded",  # the blocks that it has offered to that, or loaded from it
    "copied_from",  # the first block of its latest copy
    "load_step",  # 0, LOADING, then the step whose output reports the load's end, then LOADED
    "status",
    "was_preempted",
)
Requests = Annotated[NDArray[Any], REQUEST, 1]


class RequestTable(Struct):
    """A request's record is written when it comes, just before it is first read."""

    requests: Requests
    blank: Requests  # one, of zeros
    input_tokens: Ints
    output_tokens: Ints
    widths: Ints

    def __init__(self, workload: Workload, block_size: int, overshoot: int) -> None:
        """A request may have blocks for `overshoot` tokens past its end, or as many more states."""
        self.requests, self.blank = np.empty(len(workload), REQUEST), np.zeros(1, REQUEST)
        self.input_tokens, self.output_tokens = workload.input_tokens, workload.output_tokens
        # The last token is never computed.
        most = workload.input_tokens + workload.output_tokens + (overshoot - 1)
        self.widths = np.maximum((most + (block_size - 1)) // block_size, 1 + overshoot)

    def open(self, index: int) -> None:
        self.requests[index] = self.blank[0]
        request, prompt = self.requests[index], self.input_tokens[index]
        request.num_tokens = request.prompt_tokens = prompt
        request.final_tokens, request.width = prompt + self.output_tokens[index], self.widths[index]
