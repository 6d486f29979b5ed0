"""Arrival times: dates, or numbers in some unit, perhaps with their day and zone beside them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic import limits
from simulation.traffic.readers import dates
from simulation.traffic.readers.batch import Batch
from simulation.traffic.readers.columns import Columns
from simulation.traffic.readers.dates import DAY, HOUR, MINUTE, NO_TIME, SECOND, Dates
from simulation.traffic.readers.layouts import Format
from simulation.traffic.readers.names import unit_in
from simulation.traffic.readers.numbers import is_number
from simulation.traffic.readers.outcome import Question
from simulation.traffic.readers.table import is_null
from simulation.traffic.readers.time_columns import (
    MICROSECONDS,
    UNIX_YEARS,
    are_numbers,
    unix_units,
)
from simulation.traffic.readers.zones import Zones
from simulation.traffic.traffic import Integers

EXCEL_1970 = 25569
TICKS = {DAY: "day", HOUR: "hour", MINUTE: "minute", SECOND: "second"}
BUNCH = 3  # requests to a whole second, on average


class Clock:
    def __init__(self, role: str, columns: Columns, format_: Format) -> None:
        table, options = columns.table, columns.options
        self._role, self._options = role, options
        self._column = columns.label(role)
        self._warnings = table.warnings if role == "time" else []
        self._numbers, self._format = columns.numbers, format_
        self.unit: str | None = options.time_unit or unit_in(table.names[columns.by_role[role][0]])
        self._has_days = "date" in columns.by_role
        self._zones = Zones(columns) if "zone" in columns.by_role else None
        self._day = ""
        head = Batch(enumerate(table.head), columns)
        self._numeric = are_numbers([cell for cell in head.cells(role) if not is_null(cell)])
        self._dates = None
        if self._has_days or not self._numeric:
            dated = columns.label("date") if self._has_days else self._column
            self._dates = Dates(dated, self._written(head), options, self._warnings)
            self._day = ""
        if not self._numeric:
            self.unit = "date"

    def read(self, batch: Batch) -> Integers:
        """Microseconds from some origin, or NO_TIME."""
        times: NDArray[Any] = self._dates.read(self._written(batch)) if self._dates else np.zeros(1)
        if self._numeric:
            times = np.where(times < 0, np.nan, times) + self._counted(batch.cells(self._role))
        usable = (times >= 0) & (times <= limits.MAX_SECONDS * SECOND)
        times = np.where(usable, times, NO_TIME).astype(np.int64)
        return self._zones.in_utc(times, batch.cells("zone")) if self._zones else times

    def _written(self, batch: Batch) -> Sequence[Any]:
        """The cells that are read as dates, each joined to what stands beside it."""
        cells = batch.cells(self._role)
        if batch.has("half"):
            halves = zip(cells, batch.cells("half"), strict=True)
            cells = [f"{dates.text_of(cell)} {half or ''}" for cell, half in halves]
        if not self._has_days:
            return cells
        days = []
        for cell in batch.cells("date"):  # A sheet may give the date once for all of its rows.
            self._day = self._day if is_null(cell) else _day_in(dates.text_of(cell))
            days.append(self._day)
        if self._numeric:
            return days
        clocks = (dates.NO_DATE.sub("", dates.text_of(cell)) for cell in cells)
        clocks = (clock if ":" in clock else clock.replace(".", ":", 2) for clock in clocks)
        pairs = zip(days, clocks, strict=True)
        return [f"{day} {clock}" if day and clock else "" for day, clock in pairs]

    def _counted(self, cells: Sequence[Any]) -> NDArray[np.float64]:
        self._numbers.study(self._column, cells)
        values = self._numbers.read(self._column, cells, whole=False)
        if (usable := (values >= 0) & (values < 1e30)).any():
            self.unit = self.unit or self._find_unit(values[usable])
        values = np.where(usable, values, np.nan)
        if self.unit == "hhmmss":
            values = values // 10_000 * 3600 + values // 100 % 100 * 60 + values % 100
        return np.rint(values * MICROSECONDS.get(self.unit or "s", SECOND))

    def _find_unit(self, values: NDArray[np.float64]) -> str:
        middle = float(np.median(values))
        low, high = UNIX_YEARS
        unix = unix_units(middle)
        usual = self._format.time_unit
        if usual == "ms" and (values % 1).any():  # Mooncake's names, but not its whole numbers.
            usual = None
        if usual and unix in ([], [usual]):
            return usual
        if unix and not self._format.time_unit:
            day = np.datetime64(int(middle * MICROSECONDS[unix[0]]), "us").astype("datetime64[D]")
            self._warnings.append(
                f"{self._column} was read as Unix time in {unix[0]}, which dates it {day}. "
                "Set `time_unit` if that is wrong."
            )
            return unix[0]
        like_dates = low < (middle - EXCEL_1970) * DAY < high and np.ptp(values) < 31
        if self._format.name == "azure" and like_dates:
            self._warnings.append(
                f"{self._column} was read as Excel's numbers for dates, which count days. "
                "Set `time_unit` if that is wrong."
            )
            return "d"
        span = f"{values.min():.15g} to {values.max():.15g}"
        text = f"In what unit is {self._column}? Its first values run from {span}."
        raise Question(text, "time_unit", [*MICROSECONDS, *["hhmmss"] * self._has_days])

    def finish(self) -> None:
        """Refuses, or asks about, what only the whole file shows."""
        for part in (self._dates, self._zones):
            if part:
                part.finish()

    def spread(self, times: Integers) -> Integers:
        """Requests whose times were rounded did not arrive together. `times` are in order."""
        gaps = np.diff(times)
        tick = next((tick for tick in TICKS if not (gaps % tick).any()), 0)
        instants = 1 + np.count_nonzero(gaps)
        bunched = len(times) >= BUNCH * instants if tick == SECOND else len(times) > instants
        on_a_clock = self._dates or UNIX_YEARS[0] < times[0] < UNIX_YEARS[1]
        given = self._options.rounded_times
        if given == "keep" or not (tick and instants > 1 and (given or (bunched and on_a_clock))):
            return times
        tick = tick if on_a_clock else SECOND
        if not given:
            lost = "have no fractions" if tick == SECOND else "have no seconds"
            self._warnings.append(
                f"The times in {self._column} {lost}, so the requests of each {TICKS[tick]} were "
                "spread over it at random. Set `rounded_times` to keep if they came together."
            )
        spread = np.sort(
            times + np.random.default_rng(self._options.seed).integers(tick, size=len(times))
        )
        if tick == SECOND:  # The trace keeps its span, which a user can check.
            spread = np.rint((spread - spread[0]) * (np.ptp(times) / np.ptp(spread)))
        return spread.astype(np.int64)

    def review(self, times: Integers) -> None:
        """Say what is odd about the times that were kept, which are in order."""
        gaps = np.diff(times)
        if gaps.size > 1 and not gaps.any():
            self._warnings.append("Every request arrives at the same instant.")
        if gaps.size and gaps.max() > max(30 * DAY, 0.9 * gaps.sum()):
            self._warnings.append(
                f"There is a gap of {gaps.max() / DAY:,.0f} days after request "
                f"{gaps.argmax() + 1:,}. A wrong time would cause that, and would make the rate "
                "and the throughput meaningless."
            )


@lru_cache(maxsize=1024)
def _day_in(text: str) -> str:
    """A spreadsheet gives a date the time 00:00, or leaves it a count of days."""
    if is_number(text) and not dates.COMPACT.fullmatch(text):
        days = text.removesuffix(".0")
        return str(np.datetime64(int(days), "D")) if days.isdecimal() and len(days) < 6 else ""
    return written.day if (written := dates.split(text)) else ""
