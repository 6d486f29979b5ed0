"""Room for the block tables of running requests."""

import numpy as np

from simulation.core.structs import Ids, Ints, Struct

NO_TABLE = 2**62 - 1


class BlockTables(Struct):
    """Tables come in powers of two, and a returned one is the first to be used again.

    `entries` is sized for the worst case, but the system only backs the part that is reached.
    """

    entries: Ids
    reached: int
    spare: Ints  # by size class: a returned table, whose first two entries locate the next

    def __init__(self, lengths: Ints, most_running: int) -> None:
        size_classes = np.frexp(np.maximum(lengths, 2) - 1)[1]
        counts = np.minimum(np.bincount(size_classes, minlength=1), most_running)
        self.entries = np.empty((counts << np.arange(len(counts))).sum(), np.uint32)
        self.spare = np.full(len(counts), NO_TABLE)

    def reserve(self, length: int) -> int:
        """Where a table of this length starts in `entries`."""
        size_class = self._size_class(length)
        start = self.spare[size_class]
        if start == NO_TABLE:
            start = self.reached
            self.reached += 1 << size_class
        else:
            self.spare[size_class] = self.entries[start] * 2**31 + self.entries[start + 1]
        return start

    def give_back(self, start: int, length: int) -> None:
        size_class = self._size_class(length)
        self.entries[start], self.entries[start + 1] = divmod(self.spare[size_class], 2**31)
        self.spare[size_class] = start

    def _size_class(self, length: int) -> int:
        size_class = 1
        while 1 << size_class < length:
            size_class += 1
        return size_class
