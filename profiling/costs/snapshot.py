"""What a store holds at one revision, in memory, with everything worked out from it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import geometric_mean, median
from typing import Any, TypeVar

from profiling.costs import host_speed, shared_across_engines
from profiling.costs.errors import CannotAnswer, unknown_gpu
from profiling.costs.fits import Point
from profiling.costs.formats import MEASURED, SOURCES, Subject
from profiling.costs.implied_work import with_work
from profiling.costs.reach import Reach, remaining
from profiling.costs.records import Gpu, Place, Run, Sweep
from profiling.costs.store import Store
from profiling.costs.stores import default_store
from profiling.costs.tables.grids import Tables

T = TypeVar("T")

MAX_REMEMBERED = 20_000


@dataclass(eq=False)
class Pool:
    """The usable sweeps of one signature in one place, oldest first."""

    subject: Subject
    place: Place
    store: Store
    sweeps: list[Sweep]
    host_factors: Callable[[], Mapping[str, float]]  # Of the hosts in this place.
    curated: list[Sweep]  # Of this signature, anywhere: those with points that are not in use.

    @cached_property
    def by_sweep(self) -> host_speed.BySweep:
        """The points as they were measured."""
        found = self.store.points(self.sweeps)
        if not found:
            raise CannotAnswer("The latency database changed during this request. Ask again.")
        return found

    @cached_property
    def points(self) -> list[Point]:
        if self.subject.signature.axis == "host":
            return host_speed.pooled(self.by_sweep, self.host_factors())
        return [point for points in self.by_sweep.values() for point in points]

    @cached_property
    def in_use(self) -> Reach:
        """The reach of the points in use. Only curation makes it read them."""
        if not self.curated:
            return Reach(reach(self.sweeps))
        here = [sweep for sweep in self.curated if sweep.place == self.place]
        used, unused = (
            [point["at"] for points in by_sweep.values() for point in points]
            for by_sweep in (self.by_sweep, self.store.points(here, in_use=False))
        )
        return remaining(self.subject.signature.axis, reach(self.sweeps), used, unused)

    @property
    def source(self) -> str:
        return max((sweep.run.source for sweep in self.sweeps), key=SOURCES.index)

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
        self, store: Store, revision: str, sweeps: Iterable[Sweep], tables: Tables | None = None
    ) -> None:
        self.tables = store.tables() if tables is None else tables
        self.store, self.revision, self._every = store, revision, list(sweeps)
        self.gpus = {gpu.name: gpu for gpu in store.gpus()}
        self.sweeps = [sweep for sweep in self._every if sweep.is_usable]
        self.gpu_pools: dict[Place, dict[str, Pool]] = {}
        self.host_pools: dict[Place, dict[str, Pool]] = {}
        self.runs: dict[Place, set[Run]] = defaultdict(set)
        self._remembered: dict[Hashable, Any] = {}
        self._curated: dict[str, list[Sweep]] = defaultdict(list)
        for sweep in (sweep for sweep in self._every if sweep.is_curated):
            self._curated[sweep.signature_id].append(sweep)
        grouped: dict[tuple[Place, str], list[Sweep]] = defaultdict(list)
        for sweep in self.sweeps:
            grouped[sweep.place, sweep.signature_id].append(sweep)
            self.runs[sweep.place].add(sweep.run)
        for (place, key), own in grouped.items():
            pools = self.host_pools if own[0].signature.axis == "host" else self.gpu_pools
            pools.setdefault(place, {})[key] = self.pool_of(own, place)
        self._share_across_engines()

    def pool_of(self, sweeps: list[Sweep], place: Place) -> Pool:
        """Of some of one signature's sweeps in this place. Measured ones displace imported ones."""
        kept = [sweep for sweep in sweeps if sweep.run.source == MEASURED] or sweeps
        curated = self._curated.get(kept[0].signature_id, [])
        return Pool(
            with_work(kept[0].subject),
            place,
            self.store,
            kept,
            partial(self.host_factors, place, kept[0].signature.op),
            curated,
        )

    def _share_across_engines(self) -> None:
        """Give each place what it lacks and may share. Such a pool keeps its own `place`."""
        own = {place: list(pools.values()) for place, pools in self.gpu_pools.items()}
        for place, pools in self.gpu_pools.items():
            libraries = shared_across_engines.libraries_of(self.runs[place])
            for pool in (p for other in own if other.device == place.device for p in own[other]):
                key = pool.sweeps[0].signature_id
                if key not in pools and (
                    sweeps := shared_across_engines.usable(pool.sweeps, libraries)
                ):
                    pools[key] = self.pool_of(sweeps, pool.place)

    def pools_of(self, engine: str) -> Iterator[Pool]:
        """On any GPU or host, and of any version."""
        for place, pools in (*self.gpu_pools.items(), *self.host_pools.items()):
            yield from pools.values() if place.engine == engine else ()

    def sweeps_of(self, signature_id: str, gpu: Gpu) -> list[Sweep]:
        """With any engine, for a signature that is plain torch."""
        return [s for s in self.sweeps if s.signature_id == signature_id and s.run.gpu == gpu]

    def gpu(self, name: str) -> Gpu:
        if name not in self.gpus:
            raise unknown_gpu(name, self.gpus)
        return self.gpus[name]

    def host_factors(self, place: Place, op: str = "") -> Mapping[str, float]:
        """Each run's time over that of the machine that is assumed: in one phase, or in all."""

        def find() -> Mapping[str, float]:
            pools = (
                p for p in self.host_pools[place].values() if op in ("", p.subject.signature.op)
            )
            expected = self.host_factors(place) if op else {}
            return host_speed.time_factors((pool.by_sweep for pool in pools), expected)

        return self.remember(("host_factors", place, op), find)

    def host_speed(self, place: Place) -> float | None:
        """That of the machine that is assumed, as those whose speed was tested imply.

        Those are the user's own with this CPU, or else all that ran the engine.
        """
        return self.remember(("host_speed", place), partial(self._implied_speed, place))

    def _implied_speed(self, place: Place) -> float | None:
        tests: dict[tuple[Place, str], list[float]] = defaultdict(list)
        tested = [s for s in self.sweeps if s.facts.get("host_speed")]
        tested = [s for s in tested if s.place in self.host_pools and s.place[1:] == place[1:]]
        for sweep in [s for s in tested if s.place == place and not s.shipped] or tested:
            tests[sweep.place, sweep.run.id].append(sweep.facts["host_speed"])
        implied = [
            median(speeds) * (ratio * self.host_factors(where)[run]) ** (1 / host_speed.SPEED_POWER)
            for (where, run), speeds in tests.items()
            if (ratio := 1 if where == place else self.host_ratio(where, place, ""))
        ]
        return geometric_mean(implied) if implied else None

    def host_ratio(self, place: Place, other: Place, op: str) -> float | None:
        """The hosts' time in one place over that in another: for that phase if both have it."""
        ours, theirs = self.host_pools[place], self.host_pools[other]
        both = [(ours[key], theirs[key]) for key in ours if key in theirs]
        alike = [pair for pair in both if pair[0].subject.signature.op == op] or both
        pairs = ((own.points, other.points) for own, other in alike)
        return self.remember(("host_ratio", place, other, op), lambda: host_speed.ratio(pairs))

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

    def without(
        self, unwanted: Callable[[Sweep], bool], tables_of: Iterable[str] = ()
    ) -> "Snapshot":
        """Without some sweeps, and without the tables of these GPUs."""
        tables = {name: self.tables[name] for name in self.tables.keys() - tables_of}
        return Snapshot(self.store, "", (s for s in self._every if not unwanted(s)), tables)


def current(store: Store | None = None) -> Snapshot:
    """The store as it is now. It asks only for the revision while nothing has changed."""
    store = store or default_store()
    now, snapshot = store.revision(), store.latest_snapshot
    if snapshot is None or snapshot.revision != now:
        snapshot = store.latest_snapshot = Snapshot(store, now, store.sweeps())
    return snapshot
