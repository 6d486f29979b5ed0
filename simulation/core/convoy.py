"""Decodes that go from step to step together, and are counted instead of listed.

Where attention reads every key, a step's time depends only on its decodes' number, their keys and
the longest of them. So a scheduler may put a request here for the steps in which it only decodes.
It then has no row, and costs those steps nothing.
"""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.ledger import Ledger
from simulation.core.structs import Ints, Struct, inlined, int_record
from simulation.core.workload import Workload

if TYPE_CHECKING:
    from simulation.core.batch import Batch

MEMBER = int_record(
    "request",
    "since",  # its first step here
    "until",  # the first that it must not be here for
    "offset",  # its computed tokens before a step, less the step's number
)


class Convoy(Struct):
    """One rank's. A member must have been given a token by the step before it joins."""

    enabled: bool  # Nothing else reads the rows of its rank's steps.
    ledger: Ledger
    members: Annotated[NDArray[Any], MEMBER, 1]  # a binary heap, by `until`
    size: int
    step: int  # the scheduler's number for the latest
    offsets: int  # the members' sum
    most_offset: int
    phases: Ints  # by offset, modulo the size of a block: the members
    in_window: int  # those whose gaps are counted
    seen_s: float  # when their clients last got a token

    def __init__(self, ledger: Ledger, most_rows: int, block_size: int) -> None:
        """It can be enabled only if the size of a block is a power of two."""
        self.ledger, self.members = ledger, np.empty(most_rows, MEMBER)
        self.phases = np.zeros(block_size, np.int64)

    def join(self, index: int, computed: int, until: int) -> None:
        """From the latest step on, before which it has `computed` tokens."""
        member, offset = self.members[self._rise(self.size, until)], computed - self.step
        member.request, member.since, member.until, member.offset = index, self.step, until, offset
        self.most_offset = max(self.most_offset, offset) if self.size else offset
        self._tally(index, offset, 1)

    def ends_at(self) -> int:
        """The first step that one of them must not be here for. That one is at place 0."""
        return self.members[0].until

    @inlined
    def leave(self, at: int, unseen: int) -> int:
        """From this place, before the latest step. It gets rows in so many earlier ones."""
        members = self.members
        index, offset = members[at].request, members[at].offset
        stream = self.ledger.streams[index]
        stream.tokens_left -= self.step - members[at].since - unseen
        stream.last_token_s = self.seen_s
        self._tally(index, offset, -1)
        if at < self.size:
            last = members[self.size]
            members[self._rise(self._sink(at), last.until)] = last
        if offset == self.most_offset:
            most = -self.step
            for other in members[: self.size]:
                most = max(most, other.offset)
            self.most_offset = most
        return index

    def count(self, batch: "Batch") -> None:
        """Make them the first rows of the latest step."""
        batch.num_counted, batch.counted_in_window = self.size, self.in_window

    def reads(self) -> tuple[int, int, int]:
        """In the latest step: their number, their keys, and those of the longest."""
        if not self.size:
            return 0, 0, 0
        through = self.step + 1
        return self.size, self.offsets + self.size * through, self.most_offset + through

    def new_blocks(self, step: int) -> int:
        """Those that they begin in this step."""
        return self.phases[-step & len(self.phases) - 1]

    def _sink(self, hole: int) -> int:
        """Fill an empty place from below, down to a leaf. Returns that."""
        members = self.members
        while 2 * hole + 1 < self.size:
            left, right = 2 * hole + 1, min(2 * hole + 2, self.size - 1)
            child = left + (members[right].until < members[left].until)
            members[hole], hole = members[child], child
        return hole

    def _rise(self, hole: int, until: int) -> int:
        """Move an empty place up, to where a member with this `until` belongs. Returns that."""
        members = self.members
        while hole and members[(hole - 1) >> 1].until > until:
            parent = (hole - 1) >> 1
            members[hole], hole = members[parent], parent
        return hole

    def _tally(self, index: int, offset: int, change: int) -> None:
        self.size += change
        self.offsets += change * offset
        self.phases[offset & len(self.phases) - 1] += change
        self.in_window += change * self.ledger.is_in_window(index)


# For steps that no rank takes. It is never enabled.
_NOBODY = Workload(input_tokens=[1], output_tokens=[1], arrival_s=[0])
NO_CONVOY = Convoy(Ledger(_NOBODY, np.zeros(1, np.int64), slice(0)), 0, 1)
