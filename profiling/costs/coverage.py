"""What a store can say about a configuration, found without fitting anything."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from profiling.costs import draft_estimates, lora_estimates, support
from profiling.costs import snapshot as snapshots
from profiling.costs.configuration import DEFAULT_LIMITS, SPECULATION, TRACE_SETTINGS, Configuration
from profiling.costs.drafts import with_draft
from profiling.costs.engines import engine_named, release
from profiling.costs.errors import CannotAnswer, TraceNeeded
from profiling.costs.formats import (
    AXIS_LIMITS,
    ESTIMATED,
    IMPORTED,
    MEASURED,
    Operation,
    SignatureFields,
)
from profiling.costs.imbalance import on_busiest_gpu
from profiling.costs.layouts import laid_out
from profiling.costs.lora import with_lora
from profiling.costs.reach import WIDEST_GAP
from profiling.costs.records import Gpu, Place, Trace
from profiling.costs.snapshot import Snapshot
from profiling.costs.sourcing import Origin, at_host_speed, find_origin, with_routing
from profiling.costs.store import Store
from profiling.costs.traces import serving_trace

HTTP_STAGES = ("http_in", "http_out")
# The engine's own small kernels hardly grow, so beyond this they are extrapolated where no point is
# in use: a step too large for a CUDA graph may time the host along with them.
BOOKKEEPING, BOOKKEEPING_REQUESTS = "bookkeeping", 128


def own_limits(trace: Trace, limits: Mapping[str, int]) -> dict[str, int]:
    return {**limits, "context": min(limits["context"], trace.max_model_len)}


def needed_limits(
    signature: SignatureFields, trace: Trace, limits: Mapping[str, int] = DEFAULT_LIMITS
) -> dict[str, int]:
    """How far a sweep must reach to serve this model."""
    own = own_limits(trace, limits)
    if signature.op == BOOKKEEPING:
        own["requests"] = min(own["requests"], BOOKKEEPING_REQUESTS)
    return {name: own[name] for name in AXIS_LIMITS[signature.axis]}


class Part(NamedTuple):
    operation: Operation
    origin: Origin


@dataclass(frozen=True)
class Coverage:
    """Every signature of a configuration, with the origin of its cost."""

    configuration: Configuration
    gpu: Gpu
    trace: Trace
    _parts: list[Part]
    _lacking: list[Operation]

    def lacks(self, part: Part, limits: Mapping[str, int] | None = None) -> str:
        """In words, where a measured signature has no point, in steps up to these limits.

        By default they are the GPU's usual ones. No more is asked than a job would measure.
        """
        operation, origin = part
        if origin.source != MEASURED or not origin.pool:
            return ""
        if origin.is_extrapolated:
            return f"near a host_speed of {self.configuration.host_speed:g}"
        usual = {"tokens": self.gpu.max_num_batched_tokens, "requests": self.gpu.max_num_seqs}
        given = limits or usual
        capped = {name: min(given.get(name, most), most) for name, most in DEFAULT_LIMITS.items()}
        needed = needed_limits(operation.signature, self.trace, capped)
        # A sweep may stop somewhat short of limits that few steps reach, as a gap may be that wide.
        swept = snapshots.reach(origin.pool.sweeps)
        asked = {
            name: min(n, max(swept.get(name, 0), n // WIDEST_GAP)) for name, n in needed.items()
        }
        return origin.pool.in_use.lacks(asked)

    def parts(self, http: bool = False) -> list[Part]:
        """Raises CannotAnswer if a signature has no origin, for it must never cost nothing."""
        lacking = [each for each in self._lacking if http or each.stage not in HTTP_STAGES]
        if lacking:
            names = ", ".join(str(operation.signature) for operation in lacking[:3])
            more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
            only_http = all(operation.stage in HTTP_STAGES for operation in lacking)
            engine = release(self.trace.engine)
            only_attention = all(operation.signature.axis == "batch" for operation in lacking)
            advice = "Choose another attention_backend, or measure" if only_attention else "Measure"
            raise CannotAnswer(
                f"Nothing measured can stand for {names}{more} with {engine}. "
                f"{advice} them with: {self.configuration.profile_command()}",
                "front_end" if only_http else "config",
            )
        return [part for part in self._parts if http or part.operation.stage not in HTTP_STAGES]


def coverage_of(configuration: Configuration, snapshot: Snapshot | None = None) -> Coverage:
    """Raises CannotAnswer for a configuration that is not traced or that the engine refuses."""
    known = snapshot or snapshots.current()
    return known.remember(("coverage", configuration), lambda: _cover(configuration, known))


def _traced(configuration: Configuration, snapshot: Snapshot) -> Trace:
    versions = snapshot.versions(configuration.engine, configuration.gpu)
    names = ("engine_version", "weight_format", "expert_parallel", *TRACE_SETTINGS)
    own = {name: getattr(configuration, name) for name in names}
    key = ("trace", configuration.model, configuration.engine, *own.items(), versions)
    return snapshot.remember(key, lambda: serving_trace(configuration, snapshot.store))


def _cover(configuration: Configuration, snapshot: Snapshot) -> Coverage:
    gpu, engine = snapshot.gpu(configuration.gpu), engine_named(configuration.engine)
    cpu, cpus = configuration.host_cpu, snapshot.host_cpus_of(engine.name)
    if cpu and cpu not in cpus:
        raise CannotAnswer(
            f"That CPU has not been profiled with {engine.title}. "
            f"These have: {'; '.join(cpus) or 'none'}.",
            "host_cpu",
        )
    configuration.check()
    traced, settings = _traced(configuration, snapshot), configuration.settings
    layout = (*configuration.layout.items(), configuration.moe_a2a_backend, configuration.model)

    def on_this_gpu() -> Trace:
        found, more = laid_out(traced, configuration, gpu), engine.defaults_on(gpu, traced)
        return replace(found, defaults=found.defaults | more) if more else found

    trace = snapshot.remember(("layout", traced, gpu.name, *layout), on_this_gpu)
    if configuration.speculation:
        own = (getattr(configuration, name) for name in (*SPECULATION, "load_format"))
        drafted = partial(with_draft, traced, trace, configuration, gpu, snapshot.store)
        trace = snapshot.remember(("draft", trace, *own), drafted)
    if configuration.max_loras:
        key: tuple[object, ...] = (
            "lora",
            trace,
            configuration.max_loras,
            configuration.max_lora_rank,
        )
        trace = snapshot.remember(key, partial(with_lora, trace, configuration))
    key = ("operations", trace, *settings.items())
    operations = snapshot.remember(key, lambda: trace.operations_with(settings))
    support.check(configuration, gpu, trace, operations)
    place = Place(gpu.name, trace.engine, trace.engine_version)
    launch = _launch_when_measured(configuration, snapshot, place)
    find = partial(find_origin, snapshot, place=place, host_cpu=cpu)

    def origin_of(each: Operation) -> Origin | None:
        if launch and each.stage == "launch":
            return replace(launch, subject=each)
        known = draft_estimates.origin_of(each, operations, find, snapshot.pools_of(engine.name))
        return known or lora_estimates.estimate(each, operations, find, gpu)

    found = [(each, origin_of(each)) for each in operations]
    is_dummy = configuration.load_format == "dummy"

    def as_served(origin: Origin) -> Origin:
        routed = on_busiest_gpu(snapshot, with_routing(snapshot, origin, is_dummy), is_dummy)
        return at_host_speed(snapshot, routed, configuration.host_speed)

    parts = [Part(each, as_served(origin)) for each, origin in found if origin]
    lacking = [operation for operation, origin in found if not origin]
    return Coverage(configuration, gpu, trace, parts, lacking)


def _launch_when_measured(
    configuration: Configuration, snapshot: Snapshot, place: Place
) -> Origin | None:
    """For a release with no host costs: what this model's layers cost to launch in one with them.

    Releases rename small operations and change runners, so the likest signature is another model's.
    """
    known = {each.engine_version for each in snapshot.host_pools if each.engine == place.engine}
    with suppress(CannotAnswer):
        if place.engine_version not in known:
            usual = _traced(replace(configuration, engine_version=""), snapshot)
            for each in usual.operations_with(configuration.settings):
                if each.stage == "launch" and usual.engine_version in known:
                    return find_origin(snapshot, each, place, configuration.host_cpu)
    return None


def version_of(configuration: Configuration, store: Store | None = None) -> str:
    """That of the trace that serves it. If none does, the one that it asks for."""
    with suppress(CannotAnswer):
        return _traced(configuration, snapshots.current(store)).engine_version
    return configuration.engine_version


def with_default_backend(configuration: Configuration, store: Store | None = None) -> Configuration:
    """With the attention backend that the engine picks: the GPU's first choice that can run it."""
    snapshot = snapshots.current(store)
    gpu = snapshot.gpu(configuration.gpu)
    engine = engine_named(configuration.engine)
    backends = engine.preferred_backends(gpu)
    with suppress(CannotAnswer):
        backends = engine.preferred_backends(gpu, _traced(configuration, snapshot))
    choices = [replace(configuration, attention_backend=backend) for backend in backends]
    for choice in choices:
        with suppress(CannotAnswer):
            return coverage_of(choice, snapshot).configuration
    return choices[0]


class Availability(NamedTuple):
    status: str  # measured, imported, estimated, untraced or impossible
    reason: str = ""
    field: str = "config"


def availability(
    configuration: Configuration, http: bool = True, store: Store | None = None, **limits: int
) -> Availability:
    """The source to expect, in steps up to these `tokens`, `requests` and `context`."""
    snapshot = snapshots.current(store)
    key = ("availability", configuration, http, *limits.items())
    return snapshot.remember(key, lambda: _availability(configuration, snapshot, http, limits))


def _availability(
    configuration: Configuration, snapshot: Snapshot, http: bool, limits: Mapping[str, int]
) -> Availability:
    try:
        coverage = coverage_of(configuration, snapshot)
        parts = coverage.parts(http)
    except CannotAnswer as error:
        status = "untraced" if isinstance(error, TraceNeeded) else "impossible"
        return Availability(status, str(error), error.field)
    unmeasured = [part for part in parts if part.origin.source != MEASURED]
    # One all-gather a step is too small to decide the source.
    sources = {part.origin.source for part in unmeasured if "head" not in part.operation.stage}
    is_imported = sources == {IMPORTED} and all(
        p.operation.is_collective or p.origin.source == IMPORTED for p in unmeasured
    )
    if unmeasured and not is_imported:
        reason = f"{len(unmeasured)} of its {len(parts)} signatures are not measured on this GPU."
        return Availability(ESTIMATED, reason)
    if short := [(part, gap) for part in parts if (gap := coverage.lacks(part, limits))]:
        first, gap = short[0]
        return Availability(
            ESTIMATED,
            f"The measurements of {len(short)} of its {len(parts)} signatures fall short: "
            f"{first.operation.signature.op} has no point in use {gap}.",
        )
    if is_imported:
        if all(part.operation.is_collective for part in unmeasured):
            return Availability(IMPORTED, "All is measured but the collectives.")
        return Availability(
            IMPORTED, f"{len(unmeasured)} of its {len(parts)} signatures are imported."
        )
    return Availability(MEASURED)
