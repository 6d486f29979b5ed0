"""Which of the signatures that some configurations run have yet to be measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from profiling.costs import drafts, formats, shared_across_engines, snapshot, sustained_load
from profiling.costs.configuration import DEFAULT_LIMITS, Configuration
from profiling.costs.coverage import needed_limits, own_limits
from profiling.costs.engines import release
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import Operation, SignatureFields
from profiling.costs.reach import Reach
from profiling.costs.records import Gpu, Model, Place, Sweep
from profiling.costs.snapshot import Snapshot, covers
from profiling.costs.sourcing import find_origin
from profiling.costs.traces import find_trace


@dataclass
class Task:
    operation: Operation
    model: Model
    configuration: Configuration
    limits: dict[str, int]
    covered: dict[str, int] | None  # What is stored already; only the rest is measured.
    expected_seconds: float | None
    # Another engine has measured it with these. A host that has the same ones may skip it.
    unless_libraries: shared_across_engines.Libraries | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "signature": self.operation.signature.model_dump(),
            "model": self.model.name,
            "settings": self.configuration.settings,
            "recipe": self.operation.recipe,
            "limits": self.limits,
            "covered": self.covered,
        }


@dataclass
class Account:
    """Where each signature of one configuration comes from."""

    configuration: Configuration
    new: list[Task] = field(default_factory=list)
    reused: list[tuple[Operation, str]] = field(default_factory=list)  # With the model it is from.
    left_out: list[Operation] = field(default_factory=list)


@dataclass
class Plan:
    gpu: Gpu
    engine: str
    engine_version: str
    tasks: dict[str, Task] = field(default_factory=dict)  # By signature.
    accounts: list[Account] = field(default_factory=list)

    @property
    def expected_seconds(self) -> float | None:
        """From the times of like sweeps, without start-up. None until there are some."""
        known = [t.expected_seconds for t in self.tasks.values() if t.expected_seconds is not None]
        if not known:
            return None if self.tasks else 0.0
        return sum(known) / len(known) * len(self.tasks)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "dooly-plan",
            "version": formats.FORMAT_VERSION,
            "gpu": self.gpu.name,
            "device_names": self.gpu.device_names,
            "engine": self.engine,
            "engine_version": self.engine_version,
            "models": {task.model.name: task.model.config for task in self.tasks.values()},
            "tasks": [task.as_json() | _condition(task) for task in self.tasks.values()],
        }


def _condition(task: Task) -> dict[str, Any]:
    return {"unless_libraries": task.unless_libraries} if task.unless_libraries else {}


def on_one_gpu(operation: Operation) -> bool:
    return not operation.is_collective


def make_plan(
    configurations: Sequence[Configuration],
    limits: Mapping[str, int] = DEFAULT_LIMITS,
    *,
    fresh: bool = False,
    wanted: Callable[[Operation], bool] = on_one_gpu,
    also: Sequence[Operation] = (),
) -> Plan:
    """One task for each wanted signature that is not yet stored as far as `limits`.

    `also` holds any of the GPU's own that only some deployments need.
    """
    configurations = [model for each in configurations for model in each.models]
    traces = [find_trace(configuration) for configuration in configurations]
    targets = {
        f"{trace.engine} {trace.engine_version} on {configuration.gpu}"
        for configuration, trace in zip(configurations, traces, strict=True)
    }
    if len(targets) > 1:
        raise CannotAnswer(f"One plan cannot hold both {' and '.join(sorted(targets))}.")
    known = snapshot.current()
    plan = Plan(known.gpu(configurations[0].gpu), traces[0].engine, traces[0].engine_version)
    place = Place(plan.gpu.name, plan.engine, plan.engine_version)
    recorded = known.sweeps
    stored = {} if fresh else stored_sweeps(known, place)

    for configuration, trace in zip(configurations, traces, strict=True):
        account = Account(configuration)
        plan.accounts.append(account)
        for operation in drafts.to_measure(trace, configuration, plan.gpu, known.store):
            signature = operation.signature
            needed = needed_limits(signature, trace, limits)
            sweeps, planned = stored.get(signature.id), plan.tasks.get(signature.id)
            shared = (
                [] if fresh or sweeps else _of_other_engines(known, place, signature.id, needed)
            )
            reached = reach_of(known, place, sweeps or [])
            if sweeps and not reached.lacks(needed):
                account.reused.append((operation, sweeps[0].profiled_for))
            elif shared and place in known.gpu_pools:
                engine = release(shared[0].run.engine, shared[0].run.engine_version)
                account.reused.append((operation, f"{shared[0].profiled_for} with {engine}"))
            elif planned and covers(planned.limits, needed):
                account.reused.append((operation, planned.model.name))
            elif wanted(operation):
                # This may replace a shorter task, whose model cannot run the longer context.
                own = own_limits(trace, limits)
                seconds = _typical_seconds(signature, recorded)
                task = Task(
                    operation, trace.model, configuration, own, reached.covered(own), seconds
                )
                task.unless_libraries = shared_across_engines.libraries_of(
                    sweep.run for sweep in shared
                )
                plan.tasks[signature.id] = task
                account.new.append(task)
            else:
                account.left_out.append(operation)

    for load in (sustained_load.OPERATION, *also):
        is_of_host = load.recipe["kind"] == "host"  # What ships is then of another machine.
        sweeps = known.sweeps_of(load.signature.id, plan.gpu)
        sources = {sweep.run.source for sweep in sweeps if not (is_of_host and sweep.shipped)}
        is_stored = not fresh and formats.MEASURED in sources
        if plan.gpu.compute_capability > 0 and not is_stored and wanted(load):
            seconds = _typical_seconds(load.signature, recorded)
            own = own_limits(traces[0], limits)
            task = Task(load, traces[0].model, configurations[0], own, None, seconds)
            plan.tasks[load.signature.id] = task
            plan.accounts[0].new.append(task)
    return plan


def stored_sweeps(known: Snapshot, place: Place, after: int = 0) -> dict[str, list[Sweep]]:
    """By signature, the usable measured sweeps on this GPU whose ids are above `after`."""
    stored: dict[str, list[Sweep]] = {}
    for sweep in known.sweeps:
        if _place_of(sweep) == place and sweep.id > after and sweep.run.source == formats.MEASURED:
            stored.setdefault(sweep.signature_id, []).append(sweep)
    return stored


def _place_of(sweep: Sweep) -> Place:
    return Place(sweep.run.gpu.name, sweep.run.engine, sweep.run.engine_version)


def reach_of(known: Snapshot, place: Place, sweeps: list[Sweep]) -> Reach:
    """Of the points in use. For a host cost, on the CPU that predictions take it from."""
    if not sweeps:
        return Reach({})
    if sweeps[0].signature.axis != "host":
        return known.pool_of(sweeps, _place_of(sweeps[0])).in_use
    origin = find_origin(known, sweeps[0].subject, place)
    return origin.pool.in_use if origin and origin.pool else Reach({})


def _of_other_engines(
    known: Snapshot, place: Place, key: str, needed: Mapping[str, int]
) -> list[Sweep]:
    """Another engine's sweeps that serve this one or, if it has never run here, that may."""
    if place in known.gpu_pools:
        offers = [pool.sweeps] if (pool := known.gpu_pools[place].get(key)) else []
    else:
        offers = [
            shared_across_engines.usable(
                pool.sweeps, shared_across_engines.libraries_of([pool.sweeps[-1].run])
            )
            for other, pools in known.gpu_pools.items()
            if other.device == place.device and (pool := pools.get(key))
        ]
    offers = [[s for s in each if s.run.source == formats.MEASURED] for each in offers]
    enough = (each for each in offers if each and not reach_of(known, place, each).lacks(needed))
    return next(enough, [])


def _typical_seconds(signature: SignatureFields, recorded: Sequence[Sweep]) -> float | None:
    """The median time of the recorded sweeps that are most like this one."""

    def likeness(sweep: Sweep) -> tuple[bool, ...]:
        other, backend = sweep.signature, "attention_backend"
        same_backend = other.attrs.get(backend) == signature.attrs.get(backend)
        same_way = other.attrs.get("compiled") == signature.attrs.get("compiled")
        return other.op == signature.op, same_backend, same_way, other.dims == signature.dims

    like = [(likeness(s), s.gpu_seconds) for s in recorded if s.signature.axis == signature.axis]
    if not like:
        return None
    best = max(like)[0]
    return median(seconds for each, seconds in like if each == best)
