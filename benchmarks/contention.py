"""Whether `dooly contend` follows a load, and slows a workload as that load did.

    python -m benchmarks.contention [--rounds 6]

It needs stress-ng and an otherwise idle Linux machine. The original load is Python processes that
spin in varying numbers. Their use of the CPU is recorded, and replayed. It exits with 1 if the
replay is over 8 points off that, or the workload's slowdown differs by over 10 points.

A virtual machine's own speed drifts by as much within minutes, so the two alternate in rounds.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STEP_S, STEPS = 5, 6  # Of a round.
CORES = len(os.sched_getaffinity(0))


def busy_s() -> float:
    """Of the whole machine, by the kernel's count and not the stressors' own."""
    user, nice, system, _, _, irq, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")


def spin(number: int, shares: list[float], start: float) -> None:
    for step, share in enumerate(shares, 1):
        duty = min(max(share * CORES - number, 0), 1)
        while (now := time.monotonic()) < start + step * STEP_S:
            while time.monotonic() < now + 0.02 * duty:
                sum(range(100))
            time.sleep(0.02 * (1 - duty))


def watch(steps: int) -> tuple[np.ndarray, float]:
    """Others' share of the CPU in each step, and the mean time of a small piece of work."""
    start, shares, pieces = time.monotonic(), [], []
    for step in range(1, steps + 1):
        before = busy_s() - time.process_time()
        while (begun := time.monotonic()) < start + step * STEP_S:
            time.sleep(0.005)  # As a server's threads do, it waits and must get a core again.
            sorted(range(50_000), key=str)
            pieces.append(time.monotonic() - begun - 0.005)
        shares.append((busy_s() - time.process_time() - before) / STEP_S / CORES)
    return np.array(shares), float(np.mean(pieces))


def one_round(shares: list[float]) -> tuple[float, float, float, float]:
    """The replay's error, and the work's time: alone, under the original, and under the replay."""
    idle, quiet = watch(2)
    if idle.max() > 0.05:
        sys.exit(f"The machine is {idle.max():.0%} busy already.")
    start = time.monotonic()
    for number in range(CORES):
        multiprocessing.Process(target=spin, args=(number, shares, start), daemon=True).start()
    original, loaded = watch(len(shares))
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as trace:
        rows = (f"{STEP_S * step},{max(share, 0):.4f}" for step, share in enumerate(original))
        print("time_s,cpu_load", *rows, sep="\n", file=trace, flush=True)
        command = [sys.executable, "-m", "dooly_web", "contend", trace.name]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as contend:
            if "Replaying.\n" not in (contend.stderr or ()):
                sys.exit("dooly contend did not start.")
            replayed, under_replay = watch(len(shares))
            contend.communicate()
    return float(np.abs(replayed - original).mean()), quiet, loaded, under_replay


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    loads = np.random.default_rng(0).uniform(0.1, 0.95, (parser.parse_args().rounds, STEPS))
    error, quiet, loaded, under_replay = np.mean([one_round(row) for row in loads.tolist()], axis=0)
    print(f"CPU use: {100 * error:.1f} points off, on average")
    print(f"Slowdown: {loaded / quiet - 1:.0%}, and replayed {under_replay / quiet - 1:.0%}")
    return int(error > 0.08 or abs(under_replay - loaded) / quiet > 0.1)


if __name__ == "__main__":
    sys.exit(main())
