"""Time and memory of reading traces: `python -m benchmarks.workloads [--week]`."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.reading import read

CHUNK = 100_000
WEEK_ROWS = 27_000_000
RATE = WEEK_ROWS / (7 * 86400)
# A header, and a row made of a date, seconds, milliseconds, two lengths and an id.
FORMATS = {
    "azure": ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "{0}+00:00,{3},{4}\n"),
    "vidur": ("arrived_at,num_prefill_tokens,num_decode_tokens\n", "{1},{3},{4}\n"),
    "mooncake": (
        "",
        '{{"timestamp": {2}, "input_length": {3}, "output_length": {4}, "hash_ids": [0, {5}]}}\n',
    ),
    "sessions": (
        "arrival_s,input_tokens,cached_tokens,output_tokens,session_id\n",
        "{1},{3},512,{4},s{4}\n",
    ),
}


def write(path: Path, name: str, rows: int) -> None:
    header, row = FORMATS[name]
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(header)
        for start in range(0, rows, CHUNK):
            ids = np.arange(start, start + CHUNK)
            us = (ids / RATE * 1e6).astype(np.int64)
            dates = (np.datetime64("2024-05-10", "us") + us).astype(str)
            columns = (dates, us / 1e6, us // 1000, *random.integers(513, 1025, (2, CHUNK)), ids)
            file.writelines(map(row.format, *(column.tolist() for column in columns)))


def measure(path: Path, options: ReadOptions) -> str:
    started = time.process_time()
    with path.open("rb") as file:
        traffic = read(file, options).traffic
    stored, seconds = len(traffic.to_bytes()), time.process_time() - started
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{len(traffic):>9,} kept  {seconds:6.1f} CPU s  {peak_mib:5.0f} MiB peak  "
        f"{stored / len(traffic):4.1f} bytes a request"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--week", action="store_true", help="also an hour of 27 million rows")
    cases = [(name, rows, ReadOptions()) for name in FORMATS for rows in (200_000, 2_000_000)]
    if parser.parse_args().week:
        cases.append(("azure", WEEK_ROWS, ReadOptions(start_s=3 * 86400, duration_s=3600)))
    with tempfile.TemporaryDirectory() as folder:
        for name, rows, options in cases:
            write(path := Path(folder) / "trace", name, rows)
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # for a peak of its own
                print(f"{name:9}{rows:>11,} rows", pool.apply(measure, (path, options)), flush=True)


if __name__ == "__main__":
    main()
