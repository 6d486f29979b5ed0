"""Makes a bundle of the whole latency database."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.forms import model_to_dict
from django.utils import timezone

from profiling.latency import formats, snapshot
from profiling.latency.configuration import Configuration
from profiling.latency.coverage import availability, coverage_of
from profiling.latency.curation.models import Change
from profiling.latency.engines import ENGINES, VLLM
from profiling.latency.exchange import bundle
from profiling.latency.models import Gpu, Run, ServedModel, Sweep, Trace
from profiling.latency.sourcing import IMPORTED, MEASURED, Origin


def measured_configurations() -> Iterator[Configuration]:
    """Every stored trace, on each GPU and attention backend for which nothing is estimated."""
    gpus = sorted({place.device for place in snapshot.current().gpu_pools})
    for trace in Trace.objects.defer("operations").select_related("model"):
        for gpu in gpus:
            for backend in ENGINES.get(trace.engine, VLLM).backends:
                configuration = trace.configuration(gpu, attention_backend=backend)
                if availability(configuration).status in (MEASURED, IMPORTED):
                    yield configuration


def pack(configurations: Sequence[Configuration]) -> bundle.Bundle:
    """All that is stored, and the costs of these configurations ready for use."""
    costs: dict[tuple[str | None, ...], tuple[int, bundle.Cost]] = {}
    resolved = []
    for configuration in dict.fromkeys(configurations):
        coverage, calls = coverage_of(configuration), []
        version = coverage.trace.engine_version
        for operation, origin in coverage.parts():
            key = origin.id, configuration.gpu, configuration.engine, version, origin.host_cpu
            if key not in costs:
                costs[key] = len(costs), _cost(origin)
            calls.append(
                bundle.Call(cost=costs[key][0], stage=operation.stage, calls=operation.calls)
            )
        cpus = dict.fromkeys(filter(None, (part.origin.host_cpu for part in coverage.parts())))
        resolved.append(
            bundle.Configuration(
                settings={"model": configuration.model, "gpu": configuration.gpu}
                | configuration.settings,
                operations=calls,
                engine_version=version,
                host_cpu=" and ".join(cpus),
            )
        )
    traced = ServedModel.objects.exclude(traces=None)
    runs = Run.objects.prefetch_related("gpu", "sweeps__signature", "sweeps__measurements")
    return bundle.Bundle(
        created=timezone.now(),
        gpus=[model_to_dict(gpu, exclude=["id"]) for gpu in Gpu.objects.all()],
        models=[_model(model) for model in traced.prefetch_related("traces")],
        runs=[_run(run) for run in runs],
        history=[_change(change) for change in Change.objects.prefetch_related("signatures")],
        costs=[cost for _, cost in costs.values()],
        configurations=resolved,
    )


def _fields(row: Any, kind: type[formats.Record], **given: Any) -> dict[str, Any]:
    """The fields of a record, from the row's attributes of the same names unless given."""
    return {name: getattr(row, name) for name in kind.model_fields if name not in given} | given


def _cost(origin: Origin) -> bundle.Cost:
    return bundle.Cost.model_validate(
        {
            "signature": origin.subject.signature,
            "work": origin.subject.work,
            "source": origin.source,
            "points": origin.evidence.points,
            "limits": origin.evidence.limits,
            "facts": origin.facts,
        }
    )


def _model(model: ServedModel) -> bundle.Model:
    traces = [
        _fields(trace, formats.TraceRecord, memory=_fields(trace, formats.Memory))
        for trace in model.traces.all()
    ]
    return bundle.Model(**_fields(model, bundle.Model, traces=traces))


def _run(run: Run) -> bundle.Run:
    given = {"run": run.id, "gpu": run.gpu.name, "provenance": _fields(run, formats.Provenance)}
    sweeps = [_sweep(sweep) for sweep in run.sweeps.all()]
    return bundle.Run(**_fields(run, bundle.Run, sweeps=sweeps, **given))


def _sweep(sweep: Sweep) -> bundle.Sweep:
    points = sweep.measurements.all()
    given = {
        "signature": sweep.signature.subject.signature,
        "model": sweep.profiled_for,
        "points": [_fields(point, formats.Point) for point in points],
        "excluded": [place for place, point in enumerate(points) if point.excluded],
    }
    return bundle.Sweep(**_fields(sweep, bundle.Sweep, **given))


def _change(change: Change) -> bundle.Change:
    signatures = [signature.id for signature in change.signatures.all()]
    return bundle.Change(**_fields(change, bundle.Change, signatures=signatures))
