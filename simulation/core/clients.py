"""When each request is sent: at a time known in advance, or once another's end has released it."""

import numpy as np

from simulation.core.ledger import Ledger
from simulation.core.structs import Ints, Struct


class Clients(Struct):
    ledger: Ledger
    timed: Ints  # the requests whose arrivals are known, in order
    num_sent: int  # of those
    held: Ints  # in a closed loop, those that wait for a free client
    num_let_go: int  # of those
    released: Ints  # a binary heap, by arrival
    num_released: int
    next_s: float  # the next arrival

    def __init__(self, ledger: Ledger, order: Ints, concurrency: int | None) -> None:
        """`order` holds the requests to send. Those of a closed loop all start at 0."""
        self.ledger, self.timed = ledger, order[:concurrency]
        self.held = order[len(self.timed) :]
        self.released = np.empty(len(order), np.int64)
        if concurrency:
            ledger.arrival_s[self.timed] = 0
        self.next_s = ledger.arrival_s[order[0]] if len(order) else np.inf

    def on_finish(self, index: int) -> None:
        """The hook at completion: this request's client has just received its last token."""
        if self.num_let_go < len(self.held):
            self.release(self.held[self.num_let_go], self.ledger.finish_s[index])
            self.num_let_go += 1

    def release(self, index: int, arrival_s: float) -> None:
        """Have a request sent at this time, which must not be past."""
        self.ledger.arrival_s[index] = arrival_s
        self.next_s = min(self.next_s, arrival_s)
        heap, place = self.released, self.num_released
        self.num_released += 1
        while place and self._is_before(index, heap[(place - 1) // 2]):
            heap[place] = heap[(place - 1) // 2]
            place = (place - 1) // 2
        heap[place] = index

    def send(self) -> int:
        """The request that arrives at `next_s`."""
        if self._next_timed_s() == self.next_s:
            index = self.timed[self.num_sent]
            self.num_sent += 1
        else:
            index = self._pop_released()
        self.next_s = self._next_timed_s()
        if self.num_released:
            self.next_s = min(self.next_s, self.ledger.arrival_s[self.released[0]])
        return index

    def _next_timed_s(self) -> float:
        if self.num_sent == len(self.timed):
            return np.inf
        return self.ledger.arrival_s[self.timed[self.num_sent]]

    def _pop_released(self) -> int:
        self.num_released -= 1
        heap, size = self.released, self.num_released
        first, last, place = heap[0], heap[size], 0
        while 2 * place + 1 < size:
            child = 2 * place + 1
            child += self._is_before(heap[child + 1], heap[child])
            if not self._is_before(heap[child], last):
                break
            heap[place], place = heap[child], child
        heap[place] = last
        return first

    def _is_before(self, one: int, other: int) -> bool:
        return (self.ledger.arrival_s[one], one) < (self.ledger.arrival_s[other], other)
