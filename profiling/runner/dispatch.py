"""Hands queued tasks to idle GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

from profiling.costs import formats, snapshot
from profiling.costs.collectives import gpus_needed
from profiling.costs.errors import CannotAnswer, TraceNeeded
from profiling.costs.records import Place
from profiling.costs.traces import find_trace
from profiling.latency import planner
from profiling.latency.models import Gpu
from profiling.runner import jobs
from profiling.runner.messages import Order, TraceOrder
from profiling.runner.models import Assignment, Host, Job, Task, locked, silence_limit

# Each assignment pays for starting the probe, but leaves nothing to a host that attaches later.
LARGEST_SHARE = 32


@dataclass(eq=False)
class Slot:
    """One GPU of a host that is online."""

    host: Host
    uuid: str
    device_name: str
    busy: bool
    other_use: str | None  # What else is using it, which would slow any timing.

    def suits(self, job: Job, gpu: Gpu) -> bool:
        is_that_gpu = self.device_name in gpu.device_names
        is_posing = self.device_name == "CPU" and gpu.compute_capability > 0
        version = self.host.engines.get(job.config["engine"])
        return is_that_gpu and not is_posing and version == job.engine_version

    def can_trace_for(self, job: Job) -> bool:
        version = self.host.engines.get(job.config["engine"])
        return bool(version) and job.configuration.engine_version in ("", version)

    def has_gpus_for(self, task: Task) -> bool:
        alike = [gpu for gpu in self.host.gpus if gpu["name"] == self.device_name]
        return gpus_needed(task.spec) <= sum(not gpu["warning"] for gpu in alike)


def slots() -> list[Slot]:
    running = list(Assignment.objects.filter(ended=None))
    taken = {(each.host_id, each.gpu_uuid) for each in running}
    taken_whole = {each.host_id for each in running if each.whole_host}
    return [
        Slot(host, gpu["uuid"], gpu["name"], busy or bool(gpu["assignment"]), gpu["warning"])
        for host in Host.objects.online()
        for gpu in host.gpus
        for busy in [host.id in taken_whole or (host.id, gpu["uuid"]) in taken]
    ]


def release_silent() -> None:
    """Take back the work of a host that was killed, or whose order or last report was lost."""
    silent = Assignment.objects.filter(ended=None, last_heard__lt=silence_limit())
    if not silent.exists():
        return
    with locked():
        for assignment in silent:
            jobs.release(assignment, f"Nothing more was heard from {assignment.host_name}.")


def assign() -> list[tuple[Host, Order]]:
    """The orders to send, the oldest job's first."""
    waiting = Job.objects.filter(tasks__status=Task.Status.QUEUED).distinct().order_by("id")
    if not waiting.exists() or all(slot.busy for slot in slots()):
        return []
    orders: list[tuple[Host, Order]] = []
    with locked():
        every = slots()
        for job in waiting:
            queued = list(job.tasks.filter(status=Task.Status.QUEUED))
            hand_out = _measure if queued[0].signature else _trace
            try:
                orders += hand_out(job, queued, every)
            except CannotAnswer as error:  # Its model or GPU has been deleted, say.
                for task in queued:
                    task.set_status(Task.Status.FAILED, error=str(error))
            if any(task.status != Task.Status.QUEUED for task in queued):
                jobs.update_status(job)
    return orders


def _trace(job: Job, queued: list[Task], every: list[Slot]) -> Iterator[tuple[Host, Order]]:
    """A trace needs the engine but no GPU, so any host will do."""
    try:
        find_trace(job.configuration, elsewhere=True)
    except TraceNeeded:
        gpu = Gpu.named(job.config["gpu"])
        able = [s for s in every if not s.busy and s.can_trace_for(job)]
        if able:
            engine = job.config["engine"]
            usual = snapshot.current().versions(engine, gpu.name)[:1]
            slot = max(
                able,
                key=lambda s: (s.device_name in gpu.device_names, s.host.engines[engine] in usual),
            )
            yield _order(job, slot, queued, trace=TraceOrder(**queued[0].spec))
    else:
        jobs.plan(job)
        queued[0].set_status(Task.Status.REUSED)


def _measure(job: Job, queued: list[Task], every: list[Slot]) -> Iterator[tuple[Host, Order]]:
    gpu = Gpu.named(job.config["gpu"])
    suitable = [slot for slot in every if slot.suits(job, gpu) and not slot.other_use]
    if all(slot.busy for slot in suitable):
        return
    elsewhere = running_signatures(job)
    ready = _still_lacking(job, [task for task in queued if task.signature not in elsewhere])
    size = min(ceil(sum(not _takes_host(task) for task in ready) / len(suitable)), LARGEST_SHARE)
    for slot in suitable:
        if slot.busy:
            continue
        able = [task for task in ready if task.backend in ("", *slot.host.backends)]
        able = [task for task in able if slot.has_gpus_for(task)]
        neighbours = [each for each in every if each.host == slot.host]
        timed_on_host = [task for task in able if _takes_host(task)]
        share = [task for task in able if task not in timed_on_host][:size]
        whole = bool(timed_on_host) and not any(each.busy for each in neighbours)
        if whole:
            share += timed_on_host
            for each in neighbours:
                each.busy = True
        if share:
            ready = [task for task in ready if task not in share]
            plan = planner.Plan(gpu.record, job.config["engine"], job.engine_version).as_json()
            model = find_trace(job.configuration).model
            plan |= {"models": {model.name: model.config}, "tasks": [task.spec for task in share]}
            yield _order(job, slot, share, whole_host=whole, plan=plan)


def _takes_host(task: Task) -> bool:
    """Host costs need a machine that does nothing else, and collectives several of its GPUs."""
    return task.spec["signature"]["axis"] == "host" or gpus_needed(task.spec) > 1


def running_signatures(job: Job) -> set[str]:
    """What any job is measuring now, for this job's GPU and engine."""
    running = Task.objects.filter(
        status=Task.Status.RUNNING,
        job__config__gpu=job.config["gpu"],
        job__config__engine=job.config["engine"],
        job__engine_version=job.engine_version,
    )
    return set(running.values_list("signature", flat=True))


def _still_lacking(job: Job, tasks: list[Task]) -> list[Task]:
    """Another job may have measured all or part of a task since it was planned."""
    known = snapshot.current()
    place = Place(job.config["gpu"], job.config["engine"], job.engine_version)
    stored = planner.stored_sweeps(known, place, job.after_sweep)
    for task in tasks:
        limits, sweeps = task.spec["limits"], stored.get(task.signature, [])
        reached = planner.reach_of(known, place, sweeps)
        task.spec["covered"] = reached.covered(limits)
        needed = formats.AXIS_LIMITS[task.spec["signature"]["axis"]]
        if sweeps and not reached.lacks({name: limits[name] for name in needed}):
            task.set_status(Task.Status.REUSED)
    return [task for task in tasks if task.status == Task.Status.QUEUED]


def _order(
    job: Job, slot: Slot, tasks: list[Task], whole_host: bool = False, **work: Any
) -> tuple[Host, Order]:
    assignment = job.assignments.create(host=slot.host, gpu_uuid=slot.uuid, whole_host=whole_host)
    for task in tasks:
        task.set_status(Task.Status.RUNNING, assignment=assignment)
    slot.busy = True
    job.write(f"Tasks sent to the {slot.device_name} of {slot.host}: {len(tasks)}.")
    order = Order(assignment=assignment.id, session=slot.host.session, gpu=slot.uuid, **work)
    return slot.host, order
