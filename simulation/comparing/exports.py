"""A comparison as files. Requests and steps are too many to store, so they are run again."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from dooly_web.errors import BadInput
from simulation.comparing.columns import Column, columns_of
from simulation.comparing.sampling import opening
from simulation.core.costs import MODES
from simulation.core.metrics import STATISTICS
from simulation.core.result import StepLog
from simulation.core.workload import Workload
from simulation.models import Comparison
from simulation.predict import REQUEST_COLUMNS, Prediction, predict, request_rows
from simulation.slo import METRICS

TRACE_EFFORT = 1_000_000
TRACE_STEPS = 30_000
SETTINGS = ("model", "gpu", "attention_backend", "tensor_parallel_size", "replicas", "front_end")
ENGINE = ("engine", "engine_version")
TOTALS = (
    *("source", "completed", "rejected", "preemptions", "overloaded", "requests_per_s"),
    *("output_tokens_per_s", "cost_per_hour", "cost_per_million_tokens", "meets_slo"),
)


def summary_csv(comparison: Comparison) -> Iterator[str]:
    latencies = [(metric, statistic) for metric in METRICS for statistic in STATISTICS]
    rows: list[Sequence[Any]] = [
        ["config", "label", *SETTINGS, *TOTALS, *map("_".join, latencies), "error", *ENGINE]
    ]
    for column in columns_of(comparison):
        figures = column.result | column.metrics
        row = [column.letter, column.label, *(column.result["config"][key] for key in SETTINGS)]
        row += [figures.get(key) for key in TOTALS]
        row += [figures.get(metric, {}).get(statistic) for metric, statistic in latencies]
        row += [figures.get("error", {}).get("detail"), *map(column.result["config"].get, ENGINE)]
        rows.append([*map(_inert, row)])
    return _csv(rows)


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def requests_csv(comparison: Comparison) -> Iterator[str]:
    workload = comparison.parsed_spec().workload.build()
    tables = []
    for column in filter(lambda column: column.metrics, columns_of(comparison)):
        prediction = _again(column, workload)
        tables.append((column.letter, prediction.result.arrival_s, prediction.request_times()))

    def rows() -> Iterator[Sequence[Any]]:
        yield ["config", "request", "arrival_s", "input_tokens", "output_tokens", *REQUEST_COLUMNS]
        for letter, arrivals, times in tables:
            given = zip(arrivals, workload.input_tokens, workload.output_tokens, strict=True)
            for index, (request, row) in enumerate(zip(given, request_rows(times), strict=True)):
                yield [letter, index, *request, *row.values()]

    return _csv(rows())


def _csv(rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    remaining = iter(rows)
    while batch := list(islice(remaining, 5000)):
        text = io.StringIO()
        csv.writer(text).writerows(batch)
        yield text.getvalue()


def results_json(comparison: Comparison) -> Iterator[str]:
    """The API's answer with the spec, and `requests` in each result."""
    workload = comparison.parsed_spec().workload.build()
    columns = columns_of(comparison)
    times = [_again(c, workload).request_times() if c.metrics else np.empty(0) for c in columns]
    head = comparison.as_json() | {"spec": comparison.spec}
    del head["results"]

    def parts() -> Iterator[str]:
        yield json.dumps(head)[:-1] + ', "results": ['
        for column in columns:
            yield ", " * bool(column.index) + json.dumps(column.result)[:-1] + ', "requests": ['
            rows, separator = request_rows(times[column.index]), ""
            while batch := list(islice(rows, 5000)):
                yield separator + json.dumps(batch)[1:-1]
                separator = ", "
            yield "]}"
        yield "]}"

    return parts()


def steps_json(comparison: Comparison) -> Iterator[str]:
    """The first steps of each configuration's first replica, in the format that Perfetto opens."""
    workload = comparison.parsed_spec().workload.build()
    events: list[dict[str, Any]] = []
    for column in filter(lambda column: column.metrics, columns_of(comparison)):
        start = opening(workload, column.config, TRACE_EFFORT)
        if len(start) == len(workload):
            prediction, until_s = _again(column, workload, log_steps=True), np.inf
        else:
            prediction = predict(column.config, start, log_steps=True)
            until_s = prediction.result.arrival_s.max()  # Later steps would lack later requests.
        for log in prediction.result.step_logs[:1]:
            events += _events(column, log, until_s)
    return iter([json.dumps({"displayTimeUnit": "ms", "traceEvents": events})])


def _events(column: Column, log: StepLog, until_s: float) -> Iterator[dict[str, Any]]:
    process = {"pid": column.index + 1}
    yield {"ph": "M", "name": "process_name", "args": {"name": column.name}, **process}
    tracks = (("Host", "scheduled_s", "launched_s"), ("GPU", "gpu_start_s", "gpu_end_s"))
    for thread, (name, _, _) in enumerate(tracks, 1):
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}, **process}
    steps = log.steps[: max(np.searchsorted(log.steps["scheduled_s"], until_s, "right"), 1)]
    for values in steps[:TRACE_STEPS].tolist():
        step = dict(zip(steps.dtype.names or (), values, strict=True))
        details = {key: step[key] for key in ("requests", "tokens", "waiting", "used_blocks")}
        details["graph"] = MODES[step["mode"]]
        name = "decode" if step["tokens"] == step["requests"] else "prefill"
        for thread, (_, start, end) in enumerate(tracks, 1):
            begins, ends = round(step[start] * 1e6), round(step[end] * 1e6)
            span = {"tid": thread, "ts": begins, "dur": ends - begins, "args": details}
            yield {"ph": "X", "name": name, **span, **process}


def _again(column: Column, workload: Workload, *, log_steps: bool = False) -> Prediction:
    prediction = predict(column.config, workload, log_steps=log_steps)
    for metric in REQUEST_COLUMNS:
        then, now = column.metrics[metric]["mean"], prediction.metrics[metric]["mean"]
        if not np.isclose(then or 0, now or 0, rtol=1e-9):
            raise BadInput(
                "The latency data has changed since this comparison ran, so its requests cannot "
                "be reproduced. Run it again, and export that."
            )
    return prediction


# By file name: the media type, and what writes it.
EXPORTS = {
    "summary.csv": ("text/csv; charset=utf-8", summary_csv),
    "requests.csv": ("text/csv; charset=utf-8", requests_csv),
    "results.json": ("application/json", results_json),
    "perfetto.json": ("application/json", steps_json),
}
