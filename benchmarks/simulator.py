"""The simulator's speed and memory, with AISimulate's beside it if that is installed.

    python -m benchmarks.simulator [--aisimulate PATH_OF_ITS_COMMAND]

Each case runs in a process of its own, on the shipped measurements. It times the simulation with
its metrics, and then the whole prediction, whose error band takes further simulations.
docs/simulator.md has the results.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import django
import numpy as np

from simulation.core.metrics import summarize
from simulation.core.simulator import simulate
from simulation.core.workload import Workload

MODEL = "meta-llama/Meta-Llama-3.1-8B"
RATE, INPUT_TOKENS, OUTPUT_TOKENS, MAX_MODEL_LEN = 8, 1024, 256, 16384
REPEATS = 3  # the fastest counts


@dataclass(frozen=True)
class Case:
    name: str
    requests: int
    rate: float = RATE
    config: dict[str, Any] = field(default_factory=dict)
    shares_prefixes: bool = False
    engine: str = "vllm"

    def workload(self) -> Workload:
        rng, size = np.random.default_rng(0), self.requests
        prefixes: dict[str, Any] = {}
        if self.shares_prefixes:
            prefixes = {"prefix_id": rng.integers(1000, size=size), "prefix_tokens": [768] * size}
        return Workload(
            arrival_s=rng.exponential(1 / self.rate, size).cumsum(),
            input_tokens=np.full(size, INPUT_TOKENS),
            output_tokens=np.full(size, OUTPUT_TOKENS),
            **prefixes,
        )


BASELINE = Case("Baseline", 100_000)
CASES = [
    Case("Baseline", 1000),
    Case("Baseline", 10_000),
    BASELINE,
    Case("Baseline", 1_000_000),
    Case("0.1 requests a second", 10_000, rate=0.1),
    Case("Overloaded: 100 a second", 100_000, rate=100),
    Case("1,000 shared prefixes", 100_000, shares_prefixes=True),
    *(
        Case(
            f"256 replicas, {router}",
            500_000,
            rate=256 * RATE,
            config={"replicas": 256, "router": router},
            shares_prefixes=router == "prefix_affinity",
        )
        for router in ("round_robin", "least_loaded", "prefix_affinity")
    ),
    Case("Baseline on SGLang", 100_000, engine="sglang"),
]


def prepare(case: Case) -> tuple[Callable[[], int], Callable[[], int]]:
    """The case's simulation and whole prediction, with the database and compiled code loaded."""
    django.setup()
    from dooly_web.command import prepare_database
    from simulation.config import Config
    from simulation.deployment import resolve
    from simulation.predict import predict

    prepare_database()
    length = {"context_length" if case.engine == "sglang" else "max_model_len": MAX_MODEL_LEN}
    fields = {"model": MODEL, "gpu": "H100-SXM", "engine": case.engine, "engine_args": length}
    config, workload = Config.model_validate(fields | case.config), case.workload()
    predict(config, Case("", 10).workload())
    deployment = resolve(config)
    inputs = workload, deployment.settings, deployment.step_costs()
    return (
        lambda: summarize(simulate(*inputs, **case.config))["completed"],
        lambda: predict(config, workload).metrics["completed"],
    )


def measure(case: Case) -> tuple[float, float, float]:
    """CPU seconds to simulate and to predict, and the whole process's peak memory in MB."""

    def seconds(run: Callable[[], int]) -> float:
        start = time.process_time()
        assert run() == case.requests
        return time.process_time() - start

    repeats = REPEATS if case.requests <= BASELINE.requests else 1
    simulating, predicting = (min(seconds(run) for _ in range(repeats)) for run in prepare(case))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return simulating, predicting, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def speedup(threads: int) -> float:
    """How many times sooner than one thread these finish a baseline run each."""
    run, seconds = prepare(BASELINE)[0], []
    for count in (1, threads):
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda _: run(), range(threads)))
        seconds.append(time.perf_counter() - start)
    return seconds[0] / seconds[1]


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def cpu_seconds(command: list[str], **environment: str) -> float:
    before = os.times()
    subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
    return sum(os.times()[2:4]) - sum(before[2:4])


def aisimulate_seconds(command: str, requests: int, folder: Path) -> float:
    tokens = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    scheduler = {"max_batched_tokens": 8192, "max_sequences": 1024}
    config = {
        "traffic": {
            "source": {"type": "synthetic", **tokens},
            "load": {"type": "poisson", "requests_per_second": RATE},
            "stop": {"requests": requests},
        },
        "engine": {
            "mode": "aggregated",
            "model": MODEL,
            "hardware": "h100_sxm",
            "backend": "vllm",
            "context_length": MAX_MODEL_LEN,
            "workers": {"aggregated": {"scheduler": scheduler}},
        },
    }
    path, output = folder / "aisimulate.yaml", folder / "aisimulate"
    path.write_text(json.dumps(config))
    words = [command, "predict", f"--config={path}", f"--output-dir={output}", "--overwrite"]
    seconds = cpu_seconds(words, HF_HUB_OFFLINE="1")
    assert json.loads((output / "prediction.json").read_text())["completed_requests"] == requests
    return seconds


def compare(aisimulate: str, folder: Path) -> None:
    """The two take turns on the baseline. AISimulate runs two sizes, so its start-up cancels."""
    few, many = 1000, 41_000
    rounds = [
        (
            aisimulate_seconds(aisimulate, few, folder),
            aisimulate_seconds(aisimulate, many, folder),
            in_new_process(measure, BASELINE)[0],
        )
        for _ in range(REPEATS)
    ]
    few_s, many_s, our_s = np.min(rounds, axis=0)
    theirs, ours = (many - few) / (many_s - few_s), BASELINE.requests / our_s
    print(f"Requests per CPU s: AISimulate {theirs:,.0f}, Dooly {ours:,.0f}, {ours / theirs:.0f}x")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--aisimulate", metavar="COMMAND")
    options = parser.parse_args()
    os.environ.update(
        DOOLY_HOME=str(folder / "home"),
        DJANGO_SETTINGS_MODULE="dooly_web.settings",
        NUMBA_CACHE_DIR=str(folder / "numba"),
    )
    warm_up = [sys.executable, "-c", "from simulation.core.simulator import warm_up; warm_up()"]
    print(f"Start-up: {cpu_seconds(warm_up):.1f} CPU s to compile, then {cpu_seconds(warm_up):.1f}")
    print("\n| Case | Requests | Simulation, s | Requests per s | Prediction, s | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in CASES:
        seconds, whole, megabytes = in_new_process(measure, case)
        cells = f"{seconds:.3g} | {case.requests / seconds:,.0f} | {whole:.3g} | {megabytes:,.0f}"
        print(f"| {case.name} | {case.requests:,} | {cells} |", flush=True)
    print(f"\nTwo threads: {in_new_process(speedup, 2):.2f} times as fast as one")
    if options.aisimulate:
        compare(options.aisimulate, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
