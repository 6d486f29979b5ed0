"""The line of results that a task ends in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from profiling.probe import Json

if TYPE_CHECKING:
    from profiling.probe.sweeps.bench import Sweep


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
