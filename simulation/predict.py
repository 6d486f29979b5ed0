"""A configuration and a workload in, a prediction out."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dooly_web.errors import BadInput
from profiling.latency.errors import CannotAnswer, TraceNeeded
from profiling.latency.tracing import ensure_trace, find_trace
from simulation import bands, diagnosis
from simulation.config import Config, EngineArgs
from simulation.core.costs import StepCosts
from simulation.core.metrics import summarize
from simulation.core.result import Result
from simulation.core.simulator import simulate
from simulation.core.workload import Workload
from simulation.costing import Report
from simulation.deployment import Deployment, profiled_configuration, resolve

REQUEST_COLUMNS = ("ttft_ms", "tpot_ms", "e2e_ms")
QUICK_EFFORT = 10_000_000
MOST_EFFORT = 20_000_000_000
BAND_REPLICAS = 16
HOST_BOUND = 0.25
LEAST_USUAL_CHUNK = 2048

Progress = Callable[[float], None]


@dataclass(frozen=True, eq=False)
class Prediction:
    deployment: Deployment
    result: Result
    report: Report
    metrics: dict[str, Any]
    uncertainties: dict[str, bands.Uncertainty]

    def as_json(self) -> dict[str, Any]:
        deployment = self.deployment
        shares = diagnosis.time_shares(self.result, self.report.signatures)
        engine = deployment.config.engine_args.ENGINE
        bottleneck = diagnosis.bottleneck(
            self.result, deployment.settings, self.metrics, shares, engine
        )
        return {
            "config": deployment.config.model_dump(mode="json"),
            "source": self.report.source,
            "host_cpu": deployment.costing.host_cpu,
            "metrics": self.metrics,
            "num_gpu_blocks": deployment.settings.num_gpu_blocks,
            "bottleneck": bottleneck,
            "time_shares": shares,
            "launch_command": deployment.launch_command,
            "signatures": self.report.signatures,
            "warnings": [*deployment.warnings, *self._run_warnings(shares), *self.report.warnings],
        }

    def _run_warnings(self, shares: dict[str, float]) -> Iterator[str]:
        if rejected := self.metrics["rejected"]:
            yield (
                f"{rejected:,} of {len(self.result.rejected):,} requests were rejected as too "
                f"long ({self.deployment.length_limit}), and are left out of the latencies."
            )
        if self.metrics["overloaded"]:
            yield "TTFT depends on the number of requests, because the run is overloaded."
        elif diagnosis.is_still_filling(self.result):
            yield (
                "Requests in flight were still rising when the last one arrived, "
                "so a longer run at this rate may be slower."
            )
        if shares["host"] > HOST_BOUND and not self.deployment.costing.has_own_host:
            command = self.deployment.costing.configuration.profile_command()
            yield (
                f"The GPU waits for the host {shares['host']:.0%} of the time. Machines with the "
                "same CPU can differ in speed by a factor of two, which the error band leaves "
                f"out. Measure yours with: {command} --fresh --only 'host_*'"
            )

    def request_times(self) -> NDArray[np.float64]:
        """A row of REQUEST_COLUMNS for each request, in the order given."""
        return np.column_stack([getattr(self.result, name) for name in REQUEST_COLUMNS])


def predict(
    config: Config,
    workload: Workload,
    *,
    progress: Progress | None = None,
    log_steps: bool = False,
) -> Prediction:
    """Raises CannotAnswer if the configuration would not start, or the database lacks its costs.

    `progress` is called with the fraction done, and may raise to cancel.
    """
    return predict_deployment(resolve(config), workload, progress=progress, log_steps=log_steps)


def predict_deployment(
    deployment: Deployment,
    workload: Workload,
    *,
    progress: Progress | None = None,
    log_steps: bool = False,
    with_band: bool = True,
) -> Prediction:
    """The error band doubles the work. Without it, `error_band` is empty."""
    config = deployment.config
    if effort(config, workload).sum() > MOST_EFFORT:
        raise BadInput(
            "The prompts are too many and too long for one simulation with steps of this size. "
            "Use fewer requests.",
            "workload",
        )
    result, report = _serve(deployment, workload, log_steps=log_steps, progress=progress)
    still_going = progress and (lambda _: progress(1.0))
    uncertainties = _assess(deployment, workload, result, report, still_going) if with_band else {}
    metrics = summarize(result) | {
        "error_band": bands.error_band(uncertainties),
        "overloaded": diagnosis.is_overloaded(result),
    }
    return Prediction(deployment, result, report, metrics, uncertainties)


def _serve(deployment: Deployment, workload: Workload, **options: Any) -> tuple[Result, Report]:
    config, costs = deployment.config, deployment.step_costs()
    options |= {"replicas": config.replicas, "router": config.router}
    result = simulate(workload, deployment.settings, costs, **options)
    return result, deployment.costing.report(result.usage, http=config.front_end == "http")


def _assess(
    deployment: Deployment,
    workload: Workload,
    result: Result,
    report: Report,
    progress: Progress | None,
) -> dict[str, bands.Uncertainty]:
    """Of many replicas, a few stand for all, with the requests that they were sent."""
    if result.replica.max() >= 4 * BAND_REPLICAS and not workload.concurrency:
        workload = workload.subset(np.flatnonzero(result.replica < BAND_REPLICAS))
        deployment = with_fleet(deployment, replicas=BAND_REPLICAS)
        result, report = _serve(deployment, workload, progress=progress)

    def serve(requests: Workload, costs: StepCosts) -> Result:
        fleet = deployment.config.model_dump(include={"replicas", "router"})
        return simulate(requests, deployment.settings, costs, progress=progress, **fleet)

    return bands.assess(workload, deployment.step_costs(), result, report, serve)


def with_fleet(deployment: Deployment, **fleet: Any) -> Deployment:
    """With other `replicas` or another `router`, on which starting does not depend."""
    return replace(deployment, config=deployment.config.model_copy(update=fleet))


def effort(config: Config, workload: Workload) -> NDArray[np.int64]:
    """What each request costs to simulate: a unit for each token generated and block filled."""
    args = config.engine_args
    if isinstance(args, EngineArgs):
        chunks = [args.block_size, args.max_num_batched_tokens, args.long_prefill_token_threshold]
    else:  # It does no work for each page.
        chunks = [max(args.chunked_prefill_size or 0, 0), LEAST_USUAL_CHUNK]
    return workload.output_tokens + workload.input_tokens // min(filter(None, chunks)) + 20


def is_quick(configs: list[Config], workload: Workload) -> bool:
    """Whether these predictions should take no more than a few seconds."""
    if sum(effort(config, workload).sum() for config in configs) > QUICK_EFFORT:
        return False
    return not any(map(_needs_trace, configs))


def _needs_trace(config: Config) -> bool:
    try:
        find_trace(profiled_configuration(config))
    except CannotAnswer as error:
        return isinstance(error, TraceNeeded)
    return False


def ensure_traces(configs: Iterable[Config]) -> None:
    """Make the traces that are missing, a minute each. `predict` reports any that is refused."""
    for config in configs:
        with suppress(CannotAnswer):
            ensure_trace(profiled_configuration(config))


def request_rows(times: NDArray[np.float64]) -> Iterator[dict[str, float | None]]:
    """The API's form of `Prediction.request_times`."""
    for start in range(0, len(times), 10_000):
        for row in times[start : start + 10_000].tolist():
            cells = (None if math.isnan(value) else value for value in row)
            yield dict(zip(REQUEST_COLUMNS, cells, strict=True))
