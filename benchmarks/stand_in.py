"""A stand-in against its trace, in predictions: `python -m benchmarks.stand_in TRACE...`"""

import argparse
from pathlib import Path

import numpy as np

from simulation.config import Config
from simulation.predict import predict
from simulation.traffic.readers.reading import read
from simulation.traffic.standin.fitting import fit
from simulation.traffic.standin.generating import generate
from simulation.traffic.traffic import Traffic

FIGURES = [(metric, rank) for metric in ("ttft_ms", "tpot_ms") for rank in ("p50", "p90")]


def figures(traffic: Traffic, speedup: float) -> list[float]:
    assert traffic.arrival_us is not None, "The trace needs arrival times."
    config = Config(model="meta-llama/Meta-Llama-3.1-8B", gpu="H100-SXM")
    metrics = predict(config, traffic.workload(traffic.arrival_us / 1e6 / speedup)).metrics
    return [metrics[metric][rank] for metric, rank in FIGURES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--speedup", nargs="+", type=float, default=[1])
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    print("trace, speed-up: the error with seed 0 (mean ± deviation over seeds) of", *FIGURES)
    for path in arguments.traces:
        with path.open("rb") as file:
            original = read(file).traffic
        stand_in = fit(original)
        drawn = [generate(stand_in, len(original), seed) for seed in range(arguments.seeds)]
        for speedup in arguments.speedup:
            predicted = np.array([figures(traffic, speedup) for traffic in drawn])
            errors = predicted / figures(original, speedup) - 1
            cells = [f"{each[0]:+.1%} ({each.mean():+.1%} ± {each.std():.1%})" for each in errors.T]
            close = (np.abs(errors).max(axis=1) < 0.1).sum()
            print(f"{path.name}, {speedup:g}:", *cells, f"all within 10%: {close}/{len(drawn)}")


if __name__ == "__main__":
    main()
