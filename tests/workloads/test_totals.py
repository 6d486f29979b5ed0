"""Rows that stand for many requests."""

import json

import numpy as np
import pytest

from simulation.traffic.readers.outcome import BadFile
from simulation.traffic.sharing import reuse
from tests.workloads.files import asked, load, log, text

COUNTS = [20, 3, 0, 45, 8, 120]
TOKENS = ["input_tokens", "output_tokens"]


def report(count="num_requests", tokens=TOKENS, each=False, counts=COUNTS, minutes=range(6)):
    """Requests of 1,000 tokens in and 50 out."""
    rows = [
        (f"2026-03-01 09:{minute:02}:00", n, *(size * (1 if each else n) for size in (1000, 50)))
        for minute, n in zip(minutes, counts, strict=False)
    ]
    return text(["timestamp", count, *tokens], rows)


def is_expanded(reading):
    traffic = reading.traffic
    lengths = set(zip(traffic.input_tokens, traffic.output_tokens, strict=True))
    return (len(traffic), lengths, reading.skipped.count) == (sum(COUNTS), {(1000, 50)}, 0)


def test_the_aggregated_log_has_its_known_totals_and_no_bunches():
    reading = load(log("aggregated.csv"))
    traffic = reading.traffic
    assert (len(traffic), traffic.input_tokens.sum()) == (1200, 1_280_060)
    gaps = np.diff(traffic.arrival_us) / 1e6
    assert (gaps.mean(), gaps.std()) == pytest.approx((3, 3), rel=0.1)
    assert reading.read_as["bucket_s"] == 60


@pytest.mark.parametrize(
    "count", ["requests", "n_requests", "Request Count", "num_model_requests", "api_calls"]
)
def test_a_count_of_requests_is_known_by_its_usual_names(count):
    assert is_expanded(load(report(count)))


@pytest.mark.parametrize(
    "tokens, each",
    [
        (["avg_input_tokens", "avg_output_tokens"], True),
        (["prompt_tokens_mean", "completion_tokens_mean"], True),
        (["total_input_tokens", "total_output_tokens"], False),
        (["n_context_tokens_total", "n_generated_tokens_total"], False),
    ],
)
def test_a_name_says_whether_tokens_are_totals_or_means(tokens, each):
    assert is_expanded(load(report(tokens=tokens, each=each)))


def test_means_may_have_fractions():
    content = text(["requests", "avg_input_tokens", "avg_output_tokens"], [(4, 100.25, 7.5)])
    traffic = load(content).traffic
    assert (traffic.input_tokens.sum(), traffic.output_tokens.sum()) == (401, 30)


def test_tokens_that_do_not_grow_with_the_count_are_asked_about():
    assert asked(report(each=True)) == ("row_tokens", ["total", "mean"])
    assert is_expanded(load(report(each=True), row_tokens="mean"))


@pytest.mark.parametrize("count", ["count", "n", "requests_in_bucket", "SampleCount"])
def test_a_column_that_may_count_requests_is_used_or_asked_about(count):
    assert asked(report(count)) == ("count_column", [count, "none"])
    assert is_expanded(load(report(count), count_column=count))


def test_a_column_that_numbers_the_rows_is_asked_about_and_ones_change_nothing():
    numbered = report("request_count", each=True, counts=range(1, 7))
    assert asked(numbered)[0] == "count_column"
    assert len(load(numbered, count_column="none").traffic) == 6
    reading = load(report(counts=[1] * 6))
    assert (reading.traffic.duration_s, reading.warnings) == (300, [])


@pytest.mark.parametrize(
    "header, time",
    [
        (["usage_date_utc", *TOKENS], "2026-03-0{}"),
        (["bucket_start", *TOKENS], "2026-03-01 0{}:00"),
        (["timestamp", "sum_input_tokens", "sum_output_tokens"], "2026-03-01 0{}:00"),
    ],
)
def test_totals_with_no_count_are_not_read_as_huge_requests(header, time):
    assert (
        asked(text(header, [(time.format(n), 90_000, 4000) for n in (1, 2)]))[0] == "count_column"
    )


@pytest.mark.parametrize("hourly, bucket_s", [(False, 86400), (True, 3600)])
def test_a_report_may_have_a_row_for_each_day_or_hour(hourly, bucket_s):
    header = ["date", "hour" if hourly else "cost", "model", "requests", *TOKENS]
    body = [
        (f"2026-03-0{1 if hourly else place}", place, "gpt-4o", n, 1000 * n, 50 * n)
        for place, n in enumerate(COUNTS, 1)
    ]
    reading = load(text(header, body))
    assert (is_expanded(reading), reading.read_as["bucket_s"]) == (True, bucket_s)


def test_openais_usage_report_is_read_with_its_buckets_and_cached_tokens():
    result = {"input_tokens": 50_000, "input_cached_tokens": 32_000, "output_tokens": 2500}
    result |= {"num_model_requests": 50, "input_audio_tokens": 0}
    buckets = [
        {"start_time": at, "end_time": at + 3600, "results": [result] * models}
        for at, models in ((1772355600, 2), (1772359200, 0), (1772362800, 1))
    ]
    reading = load(json.dumps({"object": "page", "data": buckets, "has_more": False}))
    traffic = reading.traffic
    assert (len(traffic), reading.cached_tokens) == (150, 96_000)
    assert reuse(traffic).tokens.sum() == 149 * 640
    assert np.histogram(traffic.arrival_us / 1e6, [0, 3600, 7000, 10_800])[0].tolist() == [
        100,
        0,
        50,
    ]


@pytest.mark.parametrize("minutes", [[0], [0, 7, 10, 21, 38, 40]])
def test_rows_of_no_evident_duration_are_asked_about(minutes):
    assert asked(report(minutes=minutes))[0] == "bucket_s"
    assert load(report(minutes=minutes), bucket_s=1).traffic.duration_s < minutes[-1] * 60 + 1


def test_too_many_requests_are_refused_before_they_are_made_but_a_part_can_be_read():
    content = report(counts=[6 * 10**9, 12 * 10**9])
    for options in ({}, {"sample": 0.5}, {"duration_s": 60}):
        with pytest.raises(BadFile, match="5,000,000 requests.*window or a sample"):
            load(content, **options)
    sample = load(content, sample=1e-7).traffic
    assert (len(sample), sample.duration_s) == pytest.approx((1800, 120), rel=0.1)
    window = load(content, start_s=90, duration_s=1e-5).traffic
    assert len(window) == pytest.approx(2000, rel=0.1)
    assert set(window.input_tokens) == set(sample.input_tokens) == {1000}


@pytest.mark.parametrize("tokens", [TOKENS, ["prompt_tokens_total", "output_tokens_total"]])
@pytest.mark.parametrize(
    "counts, minutes",
    [
        (range(1000, 1600, 20), range(30)),
        (range(1600, 1000, -20), range(30, 0, -1)),  # newest first
        ([*range(1000, 1300, 20), *range(7, 300, 20)], range(30)),  # a restart
        ([n + more for n in range(20, 300, 20) for more in (0, 900)], sorted([*range(14)] * 2)),
    ],
)
def test_cumulative_counters_are_not_added_up(tokens, counts, minutes):
    content = report("requests_total", tokens, counts=counts, minutes=minutes)
    assert asked(content)[0] == "row_tokens"
    assert len(load(content, row_tokens="total").traffic) == sum(counts)


@pytest.mark.parametrize("count", ["total", "volume", "messages", "Anfragen"])
def test_a_column_of_any_name_that_the_tokens_grow_with_is_asked_about(count):
    assert asked(report(count)) == ("count_column", [count, "none"])
    assert is_expanded(load(report(count), count_column=count))


def test_huge_rows_a_minute_apart_are_asked_about_though_no_column_varies():
    content = report("volume", counts=[20] * 6)
    assert asked(content)[0] == "count_column"
    assert len(load(content, count_column="volume", row_tokens="total").traffic) == 120
    assert len(load(content, count_column="none").traffic) == 6


def test_what_grows_with_the_tokens_of_single_requests_is_not_asked_about():
    random = np.random.default_rng(0)
    turns, outputs = random.integers(1, 20, 60), random.integers(20, 500, 60)
    header = ["timestamp", "row", "messages", "latency_ms", "bytes", "cost", *TOKENS]
    body = [
        (f"2026-03-01 09:{at:02}:00", at, n, 20 * out, 1200 * n + 4 * out, n / 64, 300 * n, out)
        for at, (n, out) in enumerate(zip(turns, outputs, strict=True))
    ]
    assert len(load(text(header, body)).traffic) == 60


@pytest.mark.parametrize("counts", [[20] * 6, [20, 21, 20, 20, 21, 20], [20, 35]])
def test_lengths_that_one_request_could_have_are_not_taken_for_totals(counts):
    rows = [(f"2026-03-01 09:0{at}:00", n, 400 * n - 7100, 100) for at, n in enumerate(counts)]
    content = text(["timestamp", "requests", *TOKENS], rows)
    assert asked(content) == ("row_tokens", ["total", "mean"])
    assert load(content, row_tokens="mean").traffic.input_tokens.min() == 900
