"""What any engine's start comes to."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from profiling.costs.configuration import Configuration
from simulation.core.settings import Settings

if TYPE_CHECKING:
    from profiling.costs.records import Gpu, Trace

GIB = 2**30
ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


class Load(NamedTuple):
    """What an engine is asked to start, and where."""

    configuration: Configuration
    trace: "Trace"
    gpu: "Gpu"
    sampler_bytes_per_request: float = 0.0  # Known once it is measured.


@dataclass(frozen=True)
class MemoryBudget:
    """One GPU's memory, in bytes."""

    total: float
    utilization: float
    weights: float
    activations: float
    overhead: float

    @property
    def allowed(self) -> float:
        return self.total * self.utilization

    @property
    def reserved(self) -> float:
        return self.weights + self.activations + self.overhead

    @property
    def kv_cache(self) -> float:
        return self.allowed - self.reserved


class Started(NamedTuple):
    settings: Settings
    memory: MemoryBudget
    chosen: dict[str, Any]  # The engine_args that the engine fills in.
    warnings: tuple[str, ...]


def gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"
