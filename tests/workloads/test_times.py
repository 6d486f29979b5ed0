"""A log's arrival times, wherever it keeps them."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from simulation.traffic.readers import rows
from tests.workloads.files import asked, json_lines, load, log, text, workbook

TOKENS = ["input_tokens", "output_tokens"]
START = datetime(2026, 3, 14, 23, 50, 7)
OFFSETS = [0, 61, 590, 700, 40_000, 90_000, 90_004, 200_000]  # across three midnights
MOMENTS = [START + timedelta(seconds=offset) for offset in OFFSETS]
LATENCIES = [3109, 778, 1030, 2500, 400, 1800, 90, 2999]


def table(**columns):
    """Each column is a list, a format for `strftime`, or a function of the moment."""

    def cells(spell):
        if isinstance(spell, list):
            return spell
        return [at.strftime(spell) if isinstance(spell, str) else spell(at) for at in MOMENTS]

    body = [[*row, 500, 50] for row in zip(*map(cells, columns.values()), strict=True)]
    return [[*columns, *TOKENS], *body]


def csv(**columns):
    header, *body = table(**columns)
    return text(header, body, ";")


def times(content, **options):
    reading = load(content, **options)
    assert reading.skipped.count == 0
    return (reading.traffic.arrival_us / 1e6).tolist()


def unix(at):
    return at.replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "name, options, requests, span",
    [
        ("date-time-five-days.csv", {}, 120, 373_197),
        ("duration-as-time.csv", {}, 60, 590),
        ("dotted-us.csv", {"date_order": "month-first"}, 300, 1281),
    ],
)
def test_a_log_has_its_known_span(name, options, requests, span):
    reading = load(log(name), **options)
    assert (len(reading.traffic), reading.traffic.duration_s) == (requests, span)
    assert reading.warnings == []


DAY, CLOCK = "%Y-%m-%d", "%H:%M:%S"
APART = {
    "usual": {"Date": DAY, "Time": CLOCK},
    "time first": {"timestamp": CLOCK, "day": DAY},
    "German": {"Datum": "%d.%m.%Y", "Uhrzeit": CLOCK},
    "American": {"request_date": "%m/%d/%Y", "request_time": "%I:%M:%S %p"},
    "Finnish": {"date": "%d.%m.%Y", "time": "%H.%M.%S"},
    "AM apart": {"date": DAY, "time": "%I:%M:%S", "half": "%p"},
    "named month": {"log_date": "%d %b %Y", "log_time": CLOCK},
    "partition": {"dt": "%Y%m%d", "time_of_day": CLOCK},
    "date at midnight": {"date": f"{DAY} 00:00:00", "time": f"1900-01-01 {CLOCK}"},
    "date called timestamp": {"timestamp": DAY, "time": CLOCK},
    "with an end": {"date": DAY, "start_time": CLOCK, "end_time": ["00:00:01"] * 8},
    "with a duration": {"date": DAY, "time": CLOCK, "duration": ["00:00:03"] * 8},
    "with a version": {"api_version": ["2024-02-01"] * 8, "date": DAY, "time": CLOCK},
    "with an offset": {"date": DAY, "time": f"{CLOCK}+09:00"},
    "hours": {"date": DAY, "hour": "%-H", "minute": "%-M", "second": "%-S"},
    "years": {"year": "%Y", "month": "%-m", "day": "%-d", "time": CLOCK},
    "all apart": {"year": "%Y", "month": "%b", "day": "%d", "hour": "%H", "min": "%M", "sec": "%S"},
    "date once": {"date": ["2026-03-14", "", "", "2026-03-15", "", "2026-03-16", "", "2026-03-17"]}
    | {"time": CLOCK},
    "beside the whole": {"date": DAY, "time": CLOCK, "timestamp": f"{DAY} {CLOCK}"},
}


@pytest.mark.parametrize("batch_rows", [3, 1000])
@pytest.mark.parametrize("way", APART)
def test_a_date_and_a_time_in_separate_columns_are_joined(monkeypatch, way, batch_rows):
    monkeypatch.setattr(rows, "BATCH_ROWS", batch_rows)
    assert times(csv(**APART[way])) == OFFSETS


@pytest.mark.parametrize(
    "clock",
    [
        datetime.time,
        lambda at: at - at.replace(hour=0, minute=0, second=0),
        lambda at: datetime.combine(date(1900, 1, 1), at.time()),
    ],
)
def test_they_are_joined_in_a_workbook(clock):
    assert times(workbook(Log=table(Date=datetime.date, Time=clock))) == OFFSETS


def test_they_are_joined_in_json_in_a_known_format_and_whichever_is_chosen():
    header, *body = table(date=DAY, time=CLOCK)
    assert times(json_lines(dict(zip(header, row, strict=True)) for row in body)) == OFFSETS
    assert times(text(["Day", "TIMESTAMP", "ContextTokens", "GeneratedTokens"], body)) == OFFSETS
    for column in ("date", "time"):
        assert times(text(header, body), time_column=column) == OFFSETS


def test_numbers_beside_a_date_are_asked_about():
    content = csv(date=DAY, time="%H%M%S")
    given = {"time_column": "time"}
    assert asked(content)[0] == "time_column"
    assert asked(content, **given)[0] == "date_column"
    assert "hhmmss" in asked(content, **given, date_column="date")[1]
    assert times(content, **given, date_column="date", time_unit="hhmmss") == OFFSETS


def test_a_count_of_days_and_two_dates_are_asked_about():
    counted = csv(day=lambda at: at.day - 13, time=CLOCK)
    assert asked(counted) == ("date_column", ["day", "none"])
    assert times(counted, date_column="day") == OFFSETS
    two = csv(billing_date=["2026-04-01"] * 8, date=DAY, time=CLOCK)
    assert asked(two)[0] == "date_column"


@pytest.mark.parametrize(
    "zones, spell",
    [
        (["Europe/Berlin", "America/New_York", "Asia/Kolkata", "UTC"], lambda at: at.tzinfo.key),
        (["Europe/Berlin", "America/New_York", "Asia/Kolkata", "UTC"], "{:%z}".format),
        (["Asia/Kolkata", "America/Denver"], lambda at: at.utcoffset().total_seconds() / 3600),
    ],
)
def test_a_column_of_zones_is_applied(zones, spell):
    local = [at.replace(tzinfo=UTC).astimezone(ZoneInfo(z)) for at, z in zip(MOMENTS, zones * 4)]  # noqa: B905
    columns = {"date": [at.date() for at in local], "time": [at.time() for at in local]}
    assert times(csv(**columns, timezone=list(map(spell, local)))) == OFFSETS


@pytest.mark.parametrize("change", [datetime(2026, 3, 29, 1), datetime(2026, 10, 25, 1)])
def test_a_zone_carries_a_log_over_the_change_of_the_clocks(change):
    moments = [change.replace(tzinfo=UTC) + timedelta(seconds=s) for s in (-900, -1, 5, 900, 4000)]
    local = [f"{at.astimezone(ZoneInfo('Europe/Berlin')):{DAY} {CLOCK}}" for at in moments]
    assert times(csv(timestamp=local, tz=["Europe/Berlin"] * 5)) == [0, 899, 905, 1800, 4900]


@pytest.mark.parametrize("zones", [["PST", "CST"], ["Asia/Tokyo", "America/Denver"]])
def test_zones_that_are_unknown_or_the_users_are_asked_about(zones):
    content = csv(timestamp=str, timezone=zones * 4)
    assert asked(content)[0] == "zone_column"
    assert times(content, zone_column="none") == OFFSETS
    assert times(csv(timestamp=f"{DAY}T{CLOCK}Z", timezone=zones * 4)) == OFFSETS
    assert times(csv(timestamp=str, zone=["us-east-1a", "us-east-1b"] * 4)) == OFFSETS


@pytest.mark.parametrize("batch_rows", [1, 1000])
@pytest.mark.parametrize("step", [1, -1])
def test_times_of_day_go_on_past_midnight(monkeypatch, batch_rows, step):
    monkeypatch.setattr(rows, "BATCH_ROWS", batch_rows)
    clocks = ["23:50:00", "23:59:50", "00:00:02", "23:59:59", "00:10:00", "01:00:00"]
    assert times(csv(time=clocks[::step])) == [0, 590, 599, 602, 1200, 4200]


def test_times_of_day_that_go_back_by_hours_are_asked_about():
    content = csv(time=["09:00:00", "12:00:01", "17:00:00", "09:00:05", "10:00:00"])
    assert asked(content) == ("earlier_time", ["next-day", "same-day"])
    assert times(content, earlier_time="next-day")[-1] == 25 * 3600
    assert times(content, earlier_time="same-day")[-1] == 8 * 3600


def test_a_system_log_goes_on_into_the_new_year():
    assert times(csv(time=["Dec 31 23:59:58", "Jan 1 00:00:03"])) == [0, 5]


LATENCY_NAMES = ["time", "Time (ms)", "time_s", "request_time", "duration", "ttft", "response_time"]


@pytest.mark.parametrize("name", LATENCY_NAMES)
def test_a_latency_is_not_taken_for_the_arrival(name):
    for arrival in ({"logged_at": str}, {"when": str}, {"ts": unix}, {"event_epoch": unix}):
        assert times(csv(**{name: LATENCIES}, **arrival)) == OFFSETS
    for cells in ([f"{ms} ms" for ms in LATENCIES], [""] * 8):
        assert times(csv(**{name: cells}, logged_at=str)) == OFFSETS
    assert asked(csv(**{name: LATENCIES}))[0] == "time_column"
    assert asked(csv(**{name: LATENCIES}, offset=OFFSETS))[0] == "time_column"


@pytest.mark.parametrize(
    "columns",
    [
        {"time_ms": sorted(LATENCIES), "logged_at": str},
        {"time": [f"00:00:0{ms / 1000}" for ms in LATENCIES], "finished_at": str},
        {"completed_at": str},
        {"created_at": [START + timedelta(seconds=ms // 9) for ms in LATENCIES], "logged_at": str},
        {"request_time_ms": sorted(LATENCIES)},
        {"time_ms": [800] * 8},
    ],
)
def test_a_time_that_may_be_no_arrival_is_asked_about(columns):
    assert asked(csv(**columns))[0] == "time_column"


def test_the_start_is_chosen_among_several_times():
    later = [at + timedelta(milliseconds=ms) for at, ms in zip(MOMENTS, LATENCIES, strict=True)]
    content = csv(createdAt=later, startTime=str, completionStartTime=later, endTime=later)
    assert times(content) == OFFSETS


@pytest.mark.parametrize(
    "spelling, order, choices",
    [
        ("%d.%m.%Y", "day-first", ["day-first", "month-first"]),
        ("%m.%d.%Y", "month-first", ["day-first", "month-first"]),
        ("%m-%d-%Y", "month-first", ["day-first", "month-first"]),
        ("%y/%m/%d", "year-first", ["day-first", "year-first"]),
        ("%y-%m-%d", "year-first", ["day-first", "year-first"]),
        ("%y-%b-%d", "year-first", ["day-first", "year-first"]),
        ("%d.%m.%y", "day-first", ["day-first", "month-first", "year-first"]),
    ],
)
def test_the_order_of_a_date_is_never_guessed(spelling, order, choices):
    days = [date(2024, 3, day).strftime(spelling) for day in (4, 5)]
    joined = csv(timestamp=[f"{day} 10:00:01" for day in days])
    for content in (joined, csv(date=days, time=["10:00:01"] * 2)):
        assert asked(content) == ("date_order", choices)
        assert times(content, date_order=order) == [0, 86400]


def test_a_short_year_before_a_named_month_is_asked_about_across_the_end_of_a_month():
    content = csv(timestamp=["24-Mar-31 10:00:01", "24-Apr-01 10:00:01"])
    assert asked(content) == ("date_order", ["day-first", "year-first"])
    assert times(content, date_order="year-first") == [0, 86400]


def test_the_dotted_log_is_asked_about():
    assert asked(log("dotted-us.csv")) == ("date_order", ["day-first", "month-first"])


@pytest.mark.parametrize("spelling, tick", [(f"{DAY} %H:%M", 60), (f"{DAY} {CLOCK}", 1)])
def test_requests_with_rounded_times_do_not_arrive_in_bunches(spelling, tick):
    moments = [START.replace(second=0) + timedelta(seconds=tick * n / 20) for n in range(400)]
    content = csv(timestamp=[at.strftime(spelling) for at in moments])
    gaps = np.diff(times(content))
    assert gaps.mean() == pytest.approx(tick / 20, rel=0.06)
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.15)
    assert len(set(times(content, rounded_times="keep"))) == 20


@pytest.mark.parametrize("per_input, per_output", [(0, 0.02), (0.002, 0.01), (0.001, 0)])
def test_a_log_sorted_by_latency_is_told_from_one_sorted_by_arrival(per_input, per_output):
    random = np.random.default_rng(0)
    lengths = random.integers([100, 20], [2000, 500], (60, 2))
    latencies = (0.05 + lengths @ [per_input, per_output]) * random.lognormal(0, 0.15, 60)
    by_latency = sorted(zip(latencies.round(4), *lengths.T, strict=True))
    assert asked(text(["time_s", *TOKENS], by_latency))[0] == "time_column"
    by_arrival = zip(np.sort(latencies).round(4), *lengths.T, strict=True)
    assert times(text(["time_s", *TOKENS], by_arrival))[-1] == pytest.approx(
        np.ptp(latencies), abs=1e-3
    )
