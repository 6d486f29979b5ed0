"""How full the engines are over time, in a fixed amount of memory."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from simulation.core.batch import Batch
from simulation.core.result import Timeline
from simulation.core.structs import Struct, inlined, interpreted

BUCKETS = 1024
FIRST_WIDTH_S = 0.001


class Occupancy(Struct):
    """Equal buckets of time. When the run outgrows them, neighbours merge."""

    areas: Annotated[NDArray[np.float64], np.float64, 2]  # [bucket, running | waiting | blocks]
    start_s: float
    length_s: float
    buckets_per_s: float
    peak_running: int
    peak_used_blocks: int
    stalled_s: float  # for which cores held requests, but could only wait for the other pool

    def __init__(self, start_s: float) -> None:
        self.areas = np.zeros((BUCKETS, 3))
        self.start_s, self.buckets_per_s = start_s, 1 / FIRST_WIDTH_S

    @interpreted
    def timeline(self) -> Timeline:
        length = self.length_s * self.buckets_per_s
        starts = np.arange(np.ceil(length))
        means = self.areas[: len(starts)] / np.minimum(length - starts, 1)[:, None]
        return Timeline(self.start_s + starts / self.buckets_per_s, *means.T)

    @inlined
    def record(self, batch: Batch, until_s: float) -> None:
        """Count an engine as this step's scheduling left it, from then until `until_s`."""
        if not batch.num_running + batch.num_waiting:
            return
        self.peak_running = max(self.peak_running, batch.num_running)
        self.peak_used_blocks = max(self.peak_used_blocks, batch.used_blocks)
        self.length_s = max(self.length_s, until_s - self.start_s)
        while self.length_s * self.buckets_per_s >= BUCKETS:
            self._merge()
        first = (batch.scheduled_s - self.start_s) * self.buckets_per_s
        last = (until_s - self.start_s) * self.buckets_per_s
        bucket = int(first)
        while bucket + 1 < last:
            self._add(batch, bucket, bucket + 1 - first)
            bucket += 1
            first = bucket
        self._add(batch, bucket, last - first)

    def _add(self, batch: Batch, bucket: int, share: float) -> None:
        areas = self.areas[bucket]
        areas[0] += share * batch.num_running
        areas[1] += share * batch.num_waiting
        areas[2] += share * batch.used_blocks

    def _merge(self) -> None:
        areas = self.areas
        for bucket in range(BUCKETS):
            for column in range(3):
                pair = areas[2 * bucket : 2 * bucket + 2, column]
                areas[bucket, column] = (pair[0] + pair[1]) / 2 if len(pair) else 0
        self.buckets_per_s /= 2
