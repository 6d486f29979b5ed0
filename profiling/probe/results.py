"""What measuring a task gives, and the line of results that it ends in."""

from dataclasses import dataclass, field

from profiling.probe import Json


@dataclass
class Sweep:
    points: list[Json]
    limits: dict[str, int] = field(default_factory=dict)
    facts: Json = field(default_factory=dict)


def failed(task: Json, error: str) -> Json:
    return {"type": "failed", **_about(task), "error": error}


def _about(task: Json) -> Json:
    return {key: task[key] for key in ("signature", "model", "settings") if key in task}


def measured(task: Json, sweep: Sweep, seconds: float, kernels: list[str]) -> Json:
    return {
        "type": "measured",
        **_about(task),
        "limits": sweep.limits,
        "gpu_seconds": round(seconds, 3),
        "kernels": sorted(set(kernels)),
        "facts": sweep.facts,
        "points": sweep.points,
    }
