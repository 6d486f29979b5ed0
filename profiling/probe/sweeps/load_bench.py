"""Measures how a GPU slows down under load that lasts, against what the sweeps would say.

A sweep times one kernel at a time, briefly. In a long prefill the power limit lowers the clocks for
every kernel, in stages. So one dense layer is timed both ways: its parts as a sweep times them, and
whole, for seconds on end. It is no model's layer, and stands for any that is bound by arithmetic.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

from profiling.probe import Json
from profiling.probe.errors import ProbeError
from profiling.probe.results import Sweep
from profiling.probe.sweeps import timing
from profiling.probe.sweeps.bench import Bench
from profiling.probe.tracing import program

# The parts are timed at full clocks, but at the last size under load, as a sweep does there.
SIZES = (256, 512, timing.HOT_ABOVE_TOKENS, 6144)
# The stages of a load: full clocks, a first drop, a plateau, and the limit on mean power.
STAGES_MS = (0.0, 40.0, 200.0, 800.0)
_LOAD_MS = 2800.0
_SAMPLE_MS = 2.0
_DECODE_TOKENS = 16
_REST_MS, _REST_SAMPLES = 20.0, 45
_PART_REST_S = 0.3
_HOT_SAMPLES = 4


class Part(NamedTuple):
    function: Callable[..., torch.Tensor]
    width: int  # of its input
    weights: tuple[torch.Tensor, ...] = ()


def _random(rows: int, columns: int, weight: bool = False) -> torch.Tensor:
    spec = {"shape": [rows, columns], "stride": [columns, 1], "dtype": "bfloat16"}
    return program.random_tensor({**spec, "weight": weight}, {}, timing.device())


def _as_swept(part: Part) -> list[float]:
    count = timing.copies_to_stay_cold(sum(weight.nbytes for weight in part.weights))
    copies = [[weight.clone() for weight in part.weights] for _ in range(count)]

    def ms(tokens: int) -> float:
        given = _random(tokens, part.width)
        hot = bool(part.weights) and tokens > timing.HOT_ABOVE_TOKENS
        timed = (
            timing.in_graph(lambda repeat: part.function(given, *copies[repeat % count]), hot=hot)
            for _ in range(_HOT_SAMPLES if hot else 1)
        )
        return statistics.fmean(each["median_ms"] for each in timed)

    time.sleep(_PART_REST_S if part.weights else 0)
    return [ms(tokens) for tokens in SIZES]


def stage_means(samples_ms: list[float]) -> list[float]:
    """The mean of back-to-back samples over each stage. A sample may span several."""
    ends = list(accumulate(samples_ms))
    means = []
    for start, end in pairwise((*STAGES_MS, ends[-1])):
        done = sum(
            max(min(until, end) - max(until - ms, start), 0) / ms
            for until, ms in zip(ends, samples_ms, strict=True)
        )
        means.append((end - start) / done)
    return means


def recovery_ms(loaded_ms: float, resting_ms: list[float]) -> float:
    """How long after a load two thirds of its slowdown are gone. One sample follows each rest."""
    rested = statistics.median(resting_ms[len(resting_ms) // 2 :])
    near = rested + max(loaded_ms - rested, 0) / 3
    return next(n * (_REST_MS + rested) for n, ms in enumerate(resting_ms, 1) if ms <= near)


class LoadBench(Bench):
    def __init__(self, task: Json) -> None:
        super().__init__(task)
        dims = task["signature"]["dims"]
        width, wide = dims["hidden_size"], dims["intermediate_size"]

        def linear(inputs: int, outputs: int) -> Part:
            return Part(functional.linear, inputs, (_random(outputs, inputs, weight=True),))

        norm = Part(partial(functional.rms_norm, normalized_shape=(width,)), width)
        self.parts = [
            *(norm, linear(width, width * 3 // 2), linear(width, width)),
            *(norm, linear(width, 2 * wide), Part(functional.glu, 2 * wide), linear(wide, width)),
        ]

    def _layer(self, tokens: int) -> timing.Call:
        given = _random(tokens, self.parts[0].width)

        def call(_: int) -> torch.Tensor:
            hidden = given
            for function, width, weights in self.parts:
                hidden = function(hidden[:, :width], *weights)
            return hidden

        return call

    def warm_up(self) -> list[str]:
        if timing.device().type != "cuda":
            raise ProbeError("only a GPU has a power limit to measure")
        return [name for size in SIZES for name in timing.kernel_names(self._layer(size))]

    def sweep(self) -> Sweep:
        swept_ms = [sum(at_size) for at_size in zip(*map(_as_swept, self.parts), strict=True)]
        decode = self._layer(_DECODE_TOKENS)  # A graph does not keep its inputs alive.
        rest, _ = timing.replayer(decode, _REST_MS)
        points, ratios, recoveries = [], [], []
        timing.samples_ms(rest, _REST_SAMPLES)
        for tokens, layer_ms in zip(SIZES, swept_ms, strict=True):
            layer = self._layer(tokens)
            replay, repeats = timing.replayer(layer, _SAMPLE_MS)
            timing.samples_ms(rest, 3)
            loaded = timing.samples_ms(replay, round(_LOAD_MS / (repeats * layer_ms)))
            means = stage_means(loaded)
            recoveries.append(
                recovery_ms(means[-1], timing.samples_ms(replay, _REST_SAMPLES, rest))
            )
            ratios.append([round(ms / repeats / layer_ms, 4) for ms in means])
            times = [ms / repeats for ms in loaded[len(loaded) // 3 :]]
            points.append({"at": {"tokens": tokens}, **timing.summarize(times)})
        slowdown = {
            "tokens": list(SIZES),
            "stages_ms": list(STAGES_MS),
            "ratios": ratios,
            "recovery_ms": round(statistics.median(recoveries[1:]), 1),
        }
        return Sweep(points, {"tokens": SIZES[-1]}, {"slowdown": slowdown})
