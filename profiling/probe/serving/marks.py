"""Notes the time at which an engine's own methods begin and end.

Times are `time.monotonic()`, which all processes of a machine share.
"""

import functools
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from profiling.probe import Json
from profiling.probe.sweeps import timing


def nothing(*_: Any) -> None:
    pass


def wrap(owner: Any, name: str, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Call `before` with a method's arguments, and `after` with its result and its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        before(*args)
        result = method(*args, **kwargs)
        after(result, *args)
        return result

    setattr(owner, name, wrapper)


def gpu_ms(events: Json) -> Json:
    """When the GPU reached each mark, counted from the step's first work there."""
    return {name: events["prepare"].elapsed_time(event) for name, event in events.items()}


class StepLog:
    def reset(self, time_gpu: bool, stall_ms: float) -> None:
        """With `time_gpu`, note the GPU's times too, and hold it up before each step if asked."""
        self.time_gpu, self.stall_ms = time_gpu and torch.cuda.is_available(), stall_ms
        self.steps: list[Json] = []
        self.step: Json = {"events": {}}
        self.received: dict[str, float] = {}
        self.queued: dict[str, float] = {}
        self.compiled = 0

    def count_compiles(self) -> None:
        """Of Triton's kernels, each of which holds a step up for half a second or so."""
        from triton.runtime.jit import JITFunction

        def count(*_: Any) -> None:
            self.compiled += 1

        wrap(JITFunction, "_do_compile", count, nothing)

    def noted(self) -> Json:
        return {"received": self.received, "queued": self.queued, "compiled": self.compiled}

    def note(self, name: str) -> None:
        self.step[name] = monotonic()
        if self.time_gpu:
            self.step["events"][name] = timing.now_on_gpu()
            if name == "launch" and self.stall_ms:  # planning may have let the GPU catch up
                timing.stall(self.stall_ms / 3)

    def mark(self, name: str) -> Callable[..., None]:
        return lambda *_: self.note(name)

    def count_as_speculating(self, owner: Any, *names: str) -> None:
        self.count_in("speculating_s", owner, *names)

    def count_in(self, key: str, owner: Any, *names: str) -> None:
        """Add the time in these methods to that entry of the step."""

        def add(seconds: float) -> None:
            self.step[key] = self.step.get(key, 0.0) + seconds

        for name in names:
            wrap(owner, name, lambda *_: add(-monotonic()), lambda *_: add(monotonic()))

    def hold_up_gpu(self) -> None:
        if self.stall_ms and self.time_gpu:
            timing.stall(self.stall_ms)
