"""A short test of how fast this host launches kernels, which its CPU's name does not tell."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from profiling.probe import Json

_ROUNDS, _LAUNCHES = 30, 200
_FIGURES = ("add_launch_us", "matmul_launch_us")
_ATTEMPTS, _STEADY = 3, 0.94  # On a quiet host the test repeats to within 3%.

Found = TypeVar("Found")


def measure() -> Json:
    """The median microseconds to launch each of two small kernels. Empty without a GPU."""
    import torch

    if not torch.cuda.is_available():
        return {}
    square = torch.ones(64, 64, device="cuda")

    def round_us(launch: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_LAUNCHES):
            launch()
        return (time.perf_counter() - start) / _LAUNCHES * 1e6

    launches = (lambda: square + square, lambda: square @ square)
    medians = (statistics.median(round_us(each) for _ in range(_ROUNDS)) for each in launches)
    return {name: round(us, 2) for name, us in zip(_FIGURES, medians, strict=True)}


def launches_per_ms(figures: Json) -> float | None:
    """The host's speed, as a config gives it."""
    times = [figures[name] for name in _FIGURES if figures.get(name)]
    return round(1e3 / statistics.fmean(times), 1) if len(times) == len(_FIGURES) else None


def undisturbed(work: Callable[[], Found], log: Path) -> tuple[Found, float | None]:
    """What it finds, and the host's speed meanwhile. Processes that take turns share the `log`.

    A shared machine has spells of some seconds in which serving takes half as long again, and this
    test a tenth longer. Work that met one is done again, and the least disturbed is kept.
    """
    attempts: list[tuple[Found, float]] = []
    while len(attempts) < _ATTEMPTS:
        before, found, after = launches_per_ms(measure()), work(), launches_per_ms(measure())
        if not (before and after):
            return found, None
        attempts.append((found, min(before, after)))
        with log.open("a") as speeds:
            print(before, after, file=speeds)
        if min(before, after) >= _STEADY * max(map(float, log.read_text().split())):
            break
    return max(attempts, key=lambda attempt: attempt[1])
