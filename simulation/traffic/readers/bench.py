"""The result file of `vllm bench serve`: its requests, and what it measured."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field

from simulation.inputs import causes_of, detail_of
from simulation.traffic import limits
from simulation.traffic.readers.outcome import BadFile, Reading, Skipped, printable
from simulation.traffic.synthetic import arrivals
from simulation.traffic.traffic import Integers, Traffic

FORMAT = "vllm-bench-serve"
METRICS = {"ttft_ms": "ttft_ms", "tpot_ms": "tpot_ms", "itl_ms": "itl_ms", "e2e_ms": "e2el_ms"}
STATISTICS = {"mean": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99"}
PER_REQUEST = ("input_lens", "output_lens", "ttfts", "itls", "start_times", "errors")
STEADY = 1000.0  # as a burstiness: the gaps are all but equal

Floats = NDArray[np.float64]
Column = Field(max_length=limits.MAX_REQUESTS, fail_fast=True)
Total = Annotated[int, Field(ge=0, le=limits.MAX_TOKENS * limits.MAX_REQUESTS)]
NoneIfInfinite = BeforeValidator(lambda value: None if value in ("inf", float("inf")) else value)


class _File(pydantic.BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    model_id: str | None = None
    request_rate: Annotated[limits.Rate | None, NoneIfInfinite] = None
    burstiness: Annotated[limits.Burstiness | None, NoneIfInfinite] = 1.0
    max_concurrency: limits.Count | None = None
    ramp_up_strategy: str | None = None
    duration: limits.Seconds = 0
    completed: Annotated[int, Field(ge=0, le=limits.MAX_REQUESTS)] = 0
    failed: Annotated[int, Field(ge=0, le=limits.MAX_REQUESTS)] = 0
    total_input_tokens: Total = 0
    total_output_tokens: Total = 0
    input_lens: Annotated[list[limits.PrefixTokens], Column] = []
    output_lens: Annotated[list[limits.PrefixTokens], Column] = []
    ttfts: Annotated[list[limits.Seconds], Column] = []
    itls: Annotated[list[Annotated[list[limits.Seconds], Field(fail_fast=True)]], Column] = []
    start_times: Annotated[list[limits.Seconds], Column] = []
    errors: Annotated[list[str | None], Column] = []


@dataclass(kw_only=True, eq=False)
class BenchReading(Reading):
    """Also what each request of `traffic` measured, where the file has it."""

    ttft_ms: Floats | None = None
    itl_ms: list[Floats] | None = None  # the gaps between the chunks of each reply

    @property
    def e2e_ms(self) -> Floats | None:
        if self.ttft_ms is None or self.itl_ms is None:
            return None
        return self.ttft_ms + [gaps.sum() for gaps in self.itl_ms]

    def samples(self) -> dict[str, Floats]:
        if self.ttft_ms is None:
            return {}
        if self.itl_ms is None or (e2e_ms := self.e2e_ms) is None:
            return {"ttft_ms": self.ttft_ms}
        gaps = self.traffic.output_tokens - 1
        return {
            "ttft_ms": self.ttft_ms,
            "tpot_ms": (e2e_ms - self.ttft_ms)[gaps > 0] / gaps[gaps > 0],
            "itl_ms": np.concatenate(self.itl_ms),
            "e2e_ms": e2e_ms,
        }


def is_result(document: Any) -> bool:
    return isinstance(document, dict) and (
        document.keys() >= {"completed", "total_input_tokens", "total_output_tokens"}
        or document.keys() >= {"input_lens", "output_lens", "ttfts"}
    )


def read_result(document: dict[str, Any], seed: int = 0) -> BenchReading:
    try:
        file = _File.model_validate(document)
    except pydantic.ValidationError as error:
        raise BadFile(f"In this benchmark result, {detail_of(causes_of(error))}") from error
    reading = _each_request(file) if file.input_lens else _from_totals(file)
    _set_pace(reading, file, seed)
    samples = reading.samples()
    reading.measured = {"model": printable(file.model_id or "", 300) or None} | {
        metric: _statistics(samples.get(metric), document, name) for metric, name in METRICS.items()
    }
    return reading


def _each_request(file: _File) -> BenchReading:
    size = len(file.input_lens)
    for name in PER_REQUEST:
        if (count := len(getattr(file, name))) != size and (count or name == "output_lens"):
            raise BadFile(f"The result has {size:,} input_lens but {count:,} {name}.")
    inputs, outputs = np.array(file.input_lens), np.array(file.output_lens)
    failed = (inputs == 0) | (outputs == 0)
    failed |= np.array(file.ttfts or 1) == 0
    failed |= np.array([bool(error) for error in file.errors] or False)
    if failed.all():
        raise BadFile("Every request of this benchmark failed.")
    skipped = Skipped()
    skipped.place = "item"
    skipped.add("a failed request", np.flatnonzero(failed) + 1)

    kept, arrival_us = np.flatnonzero(~failed), None
    if file.start_times:
        starts = np.array(file.start_times)
        kept = kept[starts[kept].argsort(kind="stable")]
        arrival_us = _microseconds(starts[kept] - starts[kept[0]])
    return BenchReading(
        format=FORMAT,
        traffic=Traffic(inputs[kept], outputs[kept], arrival_us),
        skipped=skipped,
        ttft_ms=np.array(file.ttfts)[kept] * 1e3 if file.ttfts else None,
        itl_ms=[np.array(file.itls[index]) * 1e3 for index in kept] if file.itls else None,
    )


def _from_totals(file: _File) -> BenchReading:
    size, totals = file.completed, (file.total_input_tokens, file.total_output_tokens)
    if not size:
        raise BadFile("No request of this benchmark completed.")
    if not all(size <= total <= size * limits.MAX_TOKENS for total in totals):
        raise BadFile(f"The result's token totals do not fit its {size:,} completed requests.")
    inputs, outputs = (total // size + (np.arange(size) < total % size) for total in totals)
    warnings = [
        "The result holds only totals, so every request was given the mean lengths. "
        "Run the benchmark with --save-detailed for the real ones."
    ]
    if file.failed:
        warnings.append(f"The benchmark's {file.failed:,} failed requests are left out.")
    return BenchReading(format=FORMAT, traffic=Traffic(inputs, outputs), warnings=warnings)


def _set_pace(reading: BenchReading, file: _File, seed: int) -> None:
    traffic, rate = reading.traffic, file.request_rate
    has_times = traffic.arrival_us is not None
    # With both a rate and a cap on concurrency, whichever is tighter sets the pace.
    capped = rate is None or (not has_times and len(traffic) < 0.9 * rate * file.duration)
    if file.max_concurrency and capped and not file.ramp_up_strategy:
        reading.concurrency = file.max_concurrency
    elif not has_times and not file.ramp_up_strategy:
        times = np.zeros(len(traffic))
        if rate:
            times = arrivals(len(traffic), rate, file.burstiness or STEADY, seed)
            reading.warnings.append(
                f"The result has no start times, so arrivals were drawn at its rate, {rate:g} a "
                "second. They are not the ones that it measured."
            )
        reading.traffic = replace(traffic, arrival_us=_microseconds(times))


def _microseconds(seconds: Floats) -> Integers:
    return np.rint(seconds * 1e6).astype(np.int64)


def _statistics(
    samples: Floats | None, document: dict[str, Any], name: str
) -> dict[str, float | None]:
    """From the samples if there are any, or else those that the file states."""
    if samples is not None and samples.size:
        values = [samples.mean(), *np.percentile(samples, [50, 90, 95, 99])]
        return dict(zip(STATISTICS, map(float, values), strict=True))
    stated = {ours: document.get(f"{theirs}_{name}") for ours, theirs in STATISTICS.items()}
    return {
        key: value if isinstance(value, int | float) and 0 < value < 1e13 else None
        for key, value in stated.items()
    }
