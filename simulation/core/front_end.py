"""The way from a client to the engine core, and back.

    arrival -> http_in -> submit -> admit -> core -> emit -> http_out -> deliver -> client

`submit` and `emit` take turns in one serial process, and the HTTP phases in another; each serves
its work in the order that it comes. `admit` and `deliver` are delays that hold no one else up.
Tokens that catch up with a write that has not begun go out in it, as in both engines.
"""

import numpy as np

from simulation.core import costs
from simulation.core.batch import Batch
from simulation.core.ledger import Ledger
from simulation.core.request_queue import RequestQueue
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Floats, Struct, inlined


class FrontEnd(Struct):
    ledger: Ledger
    timer: StepTimer
    to_submit: RequestQueue
    to_core: RequestQueue
    to_finish: RequestQueue  # their last token is on its way
    free_s: float
    http_free_s: float
    write_start_s: float  # Of the latest step's tokens, by the HTTP process.
    write_end_s: float
    last_admit_s: float
    last_delivery_s: float
    features: Floats

    def __init__(self, ledger: Ledger, timer: StepTimer) -> None:
        self.ledger, self.timer = ledger, timer
        self.to_submit, self.to_core, self.to_finish = (RequestQueue(ledger.behind) for _ in "123")
        self.features = np.ones(len(costs.FEATURES))

    def due_s(self, queue: RequestQueue) -> float:
        """When the first request in one of the three queues is ready to leave it."""
        return self.ledger.due_s[queue.head] if queue.size else np.inf

    def accept(self, index: int, now_s: float) -> None:
        if self.timer.contention.is_on:
            self.timer.contention.move_to(now_s)
        self.ledger.due_s[index] = self._through_http(now_s, self._request_s(index, costs.HTTP_IN))
        self.to_submit.append(index)

    @inlined
    def submit(self) -> None:
        ledger, index = self.ledger, self.to_submit.pop()
        ledger.sent_s[index] = start_s = max(ledger.due_s[index], self.free_s)
        self.free_s = start_s + self._request_s(index, costs.SUBMIT)
        admit_s = self.free_s + self._request_s(index, costs.ADMIT)
        ledger.due_s[index] = self.last_admit_s = max(admit_s, self.last_admit_s)
        ledger.submitted_s[index] = self.last_admit_s
        self.to_core.append(index)

    @inlined
    def emit(self, batch: Batch, now_s: float) -> int:
        """Send a step's tokens to their clients. Returns how many requests that finishes."""
        if not batch.has_tokens():
            return 0
        timer, mode, features = self.timer, batch.mode, batch.features
        if self.hand_over(now_s, timer.host_s(costs.EMIT, mode, features)):
            self.write(timer.host_s(costs.HTTP_OUT, mode, features))
        previous_s = self.last_delivery_s
        seen_s = self.deliver(timer.host_s(costs.DELIVER, mode, features))
        return self._stream(batch, now_s, previous_s, seen_s)

    def hand_over(self, now_s: float, seconds: float) -> bool:
        """Returns whether a step's tokens need a write of their own."""
        self.free_s = max(now_s, self.free_s) + seconds
        return self.free_s >= self.write_start_s

    def write(self, seconds: float) -> None:
        self.write_end_s = self._through_http(self.free_s, seconds)
        self.write_start_s = self.write_end_s - seconds

    def deliver(self, seconds: float) -> float:
        """Returns when the clients see them."""
        self.last_delivery_s = max(self.write_end_s + seconds, self.last_delivery_s)
        return self.last_delivery_s

    @inlined
    def _stream(self, batch: Batch, now_s: float, previous_s: float, seen_s: float) -> int:
        """A row's tokens reach their client together, so a bunch has one gap before it."""
        ledger, streams = self.ledger, self.ledger.streams
        indices, yields = batch.request, batch.yields
        tokens, in_step, finished = batch.num_counted, batch.counted_in_window, 0
        batch.convoy.seen_s = seen_s
        for row in range(batch.num_counted, batch.size):
            count = yields[row]
            if not count:
                continue
            index = indices[row]
            stream = streams[index]
            in_window = ledger.is_in_window(index)
            if stream.last_token_s == previous_s:
                in_step += in_window
            elif np.isnan(stream.last_token_s):
                ledger.sampled_s[index], ledger.first_token_s[index] = now_s, seen_s
            elif in_window:
                ledger.gaps.record((seen_s - stream.last_token_s) * 1e3, 1)
            stream.last_token_s = seen_s
            if count < stream.tokens_left:
                tokens += count
                stream.tokens_left -= count
            else:  # A reply may end inside a bunch.
                tokens += stream.tokens_left
                stream.tokens_left = 0
                ledger.finish_s[index] = ledger.due_s[index] = seen_s
                self.to_finish.append(index)
                finished += 1
        ledger.gaps.record((seen_s - previous_s) * 1e3, in_step)
        ledger.tokens_out += tokens
        return finished

    def _through_http(self, now_s: float, seconds: float) -> float:
        if not seconds:
            return now_s
        self.http_free_s = max(now_s, self.http_free_s) + seconds
        return self.http_free_s

    def _request_s(self, index: int, phase: int) -> float:
        features = self.features
        features[costs.TOKENS] = features[costs.NEW_TOKENS] = self.ledger.input_tokens[index]
        return self.timer.host_s(phase, costs.NO_GRAPH, features)
