"""What has happened to each request, as its client and the engine loop see it."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.histogram import Histogram
from simulation.core.structs import Floats, Ints, Struct
from simulation.core.workload import Workload

STREAM = np.dtype([("tokens_left", np.int64), ("last_token_s", np.float64)])


class Ledger(Struct):
    """Columns by request, shared by all replicas of a pool."""

    input_tokens: Ints
    output_tokens: Ints
    adapter: Ints
    arrival_s: Floats
    sent_s: Floats
    submitted_s: Floats
    queued_s: Floats
    scheduled_s: Floats
    sampled_s: Floats
    first_token_s: Floats
    finish_s: Floats
    group: Ints  # the replica group that it is sent to
    replica: Ints
    place: Ints  # its rank's, in the cluster
    core: Ints  # the place of the first rank that steps with that
    preemptions: Ints
    cached_tokens: Ints
    loaded_tokens: Ints
    streams: Annotated[NDArray[Any], STREAM, 1]
    due_s: Floats  # when it leaves the front end's queue that it is in
    behind: Ints  # links those queues
    reserved_s: Floats
    transferred_s: Floats
    behind_cache: Ints  # links the transfers of a rank
    gaps: Histogram
    window_start: int  # `gaps` holds those of the requests from here
    window_stop: int
    tokens_out: int

    def __init__(self, workload: Workload, group: Ints, window: slice) -> None:
        size = len(workload)
        self.window_start, self.window_stop, _ = window.indices(size)
        self.input_tokens, self.output_tokens = workload.input_tokens, workload.output_tokens
        self.adapter = workload.adapter
        self.arrival_s = (
            np.full(size, np.nan) if workload.concurrency else workload.arrival_s.copy()
        )
        self.sent_s, self.queued_s, self.first_token_s, self.finish_s = np.full((4, size), np.nan)
        self.submitted_s, self.scheduled_s, self.sampled_s = np.full((3, size), np.nan)
        self.group, self.replica = group, np.full(size, -1)
        self.preemptions, self.cached_tokens, self.loaded_tokens = np.zeros((3, size), np.int64)
        self.place, self.core, self.behind_cache = np.zeros((3, size), np.int64)
        self.reserved_s, self.transferred_s = np.zeros((2, size))
        self.streams = np.zeros(size, STREAM)
        self.streams["tokens_left"], self.streams["last_token_s"] = workload.output_tokens, np.nan
        self.due_s, self.behind = np.empty(size), np.empty(size, np.int64)
        self.gaps = Histogram()

    def is_in_window(self, index: int) -> bool:
        return self.window_start <= index < self.window_stop

    def num_tokens(self, index: int) -> int:
        """A request's prompt and its output so far."""
        sampled = self.output_tokens[index] - self.streams[index].tokens_left
        return self.input_tokens[index] + sampled
