"""Decides where a signature's cost comes from: the best evidence that the store holds.

Deciding reads no points and fits nothing. `Origin.model` does both, once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from profiling.costs import collectives, fits, links, neighbours, roofline, routing
from profiling.costs.error_rates import (
    ERROR_EXTRAPOLATED,
    ERROR_IMPORTED,
    ERROR_OTHER_LAYER,
    ERROR_SCALED,
    ERROR_UNCHECKED,
    run_like_kernels,
    scaling_error,
)
from profiling.costs.errors import CannotAnswer
from profiling.costs.estimation import Estimator
from profiling.costs.fits import Point
from profiling.costs.formats import ESTIMATED, IMPORTED, MEASURED, Subject
from profiling.costs.host_speed import FURTHEST_SPEED, SPEED_POWER, slowed
from profiling.costs.launch_model import launch_model
from profiling.costs.layers import ATTENTION, LAYER_KINDS
from profiling.costs.records import Gpu, Place
from profiling.costs.roofline_scaling import scale
from profiling.costs.snapshot import Pool, Snapshot
from profiling.costs.tables.curves import Shelf
from profiling.costs.tables.reading import Reading, likest, reading_of

# Each engine has kernels of its own for these, but they do the same work.
_LIKE_ON_ANY_ENGINE = {"moe", "quantized_linear", *LAYER_KINDS} - {ATTENTION}


class Evidence(NamedTuple):
    points: Sequence[Point]
    limits: Mapping[str, int]
    error: Callable[[], float]  # What estimating adds to the fit's own. Finding it may take long.


@dataclass
class Origin:
    subject: Subject
    gpu: Gpu
    source: str
    basis: str  # For people.
    gather: Callable[[], Evidence]
    pool: Pool | None = None  # This signature's own measurements, wherever they were made.
    facts: Mapping[str, Any] = field(default_factory=dict)
    host_place: Place | None = None  # Of a host cost: the machines at whose speed it is given.
    is_from_table: bool = False
    is_extrapolated: bool = False  # All of it: to a host far faster or slower than was measured.
    # Of experts, if they were also timed as a trained router uses them, on the busiest GPU.
    skewed: Callable[[], Evidence] | None = None

    @property
    def host_cpu(self) -> str | None:
        return self.host_place and self.host_place.device

    @cached_property
    def id(self) -> str:
        return self.subject.signature.id

    @cached_property
    def evidence(self) -> Evidence:
        return self.gather()

    @cached_property
    def error(self) -> float:
        return self.evidence.error()

    @cached_property
    def model(self) -> fits.Fit:
        points, limits, _ = self.evidence
        return fits.fit(self.subject, points, limits, self.facts, self.gpu)


def find_origin(
    snapshot: Snapshot, subject: Subject, place: Place, host_cpu: str = ""
) -> Origin | None:
    """For a signature on the GPU that `place` names. None if nothing stored can stand for it."""
    finder = _Finder(snapshot, subject, place)
    if subject.signature.axis != "host":
        return snapshot.remember(("origin", finder.id, place), finder.on_gpu)
    key = ("origin", finder.id, place, host_cpu)
    return snapshot.remember(key, lambda: finder.on_host(host_cpu))


def with_routing(snapshot: Snapshot, origin: Origin, has_dummy_weights: bool) -> Origin:
    """A mixture of experts is swept with even routing, and may be served with another."""
    dims, attrs = origin.subject.signature.dims, origin.subject.signature.attrs
    is_even = has_dummy_weights and attrs.get("router") not in routing.TIED_BY_DUMMY_WEIGHTS
    if is_even or not routing.is_routed(dims):
        return origin
    if (skewed := origin.skewed) and not has_dummy_weights:
        return snapshot.remember(
            ("skewed", origin.id, origin.basis, origin.gpu.name), lambda: _as_skewed(origin, skewed)
        )
    touched, why = routing.touched_when_trained, "a trained router is skewed"
    if has_dummy_weights:
        touched, why = routing.touched_when_tied, "dummy weights route every token alike"

    def gather() -> Evidence:
        curve, (_, limits, error) = origin.model, origin.evidence
        assert isinstance(curve, fits.Curve)
        given = dims, touched(dims, curve.sizes), curve.sizes, curve.times
        table = origin.pool and origin.facts.get("fewer_experts")
        times = routing.ms_as_swept(*given, table) if table else routing.ms_derived(*given)
        pairs = zip(curve.sizes.tolist(), times.tolist(), strict=True)
        points = [{"at": {"tokens": int(size)}, "median_ms": ms} for size, ms in pairs]
        return Evidence(points, limits, lambda: math.hypot(error(), routing.ERROR))

    basis = f"{origin.basis} Fewer experts are read than there, as {why}."
    key = ("routed", origin.id, basis, origin.gpu.name)
    return snapshot.remember(key, lambda: replace(origin, basis=basis, gather=gather))


def _as_skewed(origin: Origin, skewed: Callable[[], Evidence]) -> Origin:
    def gather() -> Evidence:
        found = skewed()
        return found._replace(error=lambda: math.hypot(found.error(), routing.ERROR))

    return replace(origin, basis=f"{origin.basis} Its routing was skewed.", gather=gather)


def at_host_speed(snapshot: Snapshot, origin: Origin, speed: float) -> Origin:
    """The host's costs as a machine of that speed would pay them."""
    if not speed or not origin.host_place:
        return origin
    if not (assumed := snapshot.host_speed(origin.host_place)):
        raise CannotAnswer(
            f"The speed of the {origin.host_cpu} on which the host's costs were measured is not "
            "known. Leave out host_speed or host_cpu.",
            "host_speed",
        )

    def gather() -> Evidence:
        factor = (assumed / speed) ** SPEED_POWER
        return origin.evidence._replace(points=slowed(origin.evidence.points, factor))

    basis = f"{origin.basis} Scaled from a host speed of {assumed:.0f} to {speed:g}."
    key = ("at speed", origin.id, basis, origin.gpu.name)
    is_far = max(assumed / speed, speed / assumed) > FURTHEST_SPEED
    return snapshot.remember(
        key, lambda: replace(origin, basis=basis, gather=gather, is_extrapolated=is_far)
    )


class _Finder:
    def __init__(self, snapshot: Snapshot, subject: Subject, place: Place) -> None:
        self.snapshot, self.subject, self.place = snapshot, subject, place
        self.id, self.gpu = subject.signature.id, snapshot.gpu(place.device)

    def on_gpu(self) -> Origin | None:
        return next(filter(None, self.best_first()), None)

    def best_first(self) -> Iterator[Origin | None]:
        """Each kind of evidence, as under Estimates in docs/how-it-works.md. None if absent."""
        if pool := self.snapshot.gpu_pools.get(self.place, {}).get(self.id):
            yield self.measured(pool)
        if collectives.is_collective(self.subject.signature):
            yield self.published()
        # Neighbours on a GPU of this architecture beat the signature itself on another.
        places = sorted(filter(self.may_scale_from, self.snapshot.gpu_pools), key=self.distance)
        stored = {place: self.kernels_to_scale(place) for place in places}
        alike = {place: pools for place, pools in stored.items() if self.is_alike(place)}
        yield self.itself_in(alike)
        reading = self.reading()
        is_own = reading and reading.is_own_kernel and run_like_kernels(reading.shelf.gpu, self.gpu)
        yield self.neighbours_in(alike, around=bool(is_own))
        if reading:
            yield self.from_table(reading)
        yield self.itself_in(stored)
        yield self.neighbours_in(stored)
        foreign = self.other_engines() if self.subject.signature.op in _LIKE_ON_ANY_ENGINE else {}
        for place, kernels in foreign.items():
            if pools := neighbours.of_same_operation(self.subject, kernels.values()):
                yield self.estimated(pools, place, "another engine's kernels", ERROR_UNCHECKED)
        error = ERROR_OTHER_LAYER if self.subject.signature.axis == "batch" else ERROR_UNCHECKED
        for place, kernels in (stored | foreign).items():
            if pools := neighbours.of_same_kind(self.subject, kernels.values()):
                yield self.estimated(pools, place, "other operations", error)

    def itself_in(self, stored: Mapping[Place, Mapping[str, Pool]]) -> Origin | None:
        found = (
            self.scaled(pools[self.id], place)
            for place, pools in stored.items()
            if self.id in pools
        )
        return next(found, None)

    def neighbours_in(
        self, stored: Mapping[Place, Mapping[str, Pool]], around: bool = False
    ) -> Origin | None:
        for place, kernels in stored.items():
            if pools := neighbours.of_same_operation(self.subject, kernels.values()):
                will_do = not around or neighbours.surround(self.subject.signature, pools)
                return self.from_same_operation(pools, place) if will_do else None
        return None

    def reading(self) -> Reading | None:
        """In this GPU's kernel table, or else in that of the likest GPU that has one."""
        tables, gpus = self.snapshot.tables, self.snapshot.gpus
        source = likest(self.gpu, (gpus[name] for name in tables.keys() & gpus))
        if not (source and self.gpu.compute_capability):
            return None
        table = self.snapshot.remember(("table", source.name), tables[source.name])
        return reading_of(self.subject, Shelf(table, source, self.place.engine))

    def from_table(self, reading: Reading) -> Origin:
        timed_on = reading.shelf.gpu
        error = math.hypot(reading.error, scaling_error(timed_on, self.gpu))

        def gather(skewed: bool = False) -> Evidence:
            points = scale(self.subject, reading.points(skewed), timed_on, self.gpu)
            return Evidence(points, reading.limits, lambda: error)

        source = IMPORTED if reading.was_timed and timed_on == self.gpu else ESTIMATED
        how = source.capitalize() if timed_on == self.gpu else "Scaled by the roofline"
        return self.origin(
            source,
            f"{how} from {reading}.",
            gather,
            is_from_table=True,
            skewed=partial(gather, True),
        )

    def other_engines(self) -> dict[Place, Mapping[str, Pool]]:
        places = [
            place
            for place in self.snapshot.gpu_pools
            if place.engine != self.place.engine
            and self.may_scale_from(place._replace(engine=self.place.engine))
        ]
        return {place: self.kernels_to_scale(place) for place in sorted(places, key=self.distance)}

    def on_host(self, cpu: str) -> Origin | None:
        """Host costs hardly depend on the GPU, so a profiled GPU may use any machine's."""
        stored = self.snapshot.host_pools
        places = sorted(filter(self.may_use_host, stored), key=self.host_preference, reverse=True)
        own = next((place for place in places if cpu in ("", place.device)), None)
        if not own:
            return None
        for place in dict.fromkeys([own, *places]):
            if pool := stored[place].get(self.id):
                is_own = cpu in ("", place.device) and self.place in self.snapshot.gpu_pools
                if is_own and place.engine_version == self.place.engine_version:
                    return self.moved(self.measured(pool), own)
                return self.moved(self.on_like_host(pool), own)
        # Those machines know most that have measured most.
        for place in sorted(places, key=lambda place: -len(stored[place])):
            if pools := neighbours.of_same_operation(self.subject, stored[place].values()):
                return self.moved(
                    self.on_like_host(neighbours.nearest(self.subject.signature, pools)), own
                )
        return None

    def moved(self, origin: Origin, place: Place) -> Origin:
        """Scaled by how much longer the hosts in that place took for the work that both did."""
        assert origin.host_place
        if origin.host_place == place:
            return origin
        ratio = self.snapshot.host_ratio(place, origin.host_place, self.subject.signature.op) or 1.0

        def gather() -> Evidence:
            return origin.evidence._replace(points=slowed(origin.evidence.points, ratio))

        basis = f"{origin.basis} Scaled to {place.device}."
        return replace(origin, basis=basis, gather=gather, host_place=place)

    def may_scale_from(self, place: Place) -> bool:
        is_gpu = self.snapshot.gpu(place.device).compute_capability > 0
        return place.engine == self.place.engine and (is_gpu or place.device == self.gpu.name)

    def kernels_to_scale(self, place: Place) -> Mapping[str, Pool]:
        """Each architecture multiplies quantized weights by its own kernels, or not at all."""

        def portable() -> Mapping[str, Pool]:
            pairs = self.snapshot.gpu_pools[place].items()
            return {key: p for key, p in pairs if not roofline.is_quantized(p.subject)}

        if self.is_alike(place):
            return self.snapshot.gpu_pools[place]
        return self.snapshot.remember(("portable", place), portable)

    def distance(self, place: Place) -> tuple[Any, ...]:
        other = self.snapshot.gpu(place.device)
        size = len(self.snapshot.gpu_pools[place])
        same_version = place.engine_version == self.place.engine_version
        return other != self.gpu, not same_version, not self.is_alike(place), -size, place

    def is_alike(self, place: Place) -> bool:
        return run_like_kernels(self.snapshot.gpu(place.device), self.gpu)

    def scaling_error(self, place: Place) -> float:
        if place == self.place:
            return 0.0
        return scaling_error(self.snapshot.gpu(place.device), self.gpu) or ERROR_SCALED

    def may_use_host(self, place: Place) -> bool:
        gpus = {run.gpu for run in self.snapshot.runs[place]}
        served = any(gpu == self.gpu or gpu.compute_capability > 0 for gpu in gpus)
        return place.engine == self.place.engine and served

    def host_preference(self, place: Place) -> tuple[Any, ...]:
        """The user's own machine that most lately ran this GPU; failing that, the best known."""
        pools = self.snapshot.host_pools[place].values()
        runs = [sweep.run for pool in pools for sweep in pool.sweeps if not sweep.shipped]
        dates = [run.date for run in runs if run.gpu == self.gpu]
        same_version = place.engine_version == self.place.engine_version
        return same_version, sorted(dates)[-1:], len(pools), place

    def where(self, place: Place) -> str:
        return f"{place.device} with {place.engine} {place.engine_version}"

    def origin(
        self, source: str, basis: str, gather: Callable[[], Evidence], **more: Any
    ) -> Origin:
        return Origin(self.subject, self.gpu, source, basis, gather, **more)

    def measured(self, pool: Pool) -> Origin:
        shared = " It is the same kernel with the same torch and CUDA."
        # A curve knows which sizes lie in a gap. A regression does not, so all of it is in doubt.
        gap = pool.in_use.lacks({}) if self.subject.signature.axis in ("batch", "host") else ""
        how, error = ("Measured", 0.0) if pool.source == MEASURED else ("Imported", ERROR_IMPORTED)
        basis = f"{how} on {self.where(pool.place)}{gap and f', but no point is in use {gap}'}."
        error += ERROR_EXTRAPOLATED * bool(gap)
        return self.origin(
            ESTIMATED if gap else pool.source,
            basis + shared * (pool.place[1:] != self.place[1:]),
            lambda: Evidence(pool.points, pool.reach, lambda: error),
            pool=pool,
            facts=pool.facts,
            host_place=pool.place if self.subject.signature.axis == "host" else None,
        )

    def published(self) -> Origin:
        figures = links.Figures(self.subject.signature, self.gpu, self.place.engine)
        source, error = (
            (IMPORTED, ERROR_IMPORTED) if figures.exact else (ESTIMATED, ERROR_UNCHECKED)
        )
        basis = f"{source.capitalize()} from {figures}."
        return self.origin(source, basis, lambda: Evidence(figures.points(), {}, lambda: error))

    def scaled(self, pool: Pool, place: Place) -> Origin:
        def gather() -> Evidence:
            points = scale(
                self.subject, pool.points, self.snapshot.gpu(pool.place.device), self.gpu
            )
            return Evidence(points, pool.reach, lambda: self.scaling_error(place))

        basis = f"Scaled by the roofline from {self.where(pool.place)}."
        return self.origin(ESTIMATED, basis, gather, pool=pool, facts=pool.facts)

    def from_same_operation(self, pools: Sequence[Pool], place: Place) -> Origin:
        """How well neighbours predict each other says nothing of a kernel that none of them ran."""
        setting = "kv_cache_dtype"
        own, theirs = (s.signature.attrs.get(setting) for s in (self.subject, pools[0].subject))
        if own == theirs:
            is_lora = "rank" in self.subject.signature.dims  # Or of another rank, or more slots.
            return self.estimated(pools, place, "the same operation", is_lora * ERROR_UNCHECKED)
        kin = f"the same operation with another {setting}"
        return self.estimated(pools, place, kin, ERROR_UNCHECKED)

    def estimated(
        self, pools: Sequence[Pool], place: Place, kin: str, least_error: float = 0.0
    ) -> Origin:
        source = self.snapshot.gpu(place.device)
        nearest = neighbours.nearest(self.subject.signature, pools)

        def gather() -> Evidence:
            if not roofline.has_work(self.subject):
                return Evidence(nearest.points, nearest.reach, lambda: ERROR_UNCHECKED)
            estimator = self.snapshot.remember(
                ("estimator", *pools), lambda: Estimator(pools, source)
            )
            points, limits = estimator.estimate(self.subject)

            def error() -> float:
                own = max(estimator.error or ERROR_UNCHECKED, least_error)
                return math.hypot(own, self.scaling_error(place))

            return Evidence(scale(self.subject, points, source, self.gpu), limits, error)

        count = f"{len(pools)} signature{'s' * (len(pools) > 1)}"
        where = " and on ".join(map(self.where, dict.fromkeys(pool.place for pool in pools)))
        basis = f"Estimated from {count} of {kin}, measured on {where}."
        return self.origin(ESTIMATED, basis, gather, facts=self.scaled_facts(nearest))

    def scaled_facts(self, neighbour: Pool) -> dict[str, Any]:
        """The sampler's memory grows with the vocabulary."""
        facts = neighbour.facts
        own, other = (s.signature.dims.get("vocab_size") for s in (self.subject, neighbour.subject))
        if own and other and facts.get("peak_bytes_per_request"):
            facts["peak_bytes_per_request"] *= own / other
        return facts

    def on_like_host(self, pool: Pool) -> Origin:
        signature, own = self.subject.signature, pool.subject.signature.id == self.id

        def gather() -> Evidence:
            if own or "layer" not in signature.dims:
                return Evidence(pool.points, {}, lambda: ERROR_SCALED if own else ERROR_UNCHECKED)
            is_eager = pool.subject.signature.attrs.get("enforce_eager", False)
            model = launch_model(self.snapshot, pool.place, is_eager)
            error = ERROR_UNCHECKED if model.knows(signature) else ERROR_OTHER_LAYER
            return Evidence(model.points(signature, pool), {}, lambda: error)

        kin = "Taken from" if own else "Estimated from the most similar host cost on"
        return self.origin(
            ESTIMATED,
            f"{kin} {self.where(pool.place)}.",
            gather,
            pool=pool if own else None,
            facts=pool.facts,
            host_place=pool.place,
        )
