"""One process's share of a plan. Started by `plans.run`, with the share's file and the lock's."""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from profiling.probe import Json, host_speed, ranks
from profiling.probe.engines import Adapter
from profiling.probe.errors import report_error
from profiling.probe.lines import take_stdout, write_line
from profiling.probe.results import failed, measured
from profiling.probe.turns import Turns

if TYPE_CHECKING:
    from profiling.probe.sweeps.bench import Bench


@contextmanager
def _bench(task: Json, share: Json) -> Iterator[Bench]:
    import torch

    from profiling.probe.sweeps.copy_bench import CopyBench
    from profiling.probe.sweeps.load_bench import LoadBench
    from profiling.probe.sweeps.program_bench import ProgramBench
    from profiling.probe.sweeps.slice_bench import SliceBench

    with torch.no_grad():
        if task["recipe"]["kind"] == "load":
            yield LoadBench(task)
        elif task["recipe"]["kind"] == "copy":
            yield CopyBench(task)
        elif task["recipe"]["kind"] == "slicing":
            yield SliceBench(task)
        elif _needs_no_engine(task):
            yield ProgramBench(task)
        else:
            config = share["models"][task["model"]]
            with Adapter(share["engine"]).bench_for(task, config) as bench:
                yield bench


def _needs_no_engine(task: Json) -> bool:
    recipe = task["recipe"]
    return recipe["kind"] == "program" and all(
        step["op"].startswith("aten.") for step in recipe["program"]["steps"]
    )


def _clean_up() -> None:
    """Free the GPU's memory. After a CUDA fault this raises, and the process ends."""
    import torch

    from profiling.probe.sweeps import timing

    gc.collect()
    timing.release_memory()
    if torch.cuda.is_initialized():
        torch.rand(1, device=timing.device()).item()  # A failed capture breaks the generator.


def _measure_one_by_one(share: Json, turns: Turns) -> Iterator[Json]:
    def warm_up(task: Json) -> list[str]:
        with _bench(task, share) as bench:
            return bench.warm_up()

    def measure(task: Json, kernels: list[str]) -> Json:
        with _bench(task, share) as bench, turns.alone():
            start = time.monotonic()
            return measured(task, bench.sweep(), time.monotonic() - start, kernels)

    ready = []
    for task in share["tasks"]:
        try:
            ready.append((task, warm_up(task)))
        except Exception as error:
            yield failed(task, report_error(error))
        _clean_up()
        gc.freeze()  # What is left is imports and compiled code, which slow each collection.
    turns.end_warm_up()
    turns.wait_for_warm_up()
    for task, kernels in ready:
        try:
            yield measure(task, kernels)
        except Exception as error:
            yield failed(task, report_error(error))
        _clean_up()


def _measure_host(share: Json, turns: Turns) -> Iterator[Json]:
    """All these signatures are parts of one running engine, and are timed together."""
    tasks = share["tasks"]
    try:
        config = share["models"][tasks[0]["model"]]
        with Adapter(share["engine"]).host_bench(tasks, config) as bench:
            bench.warm_up()
            turns.end_warm_up()
            with turns.alone():
                start = time.monotonic()
                sweeps, speed = host_speed.undisturbed(bench.sweeps, Path(share["speeds"]))
                seconds = (time.monotonic() - start) / len(tasks)
    except Exception as error:
        reason = report_error(error)
        yield from (failed(task, reason) for task in tasks)
        return
    for task, sweep in zip(tasks, sweeps, strict=True):
        if sweep.points:
            sweep.facts |= {"host_speed": speed} if speed else {}
            yield measured(task, sweep, seconds, [])
        else:
            yield failed(task, "the engine never went through this phase")


def main(share_path: str, lock_path: str) -> None:
    turns = Turns(lock_path)
    results = take_stdout()
    share = json.loads(Path(share_path).read_text())
    together = {"host": _measure_host, "collective": ranks.measure}
    measure = together.get(share["tasks"][0]["recipe"]["kind"], _measure_one_by_one)
    for line in measure(share, turns):
        write_line(line, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
