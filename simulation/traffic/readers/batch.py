"""Some rows of a table as columns, from which the unusable are dropped check by check."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic.readers.columns import Columns
from simulation.traffic.readers.table import Row, is_null


class Batch:
    def __init__(self, rows: Iterable[Row], columns: Columns) -> None:
        wanted = sorted({column for each in columns.by_role.values() for column in each})
        take, self._columns = itemgetter(*wanted), columns
        # One flat list: a tuple kept for each row has the garbage collector take half the time.
        lines: list[int] = []
        flat: list[Any] = []
        for line, cells in rows:
            lines.append(line)
            flat += take(cells)
        self.lines = np.array(lines)
        self.by_column = {each: flat[place :: len(wanted)] for place, each in enumerate(wanted)}
        self.values: dict[str | int, NDArray[Any]] = {}  # what has been read, by role or column

    def has(self, role: str) -> bool:
        return role in self._columns.by_role

    def label(self, role: str) -> str:
        return self._columns.label(role)

    def cells(self, role: str) -> list[Any]:
        first, *others = (self.by_column[column] for column in self._columns.by_role[role])
        rows = zip(first, *others, strict=True)
        if template := self._columns.templates.get(role):
            return [template.format(*map(_two_digits, row)) for row in rows]
        if not others:
            return first
        return [next((cell for cell in row if not is_null(cell)), None) for row in rows]

    def replace(self, role: str, cells: list[Any]) -> None:
        self.by_column[self._columns.by_role[role][0]] = cells

    def keep(self, kept: NDArray[np.bool_]) -> None:
        if not kept.all():
            indices = np.flatnonzero(kept).tolist()
            self.lines = self.lines[kept]
            self.by_column = {
                column: [cells[i] for i in indices] for column, cells in self.by_column.items()
            }
            self.values = {name: values[kept] for name, values in self.values.items()}

    def skip(self, bad: NDArray[np.bool_], reason: str) -> None:
        self._columns.table.skipped.add(reason, self.lines[bad])
        self.keep(~bad)

    def store_counts(
        self, name: str | int, label: str, values: NDArray[np.float64], problems: dict[str, Any]
    ) -> None:
        """Keeps `values` as whole numbers, and skips each row that has a problem."""
        problems = {"no number": ~np.isfinite(values), "a negative number": values < 0} | problems
        bad = np.zeros(len(values), np.bool_)
        for problem, rows in problems.items():
            self._columns.table.skipped.add(f"{problem} in {label}", self.lines[rows & ~bad])
            bad |= rows
        self.values[name] = np.where(bad, 0, values).astype(np.int64)
        self.keep(~bad)


def _two_digits(cell: Any) -> str:
    whole, point, fraction = str(cell).strip().removesuffix(".0").partition(".")
    return "?" if is_null(cell) else whole.zfill(2) + point + fraction
