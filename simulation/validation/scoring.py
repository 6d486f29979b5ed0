"""The score: absolute percentage errors of p50, p90 and p99, averaged, then averaged over runs."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from profiling.costs.formats import SOURCES
from simulation.bands import PERCENTILES, BandSizes
from simulation.colocation import Colocation
from simulation.core.workload import Workload
from simulation.deployment import resolve
from simulation.effort import ensure_traces
from simulation.inputs import BadInput
from simulation.memory_split import refuse_unmodelled
from simulation.predict import predict
from simulation.prediction import Prediction
from simulation.traffic.traffic import Floats
from simulation.validation import coverage, ranking, step_kinds
from simulation.validation.formats import Json
from simulation.validation.recordings import RecordedRun, Recording
from simulation.validation.replay import replay

METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
REPEAT = "-again"  # A run so named shows the engine's own noise, and is not scored.


def percentiles(samples: Floats) -> dict[str, float]:
    values = np.percentile(samples, list(PERCENTILES.values())).tolist()
    return dict(zip(PERCENTILES, values, strict=True))


def score(predicted: Mapping[str, float], measured: Mapping[str, float]) -> float:
    return fmean(abs(predicted[name] / measured[name] - 1) for name in PERCENTILES)


def mean_scores(scored: Sequence[Json]) -> dict[str, float | None]:
    """Over runs or over recordings. None for a metric that none of them has."""
    return {m: _mean(each["score"][m] for each in scored) for m in METRICS}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summarise(recordings: Sequence[Json], sized: BandSizes) -> Json:
    """What the results of `validate` say together."""
    groups = dict.fromkeys(each["group"] for each in recordings if each["group"])
    return {
        "score": mean_scores(recordings),
        "groups": {
            group: mean_scores([each for each in recordings if each["group"] == group])
            for group in groups
        },
        "coverage": coverage.within(list(coverage.misses(recordings)), sized),
        "rankings": list(ranking.rankings(recordings)),
        "engine_picks": list(ranking.engine_picks(recordings)),
        "recordings": recordings,
    }


def validate(recording: Recording) -> Json:
    """Predict each run from its configuration and its requests alone, and compare."""
    runs, repeats, steps = [], [], []
    for own, name, prediction in _predictions(recording):
        run, deployment = own.runs[name], prediction.deployment
        if own is recording:
            started = deployment
        if rejected := prediction.metrics["rejected"]:
            raise BadInput(
                f"The engine served {rejected:,} requests of {name} that Dooly rejects as too long "
                f"({deployment.length_limit})."
            )
        # A step's recorded time on a shared GPU includes the others' turns.
        steps += (timed := [] if recording.others else replay(run, deployment))
        title = f"{name} of {own.config.model}" if recording.others else name
        if name.endswith(REPEAT) and (first := own.runs.get(name.removesuffix(REPEAT))):
            repeats.append({"name": title, **_compare(run.samples, first)})
        else:
            found: Json = _run(run, prediction) | {"steps": step_kinds.split(timed)}
            found["digest"] += "-shared" * bool(recording.others)  # It is like no run alone.
            runs.append({"name": title, **found})
    blocks, observed = started.settings.num_gpu_blocks, recording.num_gpu_blocks
    return {
        "name": recording.name,
        "group": recording.group,
        "machine": recording.machine,
        "config": started.config.model_dump(mode="json") | {"neighbours": None},  # A run's own.
        "source": max((run["source"] for run in runs), key=SOURCES.index),
        "score": mean_scores(runs),
        "rerun_score": mean_scores(repeats),
        "num_gpu_blocks": {
            "predicted": blocks,
            "observed": observed,
            "error": blocks / observed - 1 if observed else None,
        },
        "runs": runs,
        "steps": step_kinds.split(steps),
    }


def _predictions(recording: Recording) -> Iterator[tuple[Recording, str, Prediction]]:
    """For each run, of each engine on the GPU."""
    every = recording, *recording.others
    ensure_traces(configs := [each.config for each in every])
    if recording.others:
        refuse_unmodelled(configs)
    for name in recording.runs:
        workloads = [each.runs[name].workload for each in every]
        loads = [{"neighbours": each.runs[name].neighbours} for each in every]
        configs = [each.model_copy(update=load) for each, load in zip(configs, loads, strict=True)]
        if recording.others:
            found = Colocation.of([*map(resolve, configs)]).predict(workloads)
        else:
            found = [predict(configs[0], workloads[0])]
        yield from ((own, name, each) for own, each in zip(every, found, strict=True))


def _run(run: RecordedRun, prediction: Prediction) -> Json:
    result = prediction.result
    # A client in the front end's own process starts its clock when it gets to submit.
    in_process = prediction.deployment.config.front_end == "engine"
    samples = {
        "ttft_ms": result.ttft_from_sent_ms if in_process else result.ttft_ms,
        "tpot_ms": result.tpot_ms[result.output_tokens > 1],
    }
    cached = {"measured": run.cached_tokens, "predicted": int(result.cached_tokens.sum())}
    return {
        "requests": len(run.workload),
        **({} if run.cached_tokens is None else {"cached_tokens": cached}),
        **({"neighbours": run.neighbours.as_json()} if run.neighbours else {}),
        "digest": _digest(run.workload),
        "source": prediction.report.source,
        **_compare(samples, run),
        "error_band": prediction.metrics["error_band"],
        "uncertainty": {m: each._asdict() for m, each in prediction.uncertainties.items()},
    }


def _digest(workload: Workload) -> str:
    """The same for two runs with the same lengths and gaps, in whichever order."""
    arrival_us = np.rint((workload.arrival_s - workload.arrival_s.min()) * 1e6)
    columns = workload.input_tokens, workload.output_tokens, arrival_us * (not workload.concurrency)
    data = b"".join(np.sort(column).tobytes() for column in (*columns, workload.prefix_tokens))
    return hashlib.sha256(data + str(workload.concurrency).encode()).hexdigest()[:12]


def _compare(samples: Mapping[str, Floats], run: RecordedRun) -> Json:
    metrics = [m for m in METRICS if samples[m].size and run.samples[m].size]
    measured = {m: percentiles(run.samples[m]) for m in metrics}
    measured = {m: values for m, values in measured.items() if values["p50"] > 0}
    predicted = {m: percentiles(samples[m]) for m in measured}
    scores = {m: score(predicted[m], measured[m]) if m in measured else None for m in METRICS}
    return {"measured": measured, "predicted": predicted, "score": scores}
