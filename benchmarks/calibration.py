"""Scores calibrations on runs that they did not see: python -m benchmarks.calibration

Each shipped recording is calibrated on one run, and its other runs are predicted. So are the other
recordings of its machine.
"""

import argparse
from dataclasses import replace
from statistics import fmean

from tabulate import tabulate

from benchmarks.scratch import scratch_database
from simulation import calibrations
from simulation.bands import METRICS, stored_sizes
from simulation.planning.calibrate import calibrate, restore, start
from simulation.planning.evidence import Evidence
from simulation.validation import coverage


def calibrated_on(recording, run):
    evidence = [Evidence.of(run, recording.runs[run].workload, recording.runs[run].samples)]
    answer = calibrate(start(recording.config, evidence), evidence)
    return restore(recording.name, recording.name, answer)


def scored(recording, without, calibration=None):
    from simulation.validation import scoring

    calibrations.set_finder(lambda _: calibration)
    own = calibration and {"calibration": calibration.id, "host_speed": None}
    config = recording.config.model_copy(update=own)
    runs = {
        name: replace(run, steps=())
        for name, run in recording.runs.items()
        if name != without and not name.endswith(scoring.REPEAT)
    }
    return scoring.validate(replace(recording, config=config, runs=runs))


def percents(*validations):
    return [
        f"{fmean(each['score'][m] for each in own):.1%}" for m in METRICS for own in validations
    ]


def bands(validations):
    found = coverage.within(list(coverage.misses(validations)), stored_sizes()).values()
    return ", ".join(f"{each['inside']:.0%} in ±{each['median_band']:.1%}" for each in found)


def report(run):
    from simulation.validation import recordings

    every = [recordings.read(path) for path in recordings.shipped_paths()]
    # A calibration is of one engine that has the GPU to itself.
    usable = [each for each in every if run in each.runs and len(each.runs) > 1 and not each.others]
    found = [calibrated_on(each, run) for each in usable]
    before = [scored(each, run) for each in usable]
    after = [scored(each, run, own) for each, own in zip(usable, found, strict=True)]
    rows = [
        [own.name, *percents([old], [new]), " ".join(f"{f:.2f}" for f in own.factors)]
        + ["suspect" * own.config_suspect]
        for own, old, new in zip(found, before, after, strict=True)
    ]
    rows.append(["Mean", *percents(before, after)])
    print(tabulate(rows, ["Recording", "TTFT", "after", "TPOT", "after", "Factors", ""]))
    print(f"Bands: {bands(before)} before, and {bands(after)} after.")

    machines = [(coverage.machine_of(each), each["config"]["engine"]) for each in before]
    pairs = [
        (old, scored(each, run, other))
        for each, old, machine in zip(usable, before, machines, strict=True)
        for other, theirs in zip(found, machines, strict=True)
        if machine == theirs and other.config.model != each.config.model
    ]
    before, after = zip(*pairs, strict=True)
    scores = "TTFT {} to {}, and TPOT {} to {}".format(*percents(before, after))
    print(f"For another model on the same machine, {len(pairs)} pairs: {scores}.")
    print(f"Bands: {bands(before)} before, and {bands(after)} after.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["chat-heavy"], help="those to calibrate on")
    chosen = parser.parse_args().runs
    with scratch_database():
        for each in chosen:
            report(each)
