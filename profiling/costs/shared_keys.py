"""What an attention kernel saves on keys that it finds in the GPU's L2 cache."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from profiling.costs.formats import MEASURED, SignatureFields
from profiling.costs.layers import ATTENTION
from profiling.costs.records import Gpu
from profiling.costs.snapshot import Snapshot
from profiling.costs.sourcing import Origin


class Saving(NamedTuple):
    share: float = 0.0  # Of a key's time.
    l2_bytes: float = 0.0


NONE = Saving()


def _in(facts: Mapping[str, Any]) -> Saving | None:
    if "shared_key_saving" not in facts:
        return None
    return Saving(float(facts["shared_key_saving"]), float(facts.get("l2_bytes", 0)))


def least_on(snapshot: Snapshot, gpu: Gpu) -> Saving:
    """Of those measured there. Other GPUs' tell little: an H200 gains far less than an H100."""
    found = (_in(sweep.facts) for sweep in snapshot.sweeps if sweep.run.gpu == gpu)
    return min(filter(None, found), default=NONE)


def saving_of(signature: SignatureFields, origin: Origin, least: Saving) -> Saving:
    """Its own, or else the least, so that a kernel does not lose merely for being unmeasured."""
    if own := origin.source == MEASURED and _in(origin.facts):
        return own
    reads_all = not (signature.dims.get("window") or signature.dims.get("chunk"))
    return least if signature.op == ATTENTION and reads_all else NONE
