"""How the driver divides a GPU's time between processes. No trace holds that."""

from typing import NamedTuple

from profiling.costs import formats
from profiling.costs.formats import Operation, SignatureFields
from profiling.costs.records import Gpu
from profiling.costs.snapshot import Snapshot

# The product, as in a decode step, with which two processes keep the GPU busy.
OPERATION = Operation(
    signature=SignatureFields(
        op="time_slice", axis="tokens", dims={"in_features": 8192, "out_features": 16384}
    ),
    calls=1,
    stage="body",
    recipe={"kind": "slicing"},
)


class TimeSlicing(NamedTuple):
    """The estimate is what an H100 and an H200 both showed."""

    slice_ms: float = 2.0
    switch_ms: float = 0.25
    is_measured: bool = False


def on(snapshot: Snapshot, gpu: Gpu) -> TimeSlicing:
    """The latest measurement, or else an estimate."""
    for sweep in reversed(snapshot.sweeps_of(OPERATION.signature.id, gpu)):
        if "time_slicing" in sweep.facts:
            found = formats.TimeSlicingFacts.model_validate(sweep.facts["time_slicing"])
            return TimeSlicing(found.slice_ms, found.switch_ms, is_measured=True)
    return TimeSlicing()
