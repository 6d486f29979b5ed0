"""Which columns say when a request arrived. Many that are named as times do not."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from simulation.traffic.readers import dates, names
from simulation.traffic.readers.columns import NEEDED, Columns
from simulation.traffic.readers.dates import DAY, HOUR, MINUTE, SECOND
from simulation.traffic.readers.numbers import is_number, numbers_in
from simulation.traffic.readers.zones import is_zone

MICROSECONDS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1e-3, "min": MINUTE, "h": HOUR, "d": DAY}
UNIX_YEARS = (1.2e15, 2.5e15)  # 2008 to 2049, in microseconds
IN_ORDER = 0.8  # of the steps from row to row
JUDGED_CELLS = 50

# Matched against each word of a name.
_NO_ARRIVAL = (
    "duration|elapsed|latency|ttft|tpot|e2e|took|response|first|last|end(ed|ing)?|endtime|stop.*"
    "|finish.*|complet.*|done|updated|modified|expir.*|deadline|ingest.*|export.*|signup|since"
)
_OF_TIME = ".*time.*|.*date.*|at|ts|epoch|unix|start.*|when"
_OF_DAYS = "date|day|dt|ds|datum|fecha|jour|weekday"
_OF_PERIODS = "bucket|period|window|interval|starting|hourly|daily"
# Web servers and gateways give these names to how long a request took.
_MAYBE_A_LATENCY = f"(request)?time{names.IN_UNIT}"
_PARTS = {
    "time": ("hours?(ofday)?|hr|hh", "min(ute)?s?", "sec(ond)?s?|ss"),
    "date": ("year", "month", "day"),
}
_TEMPLATES = {"time": {1: "{}:00", 2: "{}:{}", 3: "{}:{}:{}"}, "date": {3: "{}-{}-{}"}}
_DOTTED_CLOCK = re.compile(r"[012]?\d\.[0-5]\d\.[0-5]\d([.,]\d+)?")


def unix_units(value: float) -> list[str]:
    low, high = UNIX_YEARS
    return [unit for unit in ("s", "ms", "us", "ns") if low < value * MICROSECONDS[unit] < high]


def are_numbers(sample: Sequence[Any]) -> bool:
    numbers = [cell for cell in sample if is_number(cell)]
    # A count of milliseconds may look like 20260302 by chance, but not in every row.
    are_dates = numbers and all(dates.COMPACT.fullmatch(str(cell)) for cell in numbers)
    return len(numbers) * 2 >= len(sample) and not are_dates


def _kind(sample: Sequence[Any]) -> str | None:
    """A `moment` has a day and a time, and a `clock` only the time."""
    if not (sample := sample[:JUDGED_CELLS]):
        return None
    if are_numbers(sample):
        values = numbers_in(sample)
        return "unix" if values.size and unix_units(float(np.median(values))) else "number"
    written = filter(None, (dates.split(dates.NO_DATE.sub("", dates.text_of(c))) for c in sample))
    times = [each for each in written if not each.day or dates.is_day(each.day)]
    if len(times) * 2 <= len(sample):
        return None
    if sum(not each.day for each in times) * 2 > len(times):
        return "clock"
    return "moment" if any(each.day and each.microseconds for each in times) else "day"


def _says(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in names.words(name.rpartition(".")[2]))


def _in_order(sample: Sequence[Any]) -> bool:
    """Arrivals mostly rise from row to row, or mostly fall. Latencies do neither."""
    if are_numbers(sample):
        values = numbers_in(sample)
        if len(values) > 1 and values.any() and not np.ptp(values):
            return False
        steps = np.diff(values)
    else:
        written = filter(None, (dates.split(dates.text_of(cell)) for cell in sample))
        pairs = (pair for pair in pairwise(written) if pair[0].day == pair[1].day)
        steps = np.array([then.microseconds - first.microseconds for first, then in pairs])
        steps = steps[abs(steps) < 12 * HOUR]  # A larger one is to another day.
    return max((steps > 0).sum(), (steps < 0).sum()) >= IN_ORDER * np.count_nonzero(steps)


def is_of_periods(columns: Columns) -> bool:
    """Whether the rows seem to be of days or other stretches of time, as in a usage report."""
    times = columns.by_role.get("time", [])
    if "time" in columns.templates or not times:
        return len(times) == 1  # hours alone
    name, sample = columns.table.names[times[0]], columns.table.sample(times[0])
    return _says(_OF_PERIODS, name) or (len(sample) > 1 and _kind(sample) == "day")


def choose_times(columns: Columns, own: list[int] | None, *, asks: bool) -> None:
    """`own` is a known format's column. `asks` is whether any other might hold the times."""
    chooser = _Chooser(columns)
    if own or columns.given["time"] is not None:
        columns.choose("time", own or [], "" if columns.disagree(own or []) else None)
    else:
        chooser.choose_time(asks)
    if "time" in columns.by_role:
        chooser.choose_date(asks)
        chooser.choose_zone()


class _Chooser:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._table = columns, columns.table
        self._names = self._table.names
        samples = list(map(self._table.sample, range(len(self._names))))
        self._kinds = list(map(_kind, samples))
        for column in columns.named("time"):  # As Finns write it; alone, it would be a date.
            is_dotted = all(_DOTTED_CLOCK.fullmatch(str(cell)) for cell in samples[column] or "?")
            if is_dotted and set(self._free("day")) - {column}:
                self._kinds[column] = "clock"

    def _free(self, *kinds: str | None) -> list[int]:
        return [each for each in self._columns.free() if self._kinds[each] in kinds]

    def _arrivals(self, *kinds: str) -> list[int]:
        """Columns that hold times, under any name but that of an end or a latency."""
        return [
            column
            for column in self._free(*kinds)
            if not _says(_NO_ARRIVAL, self._names[column])
            and (self._kinds[column] != "unix" or _says(_OF_TIME, self._names[column]))
        ]

    def _take_parts(self, role: str) -> bool:
        """Such as columns of hours, minutes and seconds."""
        parts: list[int] = []
        for pattern in _PARTS[role]:
            found = [c for c in self._free("number", None) if names.fits(pattern, self._names[c])]
            if len(found) != 1:
                break
            parts += found
        if template := _TEMPLATES[role].get(len(parts)):
            self._columns.take(role, parts)
            self._columns.templates[role] = template
        return bool(template)

    def choose_time(self, asks: bool) -> None:
        columns, kinds = self._columns, self._kinds
        dated = self._arrivals("moment", "unix", "clock")
        named = [column for column in columns.named("time") if kinds[column] != "day"]
        named = [column for column in named if kinds[column]] or ([] if dated else named)
        undated = ("number",) if (days := self._free("day")) else ("number", "clock")
        times = {*dated, *self._free("moment")}
        unsure = [
            column
            for column in named
            if kinds[column] in undated
            and names.fits(_MAYBE_A_LATENCY, self._names[column])
            and (times - {column} or self._is_latency(column))
        ]
        if likely := [column for column in named if column not in unsure]:
            # Such as the request's `logged_at`, beside an account's `created_at`.
            others = [] if self._in_order(likely[0]) else set(dated) - set(named)
            rivals = list(filter(self._in_order, others))
        else:
            likely = [c for c in dated if self._in_order(c) or (kinds[c] == "clock" and days)]
            likely = [column for column in likely if column not in unsure]
            rivals = [column for column in unsure if not self._is_latency(column)]
        likely = [c for c in likely if names.fits(f"({names.START}).*", self._names[c])] or likely
        likely = [column for column in likely if kinds[column] != "clock"] or likely
        if likely and not rivals and not columns.disagree(likely):
            columns.take("time", likely)
        elif likely or dated or unsure:
            doubt = f"{self._table.labels[unsure[0]]} may be a latency." if unsure else ""
            raise columns.question("time", doubt, [*likely, *dated, *unsure])
        elif not self._take_parts("time"):
            self._choose_days_alone(asks)

    def _choose_days_alone(self, asks: bool) -> None:
        """A report may have a row for each day. In a log, another column may have the time."""
        columns, days = self._columns, self._arrivals("day")
        others = [column for column in columns.free() if self._has_digits(column)]
        if "count" in columns.by_role or any(_says(_OF_PERIODS, self._names[c]) for c in days):
            timelike = f"{_OF_TIME}|{_OF_PERIODS}|hour.*|min.*|slot"
            others = [c for c in others if c in days or _says(timelike, self._names[c])]
            others = [c for c in others if not _says(_NO_ARRIVAL, self._names[c])]
        if len(days) == 1 and others == days:
            columns.take("time", days)
        elif self._free("day", "moment", "clock") or (
            asks and any(map(self._has_digits, columns.free()))
        ):
            raise columns.question("time", "", self._free("day", "moment", "clock", "unix"))

    def _in_order(self, column: int) -> bool:
        return _in_order(self._table.sample(column))

    def _is_latency(self, column: int) -> bool:
        sample = self._table.sample(column)
        if self._kinds[column] == "clock":
            is_short = all(dates.text_of(cell).startswith(("0:", "00:")) for cell in sample)
            return is_short and not _in_order(sample)
        is_plain = names.fits(f"time{names.IN_UNIT}", self._names[column])
        return not (is_plain and _in_order(sample)) or self._follows_lengths(column)

    def _follows_lengths(self, column: int) -> bool:
        """A log may be sorted by latency. Tokens explain a latency, but not an arrival."""
        values = self._table.numbers(column, *(self._columns.by_role[role][0] for role in NEEDED))
        if (rows := values.shape[1]) < 5 or not np.ptp(values[0]) or abs(values).max() > 1e30:
            return False
        centred = (values - values.mean(axis=1, keepdims=True)).T
        times, lengths = centred[:, 0], centred[:, 1:]
        left = (times - lengths @ np.linalg.lstsq(lengths, times)[0]).var() / times.var()
        chance = left ** ((rows - 3) / 2)  # of so good a fit to unrelated lengths, by the F-test
        return bool(left < 0.6 and chance < 0.001)

    def _has_digits(self, column: int) -> bool:
        cells = self._table.sample(column)[:10]
        return any(not isinstance(c, list | dict) and re.search(r"\d", str(c)) for c in cells)

    def choose_date(self, asks: bool) -> None:
        columns = self._columns
        time = columns.by_role["time"][0]
        kind = "clock" if "time" in columns.templates else self._kinds[time]
        if kind == "day" and columns.given["date"] is None and self._arrivals("clock"):
            columns.take("date", columns.by_role.pop("time"))  # The user chose one of a pair.
            clocks = self._arrivals("clock")
            if columns.disagree(clocks):
                raise columns.question("time", "", clocks)
            columns.take("time", clocks)
        elif columns.given["date"] is not None:
            columns.choose("date", [])
        elif kind == "clock" and not self._take_parts("date"):
            named = [each for each in columns.free() if _says(_OF_DAYS, self._names[each])]
            days = self._arrivals("day") or self._free("day")
            days = [each for each in days if each in named] or days
            is_open = columns.disagree(days) or (named and not days)
            columns.choose("date", days or named, "" if is_open else None)
        elif kind == "number" and asks:
            days = [each for each in self._free("day") if _says(_OF_DAYS, self._names[each])]
            doubt = f"{columns.label('time')} may count from each day's midnight."
            columns.choose("date", days, doubt if days else None)
        for column in self._free(None):
            halves = {str(cell).strip().upper() for cell in self._table.sample(column)}
            if kind in ("clock", "moment") and halves and halves <= {"AM", "PM"}:
                columns.take("half", [column])

    def choose_zone(self) -> None:
        columns, time = self._columns, self._columns.by_role["time"][0]
        written = (dates.split(dates.text_of(cell)) for cell in self._table.sample(time)[:10])
        is_local = (
            ("date" in columns.by_role or self._kinds[time] in ("moment", "clock"))
            and not any(each and each.zone for each in written)
            and not _says("utc|gmt", self._names[time])
        )
        zones = [c for c in columns.named("zone") if any(map(is_zone, self._table.sample(c)))]
        columns.choose("zone", zones[:1] if is_local else [])
