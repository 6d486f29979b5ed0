"""The error band of a prediction. docs/accuracy.md gives the method."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiling.costs.formats import MEASURED
from simulation import diagnosis
from simulation.core.quantiles import percentiles
from simulation.core.result import Result
from simulation.core.workload import Workload
from simulation.costing import Report
from simulation.deployment import Deployment
from simulation.factors import HOST_SPREAD, ON_HOST
from simulation.steady import Fleet, SteadyState

SIZES = Path(__file__).parent / "validation" / "data" / "bands.json"
METRICS = ("ttft_ms", "tpot_ms")
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}
LEAST_SLOWDOWN = 0.05
# A stretch of a long run stands for it, with this many requests for each replica. Near saturation
# a queue takes long to build, so a sensitivity that high is measured again on the longer stretch.
STRETCH_REQUESTS, NEAR_SATURATION = (1000, 20_000), 4.0
# What a calibration leaves of the floor, and of the error of the estimates that it ran.
# `python -m benchmarks.calibration` counts what such bands hold.
FLOOR_LEFT, ESTIMATES_LEFT = 0.9, 0.5


class Uncertainty(NamedTuple):
    """What one metric's band is made from."""

    held_out_error: float
    host_error: (
        float  # the relative change of the percentiles on a host that is as slow as it may be
    )
    estimate_error: float
    sensitivity: float  # the relative change of the percentiles, per relative change of the costs
    measured: bool = True  # the result's source
    draw_error: float = 0.0  # of a steady state: what another draw of the traffic could change
    floor_share: float = 1.0  # that a calibration leaves
    misfit: float = 0.0  # a suspect calibration's error on its own evidence


@dataclass(frozen=True)
class BandSizes:
    floor: dict[str, float]  # by metric
    held_out_weight: float
    host_weight: float
    unmeasured_floor: dict[str, float] | None = None  # for estimated and imported results

    def spread(self, uncertainty: Uncertainty) -> float:
        """The part of a band that comes from the costs."""
        own = math.hypot(
            self.held_out_weight * uncertainty.held_out_error, uncertainty.estimate_error
        )
        return math.hypot(uncertainty.sensitivity * own, self.host_weight * uncertainty.host_error)

    def floors(self, is_measured: bool) -> dict[str, float]:
        return self.floor if is_measured else self.unmeasured_floor or self.floor

    def band(self, metric: str, uncertainty: Uncertainty) -> float:
        floor = self.floors(uncertainty.measured)[metric]
        least = max(floor * uncertainty.floor_share, uncertainty.misfit)
        return round(math.hypot(least, self.spread(uncertainty), uncertainty.draw_error), 3)


@cache
def stored_sizes() -> BandSizes:
    return BandSizes(**json.loads(SIZES.read_bytes()))


def error_band(uncertainties: dict[str, Uncertainty]) -> dict[str, float] | None:
    """The relative error that four in five real percentiles should stay within."""
    return {m: stored_sizes().band(m, each) for m, each in uncertainties.items()} or None


def narrowest(source: str, is_calibrated: bool) -> dict[str, float]:
    """No run with such costs has a narrower band."""
    floors = stored_sizes().floors(source == MEASURED or is_calibrated)
    share = FLOOR_LEFT if is_calibrated else 1.0
    return {metric: math.floor(1e3 * each * share) / 1e3 for metric, each in floors.items()}


def calibrated(
    uncertainties: dict[str, Uncertainty], deployment: Deployment, is_alone: bool = True
) -> dict[str, Uncertainty]:
    """Narrowed by its calibration, or widened if that is suspect."""
    if not (calibration := deployment.calibration):
        return uncertainties
    # No evidence checks a second pool, a shared GPU or an estimate of neighbours.
    is_checked = is_alone and not (deployment.prefill or deployment.estimates_neighbours)
    is_own = is_checked and calibration.ran(deployment.costing)
    # Half of what the GPU's factors corrected may have been an error in the evidence's own kernels.
    borrowed = float(np.abs(np.log(calibration.factors))[~ON_HOST].max()) / 2

    def changed(each: Uncertainty, misfit: float) -> Uncertainty:
        error = each.estimate_error
        if calibration.config_suspect:
            return each._replace(misfit=misfit, estimate_error=max(error, 2 * borrowed))
        if not is_own:
            return each._replace(estimate_error=math.hypot(error, borrowed), floor_share=FLOOR_LEFT)
        if not each.measured:  # Its estimates have now been held against a real run.
            return each._replace(estimate_error=error * ESTIMATES_LEFT, measured=True)
        return each._replace(floor_share=FLOOR_LEFT)

    pairs = zip(METRICS, calibration.misfit, strict=True)
    return {metric: changed(uncertainties[metric], misfit) for metric, misfit in pairs}


def assess(
    workload: Workload,
    result: Result,
    reports: Sequence[Report],
    serve: Callable[[Workload, float], Result],
    serve_on_slow_host: Callable[[Workload], Result],
    ranks: int = 1,
) -> dict[str, Uncertainty]:
    """`serve` simulates the deployment that gave `result`. It is given a factor on its costs.

    There is a report for each of `result.pools`, and `ranks` are those of a replica.
    """
    factor = _slowdown(reports)
    engines = max(int(result.replica.max()) + 1, 1) * ranks
    for size in STRETCH_REQUESTS:
        requests, before = workload, result
        if len(workload) > 2 * size * engines:
            requests = _slowest_stretch(workload, result, size * engines)
            before = serve(requests, 1.0)
        found = _sensitivities(before, serve(requests, factor), factor)
        if requests is workload or max(found.values()) < NEAR_SATURATION:
            break
    return _uncertainties(reports, found, _changes(before, serve_on_slow_host(requests)))


def assess_steady(
    fleet: Fleet, on_slow_host: Fleet, state: SteadyState, reports: Sequence[Report]
) -> tuple[dict[str, Uncertainty], bool]:
    """As `assess`, and whether the error leaves it open if the fleet keeps up."""
    factor = _slowdown(reports)
    is_clear = state.last.is_stable or state.metrics["overloaded"]
    for run in dict.fromkeys([state.shortest if is_clear else state.last, state.last]):
        slower = fleet.again(run, factor)
        found = _sensitivities(run.window, slower.window, factor)
        if max(found.values()) < NEAR_SATURATION:
            break
    uncertainties = _uncertainties(
        reports, found, _changes(run.window, on_slow_host.again(run, 1.0).window)
    )
    # Capacity is in inverse proportion to the costs, as the time of a step is in proportion.
    # TTFT's errors are those of whichever pool has the larger. A busy GPU hides most of the host.
    waited = max(
        diagnosis.time_shares(pool, report.signatures)["host"]
        for pool, report in zip(state.last.result.pools, reports, strict=True)
    )
    of_capacity = uncertainties["ttft_ms"]._replace(sensitivity=1, host_error=waited * HOST_SPREAD)
    error = stored_sizes().band("tpot_ms", of_capacity)
    return (
        {m: each._replace(draw_error=state.draw_error[m]) for m, each in uncertainties.items()},
        fleet.is_near_capacity(state, slower, error, factor),
    )


def _slowdown(reports: Sequence[Report]) -> float:
    return 1 + max(LEAST_SLOWDOWN, *(each.estimate_error for each in reports))


def _sensitivities(before: Result, after: Result, factor: float) -> dict[str, float]:
    return {m: change / math.log(factor) for m, change in _changes(before, after).items()}


def _changes(before: Result, after: Result) -> dict[str, float]:
    return {m: _change(getattr(before, m), getattr(after, m)) for m in METRICS}


def _uncertainties(
    reports: Sequence[Report], found: dict[str, float], host_errors: dict[str, float]
) -> dict[str, Uncertainty]:
    """TPOT rests on the pool that decodes, and TTFT on both."""

    def of(pools: int, metric: str) -> Uncertainty:
        return Uncertainty(
            max(each.held_out_error for each in reports[:pools]),
            host_errors[metric],
            max(each.estimate_error for each in reports[:pools]),
            max(found[metric], 1.0),  # Below 1 it is chance: a few requests met other steps.
            # No run of two pools has been measured.
            len(reports) == 1 and reports[0].source == "measured",
        )

    return {m: of(len(reports) if m == "ttft_ms" else 1, m) for m in METRICS}


def _change(before: NDArray[np.float64], after: NDArray[np.float64]) -> float:
    if not (served := before > 0).any():
        return 0.0
    old, new = (percentiles(each[served], [*PERCENTILES.values()]) for each in (before, after))
    return float(np.abs(np.log(new / old)).mean())


def _slowest_stretch(workload: Workload, result: Result, size: int) -> Workload:
    """The `size` requests in a row that waited longest for their first tokens."""
    order = np.argsort(workload.arrival_s, kind="stable")
    waited = np.append(0, np.nancumsum(result.ttft_ms[order]))
    start = (waited[size:] - waited[:-size]).argmax()
    return workload.subset(order[start : start + size])
