"""Fits a machine's factors to what it served. docs/guides/calibrate.md gives the method."""

from collections.abc import Iterator, Sequence
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from profiling.costs.errors import CannotAnswer
from profiling.costs.store import Store
from simulation import factors
from simulation.bands import METRICS
from simulation.calibrations import Calibration
from simulation.config import Config
from simulation.deployment import Deployment, resolve
from simulation.factors import ON_HOST, Factors
from simulation.inputs import BadInput, Input, Line
from simulation.planning import doubts
from simulation.planning.evidence import (
    FEW_REQUESTS,
    MOST_REQUESTS,
    NOISE,
    Evidence,
    EvidenceSpec,
    Figures,
)
from simulation.planning.posterior import SIMULATIONS, Posterior, Problem
from simulation.progress import Progress
from simulation.traffic.traffic import Floats

MOST_EVIDENCE = 16
# One GPU in twenty is taken to be unlike its kind, as under a power limit.
UNUSUAL_GPU, UNUSUAL_ODDS = 0.4, 20
# Shares of its prior's deviation: with less left, the evidence has narrowed a factor, or fixed it.
NARROWED, DETERMINED = 0.6, 0.5


class CalibrationSpec(Input):
    """A server, and what it was measured to do."""

    name: Line
    config: Config
    evidence: list[EvidenceSpec] = Field(min_length=1, max_length=MOST_EVIDENCE)

    @field_validator("name")
    @classmethod
    def _is_not_blank(cls, name: str) -> str:
        if not name.strip():
            raise ValueError("Give it a name.")
        return name.strip()

    def build(self) -> list[Evidence]:
        built, size = [], 0
        for index, each in enumerate(self.evidence):
            try:
                if (size := size + each.size()) > MOST_REQUESTS:
                    raise BadInput(
                        f"The evidence has more than {MOST_REQUESTS:,} requests. A few thousand "
                        "are enough: give a shorter run."
                    )
                built.append(found := each.build())
                if not found.figures:
                    raise BadInput(f"{found.name} holds no measured latencies.")
            except BadInput as error:
                raise BadInput(str(error), f"evidence.{index}") from None
        return built


def start(config: Config, evidence: Sequence[Evidence], store: Store | None = None) -> Deployment:
    """Raises CannotAnswer unless this config could have served the evidence."""
    if config.calibration:
        raise CannotAnswer("Leave it out: a calibration starts from none.", "calibration")
    if config.prefill:
        raise CannotAnswer("Calibrate on one of its machines that serves by itself.", "prefill")
    deployment = resolve(config, store)
    if (load := deployment.neighbours) and not (load.is_measured and load.is_own):
        raise CannotAnswer(
            "The neighbours' effect on your machine is only estimated, and the fit would take that "
            "error for its own speed. Leave them out, and the calibration includes their effect.",
            "neighbours",
        )
    for each in evidence:
        if each.is_upload and config.front_end != "http":
            raise CannotAnswer(f"{each.name} was measured over HTTP. Give http.", "front_end")
        if each.is_upload and deployment.settings.lora_slots and not each.workload.num_adapters:
            raise CannotAnswer(
                f"{each.name} does not say which requests used a LoRA adapter, and the fit would "
                "take their extra time for the machine's own speed. Calibrate on a run without "
                "LoRA: the calibration then holds with it too.",
                "engine_args.enable_lora",
            )
        if rejected := deployment.settings.rejects(each.workload).sum():
            raise CannotAnswer(
                f"The server took {rejected:,} requests of {each.name} that this config rejects "
                f"as too long ({deployment.length_limit}), so it is not the server's config."
            )
    return deployment


def calibrate(
    deployment: Deployment, evidence: Sequence[Evidence], progress: Progress | None = None
) -> dict[str, Any]:
    """The API's answer, for a deployment that `start` gave."""
    runs = [each.serve(deployment) for each in evidence]
    http = deployment.config.front_end == "http"
    reports = [deployment.costing.report(run.usage, http) for run in runs]
    estimate_error = max(report.estimate_error for report in reports)
    found, prior = _fit(_problem(deployment, evidence, progress), estimate_error)

    left = found.deviations / np.sqrt(np.diag(prior))
    # The host's three move together, so one that is known says something of the others.
    logs = found.mean * (~ON_HOST | (left[ON_HOST].min() < NARROWED))
    fitted = Factors.from_logs(logs)
    before, after = (
        [each.predicted(one) for each in evidence]
        for one in (deployment, deployment.scaled(fitted))
    )
    errors = _errors(evidence, after)
    suspicions = [
        *doubts.of_stated_settings(deployment, evidence, runs),
        *doubts.of_the_fit(fitted, errors, estimate_error),
    ]
    undetermined = np.array(Factors._fields)[left >= DETERMINED].tolist()
    return {
        "config": deployment.config.model_dump(mode="json"),
        "launch_command": deployment.launch_command,
        "factors": _rounded(fitted),
        "uncertainty": _rounded(Factors._make(found.deviations)),
        "undetermined": undetermined,
        "before": _errors(evidence, before),
        "after": errors,
        "evidence": [
            {"name": each.name, "requests": len(each.workload), **each.table(before=old, after=new)}
            for each, old, new in zip(evidence, before, after, strict=True)
        ],
        "config_suspect": bool(suspicions),
        "warnings": [
            *suspicions,
            *doubts.of_names(deployment, evidence),
            *_advice(undetermined),
            *(deployment.config.command_notes or ()),
        ],
        "reference_ms": _reference_ms(deployment).tolist(),
    }


def _problem(
    deployment: Deployment, evidence: Sequence[Evidence], progress: Progress | None
) -> Problem:
    done = count(1)

    def simulate(logs: Floats) -> Floats:
        if progress:
            progress(min(next(done) / (2 * SIMULATIONS), 1.0))
        changed = deployment.scaled(Factors.from_logs(logs.clip(-4, 4)))
        return np.concatenate([each.logs(each.predicted(changed)) for each in evidence])

    figures = [(index, figure) for index, each in enumerate(evidence) for figure in each.figures]
    # All figures of one latency in one run are high or low together. In a short run, the first
    # requests weigh much, and they may have met a cold server.
    kinds = np.array([f"{index} {figure.latency}" for index, figure in figures])
    chances = [1 + FEW_REQUESTS / len(each.workload) for each in evidence]
    together = np.array([NOISE[figure.latency] * chances[index] for index, figure in figures])
    return Problem(
        simulate,
        np.concatenate([each.logs(each.measured) for each in evidence]),
        np.array([figure.noise for _, figure in figures]),
        (kinds[:, None] == kinds) * together**2,
    )


def _fit(problem: Problem, estimate_error: float) -> tuple[Posterior, Floats]:
    """The posterior, and the prior that it came from."""
    priors = [factors.prior(estimate_error), factors.prior(estimate_error, UNUSUAL_GPU)]
    usual, unusual = map(problem.solve, priors)
    is_unusual = unusual.loss + 2 * np.log(UNUSUAL_ODDS) < usual.loss
    return (unusual, priors[1]) if is_unusual else (usual, priors[0])


def _errors(evidence: Sequence[Evidence], predicted: Sequence[Figures]) -> dict[str, float | None]:
    every = [each.errors(own) for each, own in zip(evidence, predicted, strict=True)]
    known = {metric: [each[metric] for each in every if metric in each] for metric in METRICS}
    return {metric: round(fmean(own), 4) if own else None for metric, own in known.items()}


def _rounded(values: Factors) -> dict[str, float]:
    return {name: round(float(value), 4) for name, value in values._asdict().items()}


def _advice(undetermined: Sequence[str]) -> Iterator[str]:
    if "launch" in undetermined:
        yield (
            "The GPU hardly waited for the host in this evidence, so it says little of the host. "
            "Add a run at a light load, with prompts of a few hundred to 2,000 tokens."
        )


def _reference_ms(deployment: Deployment) -> Floats:
    """For each factor, a time that it multiplies, as the store now has it."""
    return factors.reference_ms(deployment.costing.step_costs(4096, 1, http=True))


def restore(key: str, name: str, answer: dict[str, Any], store: Store | None = None) -> Calibration:
    """Profiling or an upgrade may have changed the costs that the factors were relative to."""
    config = Config.model_validate(answer["config"])
    try:
        deployment = resolve(config, store)
    except CannotAnswer as error:
        message = f"The config of the calibration {name!r} can no longer be predicted. {error}"
        raise CannotAnswer(message, "calibration") from None
    moved = Factors._make((answer["reference_ms"] / _reference_ms(deployment)).tolist())
    ttft, tpot = (answer["after"][metric] or 0.0 for metric in METRICS)
    return Calibration(
        id=key,
        name=name,
        config=config,
        signature_ids=deployment.costing.signature_ids,
        factors=Factors(**answer["factors"]).times(moved),
        uncertainty=Factors(**answer["uncertainty"]),
        misfit=(ttft, tpot),
        config_suspect=answer["config_suspect"],
    )
