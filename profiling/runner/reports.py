"""Checks and applies what a host reports. Applying a report twice changes nothing."""

from uuid import UUID

from django.db import DataError, transaction
from django.utils import timezone

from profiling.costs import formats
from profiling.costs.errors import BadData, CannotAnswer
from profiling.costs.formats import Failed, Header, Measured, SignatureFields
from profiling.latency import tracing
from profiling.latency.curation.changes import set_retired
from profiling.latency.models import Run, ServedModel
from profiling.latency.results import Importer
from profiling.runner import jobs
from profiling.runner.messages import Ended, Heartbeat, Log, Report, Result
from profiling.runner.models import Assignment, Host, Task, locked, printable

LONGEST_ERROR = 2000


def apply(report: Report) -> list[UUID]:
    """Returns the assignments that the host must be told to stop."""
    with locked():
        if isinstance(report, Heartbeat):
            return _heartbeat(report)
        assignment = Assignment.objects.filter(id=report.assignment, ended=None).first()
        if assignment is None:
            return []
        assignment.last_heard = timezone.now()
        match report:
            case Result():
                _result(assignment, report)
            case Log() if report.number > assignment.last_log:
                assignment.last_log = report.number
                assignment.job.write(report.text, assignment.host_name)
            case Ended():
                _ended(assignment, report)
        assignment.save()
    return []


def _heartbeat(beat: Heartbeat) -> list[UUID]:
    restarted = Host.objects.filter(id=beat.host).exclude(session=beat.session).exists()
    facts = beat.model_dump(mode="json", exclude={"version", "kind", "host", "leaving"})
    facts |= {"last_seen": timezone.now(), "has_left": beat.leaving}
    host, _ = Host.objects.update_or_create(id=beat.host, defaults=facts)
    given = host.assignments.filter(ended=None)
    if restarted or beat.leaving:
        reason = f"The worker on {host} {'was stopped' if beat.leaving else 'started again'}."
        for assignment in given.all():
            jobs.release(assignment, reason, counts=not beat.leaving)
    held = {gpu.assignment for gpu in beat.gpus if gpu.assignment}
    given.filter(id__in=held).update(last_heard=timezone.now())
    return list(held - set(given.values_list("id", flat=True)))


def _result(assignment: Assignment, report: Result) -> None:
    job = assignment.job
    try:
        signature = formats.parse(SignatureFields, report.line.get("signature"))
    except BadData as error:
        job.write(f"Dropped a result from {assignment.host_name}. Its signature: {error}")
        return
    task = assignment.tasks.filter(signature=signature.id, status=Task.Status.RUNNING).first()
    if task is None:
        return
    try:
        outcome = _store(task, report)
    except (BadData, DataError, UnicodeError) as error:
        _fail(task, f"The result from {assignment.host_name} was refused: {error}")
    else:
        if isinstance(outcome, Measured):
            task.set_status(Task.Status.DONE, points=len(outcome.points))
        else:
            _fail(task, outcome.error)
    jobs.update_status(job)


@transaction.atomic
def _store(task: Task, report: Result) -> Measured | Failed:
    if report.line.get("type") == "failed":
        return formats.parse(Failed, report.line)
    header = formats.parse_versioned(Header, "dooly-results", report.header)
    job, importer = task.job, Importer()
    asked = job.config["gpu"], job.config["engine"], job.engine_version
    if (header.gpu, header.engine, header.engine_version) != asked:
        raise BadData(f"it is for {header.engine} {header.engine_version} on {header.gpu}")
    importer.add(report.header)
    if not isinstance(measured := importer.add(report.line), Measured):
        raise BadData("it is not a measurement")
    return measured


def _fail(task: Task, error: str) -> None:
    task.set_status(Task.Status.FAILED, error=printable(error)[:LONGEST_ERROR])


def _ended(assignment: Assignment, report: Ended) -> None:
    job, reason = assignment.job, printable(report.reason)[:LONGEST_ERROR]
    if report.warning:
        return _retire_contended(assignment, report)
    to_trace = assignment.tasks.filter(signature="", status=Task.Status.RUNNING).first()
    if to_trace and report.status in (0, 1):  # Any other status may be the machine's fault.
        _traced(to_trace, report.trace if report.status == 0 else None, reason)
        job.refresh_from_db()
        jobs.update_status(job)
    ending = f"The probe on {assignment.host_name} ended with status {report.status}: {reason}"
    jobs.release(assignment, ending)


def _retire_contended(assignment: Assignment, report: Ended) -> None:
    """Timings taken beside another process are too slow, so they are taken again."""
    job, cause = assignment.job, f"{assignment.host_name}: {report.warning}"
    if report.run:
        runs = Run.objects.filter(id=printable(report.run))
        set_retired(runs, True, who=assignment.host_name, why=cause)
        assignment.tasks.update(status=Task.Status.RUNNING, points=0, error="")
        warning = f"{cause} What was measured beside it is retired."
        job.warnings, job.error = list(dict.fromkeys([*job.warnings, warning])), ""
        job.finished = None
    jobs.release(assignment, cause, counts=bool(report.run))


def _traced(task: Task, output: str | None, reason: str) -> None:
    configuration = task.job.configuration
    try:
        model = ServedModel.serving(configuration.model)
        model.config = task.spec["config"]  # What was traced, which may since have changed.
        tracing.store_trace(model, configuration, output, reason)
        tracing.find_trace(configuration)  # Gives the engine's refusal, if that is what came.
        jobs.plan(task.job)
    except CannotAnswer as error:
        _fail(task, str(error))
    else:
        task.set_status(Task.Status.DONE)
