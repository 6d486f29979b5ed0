"""A small made-up trace, and ways to save and read one."""

import io
import json
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import Question
from simulation.traffic.readers.reading import read
from simulation.traffic.traffic import Traffic

START = datetime(2023, 11, 16, 23, 59, 50, 250_000)  # The trace crosses midnight.
REQUESTS = [(0.0, 374, 44), (4.314, 1396, 109), (4.5, 12, 1), (12.125, 20879, 1055), (70.0, 91, 16)]
AZURE = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"]
VIDUR = ["arrived_at", "num_prefill_tokens", "num_decode_tokens"]


def dated(spell=str):
    return [[spell(START + timedelta(seconds=at)), *lengths] for at, *lengths in REQUESTS]


def text(header, rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(map(str, row)) + newline for row in [header, *rows] if row)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_file(content, name="trace.csv"):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    file.name = name
    return file


def load(content, uploaded=True, **options):
    return read(as_file(content), ReadOptions(**options), uploaded=uploaded)


def asked(content, **options):
    """The field and the choices of the question that a file gets."""
    with pytest.raises(Question) as question:
        load(content, **options)
    return question.value.field, question.value.choices


def log(name):
    return (Path(__file__).parent / "logs" / name).read_bytes()


def rows_of(reading):
    traffic = reading.traffic
    times = [None] * len(traffic) if traffic.arrival_us is None else traffic.arrival_us / 1e6
    return list(zip(times, traffic.input_tokens, traffic.output_tokens, strict=True))


def bench_result(**changes):
    """Three requests and one that failed. A key set to None is left out."""
    result = {
        "model_id": "acme/tiny",
        "request_rate": 2.0,
        "completed": 3,
        "duration": 2.0,
        "total_input_tokens": 601,
        "total_output_tokens": 7,
        "input_lens": [100, 200, 50, 301],
        "output_lens": [3, 1, 0, 3],
        "ttfts": [0.01, 0.02, 0.0, 0.06],
        "itls": [[0.004, 0.006], [], [], [0.01, 0.02]],
        "start_times": [100.5, 100.0, 100.7, 101.25],
        "errors": ["", "", "timed out", ""],
        "generated_texts": ["a secret reply"] * 4,
        "mean_ttft_ms": 30.0,
        "median_ttft_ms": 20.0,
        "p99_ttft_ms": 59.2,
    } | changes
    return json.dumps({key: value for key, value in result.items() if value is not None})


def bursty_traffic(size=1000, seed=0):
    """Quiet, then ten times as fast with longer prompts. Long prompts get short replies."""
    random = np.random.default_rng(seed)
    busy = np.arange(size) >= size // 2
    inputs = np.rint(random.lognormal(6 + busy, 0.5)).astype(np.int64)
    outputs = np.rint(1e5 / inputs * random.lognormal(0, 0.2, size)).astype(np.int64)
    times = np.rint(np.cumsum(random.exponential(np.where(busy, 1e5, 1e6)))).astype(np.int64)
    return Traffic(inputs, outputs, times - times[0])


def bursty_text():
    traffic = bursty_traffic()
    columns = traffic.arrival_us / 1e6, traffic.input_tokens, traffic.output_tokens
    return text(VIDUR, zip(*columns, strict=True))
