"""Splits the error by kind of step, so that its cause can be found."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from simulation.core import costs
from simulation.validation.formats import STEP_PHASES, Json
from simulation.validation.replay import TimedStep

MODE_NAMES = {costs.FULL: "decode", costs.PIECEWISE: "piecewise", costs.NO_GRAPH: "no graph"}
LARGEST_OF_SIZE = (4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)  # in tokens


def split(steps: Iterable[TimedStep]) -> list[Json]:
    """A row for each graph mode, size and bound. Times are means over the row's steps."""
    kinds: dict[tuple[int, int, bool], list[TimedStep]] = defaultdict(list)
    for step in steps:
        if any(step.charged_ms):  # Otherwise it ran while the next step was being launched.
            kinds[step.mode, bisect_left(LARGEST_OF_SIZE, step.tokens), step.gpu_bound].append(step)
    total_ms = sum(step.charged_ms[0] for kind in kinds.values() for step in kind)
    return [_row(*key, kind, total_ms) for key, kind in sorted(kinds.items())]


def _row(
    mode: int, size: int, gpu_bound: bool, steps: Sequence[TimedStep], total_ms: float
) -> Json:
    lowest = (0, *LARGEST_OF_SIZE)[size] + 1
    largest = f"-{LARGEST_OF_SIZE[size]}" if size < len(LARGEST_OF_SIZE) else "+"
    measured, predicted = (fmean(step.charged_ms[side] for step in steps) for side in (0, 1))
    row: Json = {
        "mode": MODE_NAMES[mode],
        "tokens": f"{lowest}{largest}",
        "bound": "gpu" if gpu_bound else "host",
        "steps": len(steps),
        "measured_ms": measured,
        "predicted_ms": predicted,
        "error": predicted / measured - 1 if measured else None,
        "time_share": measured * len(steps) / total_ms,
        "error_share": (predicted - measured) * len(steps) / total_ms,  # of all the busy time
        "predicted_host_ms": fmean(sum(step.host_ms.values()) for step in steps),
        "predicted_gpu_ms": fmean(step.gpu_ms for step in steps),
        "predicted_attention_ms": fmean(step.attention_ms for step in steps),
    }
    pairs = [_phases(step) for step in steps if step.recorded.host_ms]
    if pairs:
        row["phases"] = {
            phase: {
                "measured_ms": fmean(pair[phase][0] for pair in pairs),
                "predicted_ms": fmean(pair[phase][1] for pair in pairs),
            }
            for phase in pairs[0]
            if all(pair[phase][0] is not None for pair in pairs)
        }
    return row


def _phases(step: TimedStep) -> Json:
    """The measured and the predicted time of each phase. The GPU's may not have been measured."""
    measured = step.recorded.host_ms or {}
    host = {phase: (measured[phase], step.host_ms[phase]) for phase in STEP_PHASES}
    return {**host, "gpu": (step.recorded.gpu_ms, step.gpu_span_ms)}
