"""The GPU time that sharing signatures saved, from the recorded time of each sweep."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from profiling.costs.configuration import Configuration
from profiling.costs.coverage import coverage_of, needed_limits
from profiling.costs.engines import ENGINES, VLLM, release
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import MEASURED
from profiling.costs.records import Sweep
from profiling.costs.snapshot import Snapshot, covers, reach
from profiling.latency.models import Trace

PAPER_SAVING = 0.564


class Row(NamedTuple):
    configuration: Configuration
    signatures: int
    new_signatures: int
    afresh_seconds: float
    new_seconds: float
    engine: str = ""  # With its version.
    from_engines: tuple[
        tuple[str, int], ...
    ] = ()  # Other engines, with a count of signatures each.


@dataclass
class Reuse:
    """Configurations in order, each paying only for the sweeps that none before it needed."""

    rows: list[Row] = field(default_factory=list)
    signatures: set[str] = field(default_factory=set)

    @property
    def uses(self) -> int:
        return sum(row.signatures for row in self.rows)

    @property
    def afresh_seconds(self) -> float:
        return sum(row.afresh_seconds for row in self.rows)

    @property
    def spent_seconds(self) -> float:
        return sum(row.new_seconds for row in self.rows)

    @property
    def saving(self) -> float:
        return 1 - self.spent_seconds / self.afresh_seconds if self.afresh_seconds else 0.0


def reuse_among(configurations: Iterable[Configuration], snapshot: Snapshot) -> Reuse:
    """Configurations that are not wholly measured are left out, as are collectives."""
    reuse = Reuse()
    paid: set[int] = set()
    for configuration in configurations:
        sweeps = _sweeps_needed(configuration, snapshot)
        if not sweeps:
            continue
        new = [sweep for sweep in sweeps if sweep.id not in paid]
        paid.update(sweep.id for sweep in new)
        signatures = {sweep.signature_id for sweep in sweeps}
        unseen = signatures - reuse.signatures
        reuse.signatures |= signatures
        trace = coverage_of(configuration, snapshot).trace
        engine = release(trace.engine, trace.engine_version)
        made_with = {s.signature_id: release(s.run.engine, s.run.engine_version) for s in sweeps}
        from_engines = Counter(each for each in made_with.values() if each != engine)
        figures = len(signatures), len(unseen), _seconds(sweeps), _seconds(new)
        reuse.rows.append(Row(configuration, *figures, engine, tuple(from_engines.items())))
    return reuse


def traced_configurations(gpu: str) -> list[Configuration]:
    """Every traced model, with each engine and backend, at each tensor-parallel size."""
    rows = Trace.objects.order_by("model__name", "id").values_list(
        "model__name", "engine", "settings"
    )
    sizes = dict.fromkeys(
        (*row, settings.get("tensor_parallel_size", 1)) for *row, settings in rows
    )
    return [
        Configuration.of(name, gpu, engine, attention_backend=backend, tensor_parallel_size=size)
        for name, engine, size in sorted(sizes, key=lambda each: each[1] != VLLM.name)
        if engine in ENGINES
        for backend in ENGINES[engine].backends
    ]


def _sweeps_needed(configuration: Configuration, snapshot: Snapshot) -> list[Sweep]:
    try:
        coverage = coverage_of(configuration, snapshot)
        parts = [part for part in coverage.parts() if not part.operation.is_collective]
    except CannotAnswer:
        return []
    needed: list[Sweep] = []
    for operation, origin in parts:
        if origin.source != MEASURED or not origin.pool:
            return []
        limits, own = needed_limits(operation.signature, coverage.trace), origin.pool.sweeps[:1]
        for sweep in origin.pool.sweeps[1:]:  # A repeat is not needed; a longer reach may be.
            if not covers(reach(own), limits) and not covers(reach(own), sweep.limits):
                own.append(sweep)
        needed += own
    return needed


def _seconds(sweeps: Sequence[Sweep]) -> float:
    return sum(sweep.gpu_seconds for sweep in sweeps)
