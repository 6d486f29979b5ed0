"""Dates and times of day, as people write them, to microseconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import BadFile, Question, printable
from simulation.traffic.traffic import Integers

NO_TIME = -1
EPOCH = datetime(1970, 1, 1)
EPOCH_UTC = EPOCH.replace(tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86400 * 10**6
UNDATED = date(2000, 1, 1)  # a leap year, and far enough from 1970 to count back from
# Where the year, the month and the day stand.
ORDERS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
OUT_OF_ORDER = 10 * MINUTE  # A log that is written as requests end steps back by up to this.

COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:\.0|[T _-]?(\d\d)(\d\d)(\d\d(?:\.\d+)?Z?))?"
)
_CLOCK = re.compile(
    r"T?(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<second>\d\d))?([.,:](?P<fraction>\d+))?(?!\d)"
    r"(\s*(?P<half>[AaPp])\.?\s?[Mm]\b\.?)?"
    r"(\s*(?P<utc>[Zz]\b|UTC|GMT|utc|gmt))?"
    r"(\s*(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?![\d/.-]))?"
    r"(\s+(?P<zone>[A-Z]{2,4}T|UTC)\b)?(\s*[(\[].*[)\]])?"
)
_NUMERIC = re.compile(r"(?:[A-Za-z]+,? )?(\d{1,4})([./年-]) ?(\d\d?)[./月-] ?(\d{1,4})[.日]?")
_YEAR_DAY_MONTH = re.compile(r"\d{4}[./-](1[3-9]|2\d|3[01])[./-](0?[1-9]|1[0-2])")
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_SHORT_NAMED = re.compile(r"\d\d[ ./-][A-Za-z]{3,9}[ ./-]\d\d")
# Spreadsheets and pandas give a time of day one of these dates.
NO_DATE = re.compile(r"^(1899-12-3[01]|190[04]-01-01|1970-01-01|0?1/0?[01]/1900|12/30/1899)[T ]")
_LOST_HOUR = re.compile(r"\d\d:\d\d[.,]\d+")


class _Written(NamedTuple):
    day: str  # as written; empty for a time of day alone
    microseconds: int  # since that day's midnight in UTC, if the zone gives an offset
    zone: str


class Dates:
    """Reads one column. Only differences matter, so a time with no zone is taken as UTC."""

    def __init__(
        self, column: str, sample: Sequence[Any], options: ReadOptions, warnings: list[str]
    ) -> None:
        self._column, self._warnings = column, warnings
        self._orders: list[str] = [options.date_order] if options.date_order else list(ORDERS)
        self._given = bool(options.date_order)
        self._numeric: set[str] = set()  # dates met such as 16.11.23,
        self._named: set[str] = set()  # and 16-Nov-23
        self._seen: set[str] = set()
        self._first_day: date | None = None
        self._zones: set[str] = set()
        texts = [text_of(cell) for cell in sample]
        if sum(bool(_LOST_HOUR.fullmatch(text)) for text in texts) * 2 > len(texts):
            raise BadFile(
                f"{column} holds only minutes and seconds, such as 15:46.7. Excel drops the date "
                "and the hour when it saves such times as CSV. Use the original file, or .xlsx."
            )
        written = list(filter(None, map(split, texts)))
        self._undated = sum(not each.day for each in written) * 2 > len(written)
        self._days = _Days(column, [each.microseconds for each in written], options)

    def read(self, cells: Sequence[Any]) -> Integers:
        """NO_TIME for a cell that holds none."""
        times, moment = [NO_TIME] * len(cells), None
        spelled: dict[int, _Written] = {}
        for index, cell in enumerate(cells):
            try:
                # It would take a long number for a date, hence the test.
                moment = datetime.fromisoformat(cell if cell[4] == "-" else "")
            except (ValueError, TypeError, LookupError):
                written = split(text_of(cell))
                if written and self._undated == (not written.day):
                    spelled[index] = written
            else:
                self._zones.add("UTC" if moment.tzinfo else "")
                times[index] = (moment - (EPOCH_UTC if moment.tzinfo else EPOCH)) // MICROSECOND
        days = {written.day for written in spelled.values()}
        self._settle_order(days | {str(moment.date())} if moment else days)
        midnights = {day: self._midnight(day) for day in sorted(days)}
        self._check_months([each.day for each in spelled.values() if midnights[each.day] is None])
        for index, (day, microseconds, zone) in spelled.items():
            if (midnight := midnights[day]) is not None:
                self._zones.add(zone)
                times[index] = midnight + microseconds
        result = np.array(times, np.int64)
        if self._undated:
            result[result != NO_TIME] = self._days.dated(result[result != NO_TIME])
        return result

    def finish(self) -> None:
        if len(self._zones) > 1:
            zones = ", ".join(sorted(zone or "no zone" for zone in self._zones)[:5])
            if not self._zones <= {"", "UTC"}:
                raise BadFile(
                    f"{self._column} mixes time zones by name ({zones}), and such names are "
                    "ambiguous. Write the times in UTC or with an offset such as +01:00."
                )
            self._warnings.append(
                f"Some times in {self._column} have a zone; those with none were read as UTC."
            )
        if self._days.wrapped:
            self._warnings.append(
                f"{self._column} has no dates, so a time that is earlier than the one before was "
                "read as the next day's. Set `earlier_time` if that is wrong."
            )

    def _check_months(self, unread: list[str]) -> None:
        """One such date is a slip, but with more the readable ones are wrong too."""
        swapped = [day for day in unread if _YEAR_DAY_MONTH.fullmatch(day)]
        if len(swapped) > 1:
            raise BadFile(
                f"{self._column} has dates such as {swapped[0]}, with the day before the month. "
                "Write them as year, month and day."
            )

    def _midnight(self, day: str) -> int | None:
        if not (parsed := _date(day, self._orders[0])):
            return None
        self._first_day = first = self._first_day or parsed
        if parsed.year == UNDATED.year and not _NUMERIC.fullmatch(day):
            # With no year, December and January are a month apart.
            parsed += timedelta(366 * round((first - parsed).days / 366))
        return (parsed - EPOCH.date()).days * DAY

    def _settle_order(self, days: set[str]) -> None:
        """An order is ruled out by a date that it cannot read and another can."""
        if self._given:
            return
        days, used = set(filter(is_day, days)), self._orders[0] if self._numeric else None
        self._seen |= days
        self._numeric |= set(filter(_open_to_order, days))
        self._named |= set(filter(_SHORT_NAMED.fullmatch, days))
        # 16-Nov-23 is day-first wherever it is usual, but then it is not the 23 that changes.
        if len({day[-2:] for day in self._named}) > 1:
            raise self._which_order(self._named, ["day-first", "year-first"])
        numeric = days & self._numeric
        self._orders = [o for o in self._orders if all(_date(day, o) for day in numeric)]
        if not self._orders or used not in (None, self._orders[0]):
            fitting = [o for o in ORDERS if any(_date(day, o) for day in self._numeric)]
            raise self._which_order(self._numeric, fitting)
        # While there is one date, its order makes no difference.
        if self._numeric and len(self._orders) > 1 and len(self._seen) > 1:
            raise self._which_order(self._numeric, self._orders)

    def _which_order(self, days: set[str], orders: list[str]) -> Question:
        starts = " or ".join(f"the {order.removesuffix('-first')}" for order in orders)
        example = printable(min(days), 40)
        text = f"In {self._column}, does a date such as {example} begin with {starts}?"
        return Question(text, "date_order", orders)


class _Days:
    """Gives times of day their days, from the order of the rows."""

    def __init__(self, column: str, sample: list[int], options: ReadOptions) -> None:
        self._column, self._given = column, options.earlier_time
        steps = np.diff(sample)
        small = steps[abs(steps) < 12 * HOUR]
        self._direction = -1 if np.sign(small).sum() < 0 else 1  # The newest may come first.
        self._last: int | None = None
        self._day = 0
        self.wrapped = False

    def dated(self, times: Integers) -> Integers:
        if self._given == "same-day" or not times.size:
            return times
        steps = self._direction * np.diff(times, prepend=self._last or times[0])
        back = steps < -OUT_OF_ORDER
        if not self._given and (steps[back] > -12 * HOUR).any():
            raise Question(
                f"{self._column} has no dates, and its times go back. Is such a time on the next "
                "day, or are the rows of one day out of order?",
                "earlier_time",
                ["next-day", "same-day"],
            )
        late = (steps > DAY - OUT_OF_ORDER) & (steps < DAY)  # from before midnight, logged after
        days = self._day + self._direction * np.cumsum(back.astype(np.int64) - late)
        self._last, self._day = times[-1], days[-1]
        self.wrapped |= not self._given and bool(days.any())
        return times + days * DAY


def _open_to_order(day: str) -> bool:
    return bool((found := _NUMERIC.fullmatch(day)) and len(found[1]) <= 2)


def is_day(text: str) -> bool:
    return bool(text) and any(_date(text, order) for order in ORDERS)


@lru_cache(maxsize=4096)
def _date(text: str, order: str) -> date | None:
    """Such as 16.11.23 or `Thu, 16 Nov 2023`. A system log gives no year."""
    if not text:
        return UNDATED
    with suppress(ValueError, ArithmeticError):
        if found := _NUMERIC.fullmatch(text):
            parts = found[1], found[3], found[4]
            year, month, day = (parts[i] for i in ORDERS["year-first" if found[1][2:] else order])
            if len(year) in (2, 4):
                return date(int(year) + 2000 * (len(year) == 2), int(month), int(day))
        elif re.search(r"\d", text) and _MONTH.search(text):
            default = datetime.combine(UNDATED, time())
            return parser.parse(
                text, default=default, ignoretz=True, yearfirst=order == "year-first"
            ).date()
    return None


def text_of(cell: Any) -> str:
    if isinstance(cell, timedelta):  # A workbook's elapsed time.
        return (EPOCH + cell).isoformat() if 0 <= cell.days < 36500 else ""
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, int | float):
        return str(cell)
    return " ".join(cell.split()).strip("=\"'") if isinstance(cell, str) and len(cell) < 100 else ""


def split(text: str) -> _Written | None:
    """dateutil could read the whole, but it is 20 times as slow, and a trace has few dates."""
    if compact := COMPACT.fullmatch(text):
        text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
    if not (clock := _CLOCK.search(text)):
        return _Written(text, 0, "") if text else None
    day = f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,:@_-").removesuffix(" at")
    hour, minute, second = int(clock["hour"]), int(clock["minute"]), int(clock["second"] or 0)
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "Pp")
    is_lost_hour = clock["fraction"] and not clock["second"]
    if (day and hour > 24) or minute > 59 or second > 60 or is_lost_hour:
        return None
    fraction = int((clock["fraction"] or "")[:6].ljust(6, "0"))
    microseconds = hour * HOUR + minute * MINUTE + second * SECOND + fraction
    if clock["sign"]:
        offset = int(clock["hours"]) * HOUR + int(clock["minutes"] or 0) * MINUTE
        microseconds -= offset if clock["sign"] == "+" else -offset
    return _Written(
        day, microseconds, "UTC" if clock["sign"] or clock["utc"] else clock["zone"] or ""
    )
