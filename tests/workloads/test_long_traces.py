import gzip
import io

import pytest
from django.core.management import CommandError, call_command

from simulation.inputs import BadInput
from simulation.traffic import limits
from simulation.traffic.readers import rows
from simulation.workloads.models import Upload
from tests.workloads.files import VIDUR, bench_result, json_lines, load, rows_of, text, workbook

LONG = [(second, second + 1, 5) for second in range(1000)]
CONTENT = text(VIDUR, LONG)
HASHED = json_lines([{"input_len": 48, "output_len": 1, "hash_ids": [1, 2, 3]}] * 40)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(rows, "BATCH_ROWS", 64)


@pytest.mark.parametrize("order", [LONG, LONG[::-1], LONG[1:] + LONG[:1]])
def test_a_window_counts_from_the_earliest_request_wherever_it_stands(order):
    reading = load(text(VIDUR, order), start_s=100, duration_s=50)
    assert rows_of(reading) == [(second, second + 101, 5) for second in range(50)]


def test_a_packed_file_is_read_again_when_its_earliest_request_comes_late():
    content = gzip.compress(text(VIDUR, LONG[::-1]).encode())
    assert rows_of(load(content, uploaded=False, duration_s=50)) == LONG[:50]


def test_a_sample_keeps_its_times_and_says_what_that_does_to_the_load():
    reading = load(CONTENT, sample=0.2)
    kept = rows_of(reading)
    assert 160 < len(kept) < 240
    assert len({tokens - at for at, tokens, _ in kept}) == 1
    assert "`speedup` of 5" in reading.warnings[0]
    assert kept == rows_of(load(CONTENT, sample=0.2)) != rows_of(load(CONTENT, sample=0.2, seed=1))


@pytest.mark.parametrize(
    "content, options, message",
    [
        (CONTENT, {"start_s": 5000}, "lasts 999.000 s"),
        (CONTENT, {"sample": 1e-9}, "sample holds no"),
        (CONTENT, {"num_requests": 5}, "Only a stand-in"),
        (text(VIDUR[1:], [(1, 2)]), {"duration_s": 5}, "no arrival times"),
        (bench_result(), {"sample": 0.5}, "read whole"),
    ],
    ids=range(5),
)
def test_a_selection_that_cannot_apply_is_refused(content, options, message):
    with pytest.raises(BadInput, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    "limit, content, message",
    [
        ("MAX_REQUESTS", CONTENT, "100 requests.*dooly import"),
        ("MAX_UPLOAD_LINES", CONTENT, "100 lines.*dooly import"),
        ("MAX_UNPACKED_BYTES", gzip.compress(b" " * 1000), "MiB unpacked"),
        ("MAX_WORKBOOK_BYTES", workbook(Sheet=[VIDUR]), "Save it as CSV"),
        ("MAX_BLOCKS", HASHED, "100 prefix blocks"),
        ("MAX_JSON_CHARACTERS", bench_result(), "100 characters"),
        ("MAX_CELL_CHARACTERS", CONTENT + "x" * 101, "100 characters"),
        ("MAX_COLUMNS", text(VIDUR * 40, LONG), "100 columns"),
    ],
    ids=range(8),
)
def test_a_file_past_a_limit_is_refused_by_name(monkeypatch, limit, content, message):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(BadInput, match=message):
        load(content)


@pytest.fixture
def run_import(db, tmp_path, monkeypatch):
    monkeypatch.setattr("dooly_web.command.prepare_database", lambda: None)

    def run(content, *arguments):
        (path := tmp_path / "week.csv").write_text(content)
        call_command("import", str(path), *arguments, stdout=(output := io.StringIO()))
        return output.getvalue()

    return run


def test_import_reads_a_window_of_a_file_too_long_to_upload(run_import, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_LINES", 100)
    monkeypatch.setattr(limits, "MAX_REQUESTS", 100)
    with pytest.raises(CommandError, match="--start-s and --duration-s, or --sample"):
        run_import(CONTENT)
    output = run_import(CONTENT, "--start-s", "600", "--duration-s", "60")
    upload = Upload.objects.get()
    assert (upload.name, upload.num_requests, upload.duration_s) == ("week.csv", 60, 59)
    assert f'{{"id": {upload.pk}}}' in output


def test_import_asks_for_options_by_their_flags(run_import):
    content = text(["arrival", "input_len", "output_len"], LONG)
    with pytest.raises(CommandError, match="Set --time-unit to one of"):
        run_import(content)
    with pytest.raises(CommandError, match="--sample: Input should be less than or equal to 1"):
        run_import(content, "--sample", "2")
    assert "0.999 s" in run_import(content, "--time-unit", "ms")
