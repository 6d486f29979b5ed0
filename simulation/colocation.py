"""Predicts several engines on one GPU, each under its own traffic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from profiling.costs import snapshot, time_slicing
from profiling.costs.error_rates import ERROR_UNCHECKED
from profiling.costs.formats import ESTIMATED, SOURCES
from profiling.costs.store import Store
from profiling.costs.time_slicing import TimeSlicing
from simulation import bands, diagnosis, windows
from simulation.config import Config
from simulation.core.metrics import summarize
from simulation.core.result import Result
from simulation.core.shared_gpu import finish_together
from simulation.core.simulator import EVERY_REQUEST, ReplicaGroup, Simulator
from simulation.core.workload import Workload
from simulation.costing import NOTABLE_SHARE, Report
from simulation.deployment import Deployment
from simulation.effort import Demand, refuse_too_much
from simulation.inputs import BadInput
from simulation.memory_split import blaming, resolve_together
from simulation.predict import NO_SLO
from simulation.prediction import Prediction
from simulation.progress import Progress, halves
from simulation.slo import Slo
from simulation.stretches import draw_error
from simulation.traffic.limits import MAX_REQUESTS
from simulation.traffic.spec import check_exact
from simulation.traffic.sustained import Sustained, Varying

# A steady state has so many requests of the lightest traffic, or down to the second number if all
# would have more than the third.
STEADY_REQUESTS, FEWEST_JUDGED, MOST_STEADY_REQUESTS = 4000, 1000, 60_000
FEWEST_REQUESTS = 8  # That a stretch can have.
FIRST_PORT = 8000
LEAD_IN_S = 10.0  # Before a stretch of a run, in which the other engines fill up.


class Served(NamedTuple):
    """The requests of one engine."""

    workload: Workload
    window: slice = EVERY_REQUEST  # Another one if they stand for a steady state.


@dataclass(frozen=True)
class Colocation:
    """Engines that have started on one GPU. Its methods need no store."""

    deployments: Sequence[Deployment]
    slicing: TimeSlicing

    @classmethod
    def of(cls, deployments: Sequence[Deployment], store: Store | None = None) -> "Colocation":
        slicing = time_slicing.on(snapshot.current(store), deployments[0].gpu)
        return cls([each.loaded() for each in deployments], slicing)

    def predict(
        self,
        demands: Sequence[Demand],
        slos: Sequence[Slo] = (),
        window_s: float | None = None,
        progress: Progress | None = None,
        with_band: bool = True,
    ) -> list[Prediction]:
        """Traffic that goes on lasts as long as the others', or until all are steady."""
        slos = slos or [NO_SLO] * len(demands)
        given = [_given(index, each, window_s) for index, each in enumerate(demands)]
        ending = [None if _goes_on(d) else each for d, each in zip(demands, given, strict=True)]
        predict = partial(self._predict, demands, slos, window_s, with_band)
        served = self._filled(demands, ending, progress)
        for index, (ended, slo) in enumerate(zip(ending, slos, strict=True)):
            if any(ending) and not ended and (str(slo) or not index):
                _check_can_be_judged(index, served[index].workload)
        if given == ending:
            return predict(served, progress)
        first, second = halves(progress)
        found = predict(self._filled(demands, given, first), first)
        steadily = predict(served, second)
        return [
            replace(each, metrics=each.metrics | _verdict(other), sustained=other)
            if batch is not ended
            else (each if ended else other)
            for each, other, batch, ended in zip(found, steadily, given, ending, strict=True)
        ]

    def answers(
        self, predictions: Sequence[Prediction], slos: Sequence[Slo]
    ) -> list[dict[str, Any]]:
        """In the API's form. Each has its own port, and an equal part of the GPU's price."""
        answers = []
        for number, (prediction, slo) in enumerate(zip(predictions, slos, strict=True)):
            answer = prediction.as_json() | prediction.verdicts(slo)
            answer["launch_command"] += f" --port={FIRST_PORT + number}"
            costs = prediction.costs().items()
            answers.append(answer | {k: cost and cost / len(predictions) for k, cost in costs})
        return answers

    def serve(
        self, served: Sequence[Served], factor: float = 1, progress: Progress | None = None
    ) -> list[Result]:
        """At costs so many times as high."""
        simulators = [
            Simulator(workload, [ReplicaGroup(each.settings, costs)], window=window)
            for each, (workload, window) in zip(self.deployments, served, strict=True)
            for costs in [each.step_costs().slowed(factor) if factor != 1 else each.step_costs()]
        ]
        slicing = self.slicing
        return finish_together(simulators, slicing.slice_ms, slicing.switch_ms * factor, progress)

    def _filled(
        self,
        demands: Sequence[Demand],
        given: Sequence[Workload | None],
        progress: Progress | None,
    ) -> list[Served]:
        """With requests for the traffic that has none."""
        rates = [
            each.rate
            for each, own in zip(demands, given, strict=True)
            if isinstance(each, Sustained) and own is None
        ]
        pairs = [(each, own) for each, own in zip(self.deployments, given, strict=True) if own]
        for deployment, workload in pairs:
            refuse_too_much(deployment.config, workload)
        start_s = span_s = 0.0
        if rates:
            lightest = max(MOST_STEADY_REQUESTS * min(rates) / sum(rates), FEWEST_JUDGED)
            span_s = min(lightest, STEADY_REQUESTS) / min(rates)
        if rates and pairs:
            spans_s = [self._span_s(each, own, progress) for each, own in pairs]
            start_s = min(first_s for first_s, _ in spans_s)
            span_s = max(last_s for _, last_s in spans_s) - start_s
        filled = []
        for index, (demand, own) in enumerate(zip(demands, given, strict=True)):
            with blaming(index):
                filled.append(Served(own) if own else _stretch(demand, start_s, span_s))
                refuse_too_much(self.deployments[index].config, filled[-1].workload)
        return [Served(each.workload) for each in filled] if pairs else filled

    def _span_s(
        self, deployment: Deployment, workload: Workload, progress: Progress | None
    ) -> tuple[float, float]:
        """Until when it may last: it drains no slower than with an equal part of the GPU."""
        alone = replace(self, deployments=[deployment])
        (result,) = alone.serve([Served(workload)], 1, progress and (lambda _: progress(0.0)))
        slowest = len(self.deployments) * (1 + self.slicing.switch_ms / self.slicing.slice_ms)
        last_s = workload.arrival_s.max()
        drain_s = np.nanmax(result.finish_s, initial=last_s) - last_s
        return float(workload.arrival_s.min()), float(last_s + slowest * drain_s)

    def _predict(
        self,
        demands: Sequence[Demand],
        slos: Sequence[Slo],
        window_s: float | None,
        with_band: bool,
        served: Sequence[Served],
        progress: Progress | None,
    ) -> list[Prediction]:
        results, predictions = self.serve(served, 1, progress), []
        reports = [
            each.report(result.usage)
            for each, result in zip(self.deployments, results, strict=True)
        ]
        for index, ((workload, window), result) in enumerate(zip(served, results, strict=True)):
            demand, period = demands[index], None
            metrics: dict[str, Any] = summarize(result.of_window()) | {"error_band": None}
            metrics["overloaded"] = diagnosis.falls_behind(workload, result)
            curve = demand.curve if isinstance(demand, Varying) else None
            if window != EVERY_REQUEST:
                metrics |= _throughput(result, metrics["overloaded"])
            elif curve or window_s:
                period = windows.period_of(result, 1, window_s, slos[index], curve)
                metrics |= period.metrics()
            report = self._report(index, reports, result)
            deployment = self.deployments[index]
            predictions.append(
                Prediction(deployment, workload, result, (report,), metrics, period=period)
            )
        if not with_band:
            return predictions
        return self.add_bands(predictions, progress and (lambda _: progress(1.0)))

    def _report(self, index: int, reports: Sequence[Report], result: Result) -> Report:
        """The time that it waits for the others is as unsure as their costs, and the slicing."""
        own, others = reports[index], [*reports[:index], *reports[index + 1 :]]
        on_gpu_ms = sum(row["time_ms"] for row in own.signatures if row["axis"] != "host")
        waited = result.stalled_s and result.stalled_s / (result.stalled_s + on_gpu_ms * 1e-3)
        error = max((each.estimate_error for each in others), default=0)
        sources = [each.source for each in (reports if waited > NOTABLE_SHARE else [own])]
        warnings = [f"Its steps spend {waited:.0%} of their time waiting for the shared GPU."]
        if not self.slicing.is_measured:
            error, sources = math.hypot(error, ERROR_UNCHECKED), [ESTIMATED]
            command = self.deployments[index].costing.configuration.profile_command()
            warnings.append(
                f"The driver's time slices are estimated at {self.slicing.slice_ms:.1f} ms, with "
                f"{self.slicing.switch_ms:g} ms for a switch. Measure them with: {command} --only "
                f"{time_slicing.OPERATION.signature.op}"
            )
        return replace(
            own,
            source=max(sources, key=SOURCES.index),
            warnings=[*own.warnings, *warnings],
            estimate_error=(1 - waited) * own.estimate_error + waited * error,
        )

    def add_bands(
        self, predictions: Sequence[Prediction], progress: Progress | None = None
    ) -> list[Prediction]:
        """Every engine's costs are changed together."""
        served = [Served(each.workload, each.run.window) for each in predictions]
        slow = replace(self, deployments=[each.on_slow_host() for each in self.deployments])

        def again(gpu: Colocation, index: int, part: Workload, factor: float = 1) -> Result:
            is_whole = part is served[index].workload or part.concurrency
            span_s = part.arrival_s.min() - LEAD_IN_S, part.arrival_s.max() + LEAD_IN_S
            cut = [Served(w if is_whole else during(w, *span_s)) for w, _ in served]
            cut[index] = Served(part)
            return gpu.serve(cut, factor, progress)[index]

        def with_band(index: int, prediction: Prediction) -> Prediction:
            metrics, run = {**prediction.metrics}, prediction.run
            if not metrics["completed"]:
                return prediction
            serves = partial(again, self, index), partial(again, slow, index)
            found = bands.assess(prediction.workload, run, prediction.reports, *serves)
            found = bands.calibrated(found, prediction.deployment, is_alone=False)
            if is_steady := run.window != slice(0, len(prediction.workload)):
                for name, each in found.items():
                    error = draw_error(getattr(prediction.result, name))
                    found[name] = each._replace(draw_error=error * (not metrics["overloaded"]))
            metrics["error_band"] = errors = bands.error_band(found)
            if is_steady and errors:
                metrics["near_capacity"] = self._is_near_capacity(
                    index, prediction, served, progress
                )
            return replace(prediction, metrics=metrics, uncertainties=found)

        return [with_band(*pair) for pair in enumerate(predictions)]

    def _is_near_capacity(
        self,
        index: int,
        prediction: Prediction,
        served: Sequence[Served],
        progress: Progress | None,
    ) -> bool:
        (report,), overloaded = prediction.reports, prediction.metrics["overloaded"]
        of_costs = (report.held_out_error, 0.0, report.estimate_error, 1.0)
        error = bands.stored_sizes().band("tpot_ms", bands.Uncertainty(*of_costs, measured=False))
        result = self.serve(served, (1 + error) ** (-1 if overloaded else 1), progress)[index]
        return bool(diagnosis.falls_behind(prediction.workload, result) != overloaded)


def colocate(configs: Sequence[Config], store: Store | None = None) -> Colocation:
    """Raises CannotAnswer, or for any but the first BadInput, if they would not start together."""
    return Colocation.of(resolve_together(configs, store), store)


def during(workload: Workload, start_s: float, end_s: float) -> Workload:
    """Its requests of that time, or the nearest one. All of a closed loop's."""
    if workload.concurrency:
        return workload
    outside_s = np.maximum(start_s - workload.arrival_s, workload.arrival_s - end_s)
    return workload.subset(np.flatnonzero(outside_s <= max(outside_s.min(), 0)))


def _goes_on(demand: Demand) -> bool:
    return not isinstance(demand, Workload | Varying)


def _given(index: int, demand: Demand, window_s: float | None) -> Workload | None:
    if isinstance(demand, Workload):
        return demand
    with blaming(index):
        if isinstance(demand, Varying):
            check_exact(demand.synthetic)
            return demand.workload
        if demand.concurrency:
            message = "On a shared GPU, a closed loop needs `num_requests` and `sustained: false`."
            raise BadInput(message, "workload.synthetic")
        if window_s and not (index or demand.requests):
            message = "`window_s` needs traffic with an end. Give `rate_curve` or `num_requests`."
            raise BadInput(message, "workload.synthetic")
    return demand.requests


def _check_can_be_judged(index: int, workload: Workload) -> None:
    if len(workload) < FEWEST_JUDGED:
        with blaming(index):
            raise BadInput(
                f"It sends under {FEWEST_JUDGED:,} requests while the others' traffic lasts, "
                "too few for a steady state. Lengthen that, or give `sustained: false`.",
                "workload.synthetic",
            )


def _stretch(traffic: Demand, start_s: float, span_s: float) -> Served:
    assert isinstance(traffic, Sustained)
    if (size := max(traffic.rate * span_s, FEWEST_REQUESTS)) > MAX_REQUESTS:
        message = f"It sends over {MAX_REQUESTS:,} requests in the time that the others need."
        raise BadInput(message, "workload.synthetic.rate")
    workload, window = traffic.stretch(round(size))
    workload.arrival_s += start_s
    return Served(workload, window)


def _verdict(prediction: Prediction) -> dict[str, Any]:
    return {"overloaded": prediction.metrics["overloaded"]}


def _throughput(result: Result, overloaded: bool) -> dict[str, float]:
    """Of a steady state: of the window's requests as they come, or else as they are served."""
    window = result.of_window()
    times_s = (window.finish_s if overloaded else window.arrival_s)[~window.rejected]
    span_s = float(np.ptp(times_s)) if len(times_s) else 0.0
    per_s = (len(times_s) - 1) / span_s if span_s else 0.0
    tokens = window.output_tokens[~window.rejected].sum() / max(len(times_s), 1)
    return {"requests_per_s": per_s, "output_tokens_per_s": per_s * float(tokens)}
