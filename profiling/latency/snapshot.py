"""What the database holds at one revision, in memory, with everything worked out from it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from django.db.models import Q

from profiling.latency import lending, paces
from profiling.latency.errors import CannotAnswer
from profiling.latency.fits import Point
from profiling.latency.formats import Subject
from profiling.latency.models import Gpu, Measurement, Run, Signature, Sweep, revision
from profiling.latency.reach import Reach, remaining

T = TypeVar("T")

MAX_REMEMBERED = 20_000


class Place(NamedTuple):
    """Where measurements can be pooled. `device` is a GPU's name or, for host costs, a CPU's."""

    device: str
    engine: str
    engine_version: str


@dataclass(eq=False)
class Pool:
    """The usable sweeps of one signature in one place, oldest first."""

    subject: Subject
    place: Place
    sweeps: list[Sweep] = field(default_factory=list)
    run_paces: Callable[[], Mapping[str, float]] = dict  # Of the hosts in this place.
    is_curated: bool = False  # Some point of this signature, somewhere, is excluded or retired.

    @cached_property
    def by_sweep(self) -> paces.BySweep:
        """The points as they were measured."""
        kept = Measurement.objects.filter(sweep__in=self.sweeps, excluded=False)
        sweeps = {sweep.id: sweep for sweep in self.sweeps}
        found: dict[Sweep, list[Point]] = defaultdict(list)
        for row in kept.values("at", "median_ms", "mean_ms", "samples", "sweep"):
            point: dict[str, Any] = dict(row)
            found[sweeps[point.pop("sweep")]].append(point)
        if not found:
            raise CannotAnswer("The latency database changed during this request. Ask again.")
        return found

    @cached_property
    def points(self) -> list[Point]:
        if self.subject.signature.axis == "host":
            return paces.pooled(self.by_sweep, self.run_paces())
        return [point for points in self.by_sweep.values() for point in points]

    @cached_property
    def in_use(self) -> Reach:
        """The reach of the points in use. Only curation makes it read them."""
        if not self.is_curated:
            return Reach(reach(self.sweeps))
        axis, (device, engine, version) = self.subject.signature.axis, self.place
        unused = Measurement.objects.filter(
            Q(excluded=True) | Q(sweep__run__retired=True),
            Q(sweep__run__host_cpu=device) if axis == "host" else Q(sweep__run__gpu__name=device),
            sweep__signature=self.sweeps[0].signature_id,
            sweep__run__engine=engine,
            sweep__run__engine_version=version,
        )
        used = [point["at"] for points in self.by_sweep.values() for point in points]
        return remaining(axis, reach(self.sweeps), used, list(unused.values_list("at", flat=True)))

    @property
    def reach(self) -> Mapping[str, int]:
        return self.in_use.limits

    @property
    def facts(self) -> dict[str, Any]:
        facts = {name: value for sweep in self.sweeps for name, value in sweep.facts.items()}
        return facts | {"gaps": [[gap.above, gap.below] for gap in self.in_use.gaps if gap.below]}

    @property
    def gpu_seconds(self) -> float:
        """What measuring it once took: a sweep that only repeats earlier ones is left out."""
        return sum(
            sweep.gpu_seconds
            for index, sweep in enumerate(self.sweeps)
            if not index or not covers(reach(self.sweeps[:index]), sweep.limits)
        )


def reach(sweeps: Iterable[Sweep]) -> dict[str, int]:
    """The furthest that any of these sweeps went along each dimension, in use or not."""
    furthest: dict[str, int] = {}
    for sweep in sweeps:
        for name, value in sweep.limits.items():
            furthest[name] = max(value, furthest.get(name, 0))
    return furthest


def covers(reached: Mapping[str, int], needed: Mapping[str, int]) -> bool:
    return all(reached.get(name, 0) >= value for name, value in needed.items())


class Snapshot:
    def __init__(
        self,
        revision: str,
        gpus: Iterable[Gpu],
        sweeps: Iterable[Sweep],
        curated: Collection[str] = (),
    ) -> None:
        self.revision, self._curated = revision, curated
        self.gpus = {gpu.name: gpu for gpu in gpus}
        self.sweeps = list(sweeps)
        self.gpu_pools: dict[Place, dict[str, Pool]] = {}
        self.host_pools: dict[Place, dict[str, Pool]] = {}
        self.runs: dict[Place, set[Run]] = defaultdict(set)
        self._remembered: dict[Hashable, Any] = {}
        for sweep in self.sweeps:
            run, on_host = sweep.run, sweep.signature.axis == "host"
            place = Place(run.host_cpu if on_host else run.gpu.name, run.engine, run.engine_version)
            pools = (self.host_pools if on_host else self.gpu_pools).setdefault(place, {})
            if sweep.signature_id not in pools:
                pools[sweep.signature_id] = self.pool_of([sweep], place)
            else:
                pools[sweep.signature_id].sweeps.append(sweep)
            self.runs[place].add(run)
        self._lend()

    def pool_of(self, sweeps: list[Sweep], place: Place) -> Pool:
        """Of some of one signature's sweeps in this place."""
        signature, paces = sweeps[0].signature, partial(self.paces, place)
        return Pool(signature.subject, place, sweeps, paces, signature.id in self._curated)

    def _lend(self) -> None:
        """Give each place what it lacks and may borrow. Such a pool keeps its own `place`."""
        own = {place: list(pools.values()) for place, pools in self.gpu_pools.items()}
        for place, pools in self.gpu_pools.items():
            libraries = lending.libraries_of(self.runs[place])
            for pool in (p for other in own if other.device == place.device for p in own[other]):
                key = pool.sweeps[0].signature_id
                if key not in pools and (sweeps := lending.lendable(pool.sweeps, libraries)):
                    pools[key] = self.pool_of(sweeps, pool.place)

    def gpu(self, name: str) -> Gpu:
        return self.gpus.get(name) or Gpu.named(name)

    @property
    def host_cpus(self) -> list[str]:
        return sorted({place.device for place in self.host_pools})

    def paces(self, place: Place) -> Mapping[str, float]:
        """How long each run's host took for the same work, against the machine that is assumed."""
        pools = self.host_pools[place].values()
        return self.remember(("paces", place), lambda: paces.find(p.by_sweep for p in pools))

    def host_cpus_of(self, engine: str) -> list[str]:
        return sorted({place.device for place in self.host_pools if place.engine == engine})

    def versions(self, engine: str, gpu: str) -> tuple[str, ...]:
        """The measured versions of an engine: the best known on this GPU first, then elsewhere."""
        here: Counter[str] = Counter()
        anywhere: Counter[str] = Counter()
        for place, pools in self.gpu_pools.items():
            if place.engine == engine:
                anywhere[place.engine_version] += len(pools)
                here[place.engine_version] += len(pools) * (place.device == gpu)
        return tuple(sorted(anywhere, key=lambda each: (-here[each], -anywhere[each])))

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, kept for as long as this revision lasts. Two threads may both call it."""
        value = self._remembered.get(key)
        if value is None:
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            value = self._remembered[key] = make()
        return value

    def without(self, unwanted: Callable[[Sweep], bool]) -> "Snapshot":
        kept = [sweep for sweep in self.sweeps if not unwanted(sweep)]
        return Snapshot("", self.gpus.values(), kept, self._curated)


_latest: Snapshot | None = None


def current() -> Snapshot:
    """The database as it is now. One query while nothing has changed."""
    global _latest
    now, snapshot = revision(), _latest
    if snapshot is None or snapshot.revision != now:
        snapshot = _latest = _read(now)
    return snapshot


def _read(now: str) -> Snapshot:
    # Sweeps come first, so that whatever they refer to is there when it is read.
    sweeps = list(Sweep.objects.usable().defer("kernels").order_by("run__date", "id"))
    runs = Run.objects.select_related("gpu").in_bulk({sweep.run_id for sweep in sweeps})
    signatures = Signature.objects.in_bulk({sweep.signature_id for sweep in sweeps})
    sweeps = [sweep for sweep in sweeps if sweep.run_id in runs]
    for sweep in sweeps:
        sweep.run, sweep.signature = runs[sweep.run_id], signatures[sweep.signature_id]
    excluded = Measurement.objects.filter(excluded=True).values("sweep")
    curated = Sweep.objects.filter(Q(id__in=excluded) | Q(run__retired=True))
    return Snapshot(now, Gpu.objects.all(), sweeps, {*curated.values_list("signature", flat=True)})
