"""Some rows of a table as columns, from which the unusable are dropped check by check."""

from collections.abc import Callable, Iterable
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

    def numbers(self, role: str) -> NDArray[np.float64]:
        return self._columns.numbers.read(self.label(role), self.cells(role), whole=True)

    def where(self, column: int, test: Callable[[Any], bool]) -> NDArray[np.bool_]:
        return np.fromiter(map(test, self.by_column[column]), np.bool_)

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

    def skip(self, problems: dict[str, NDArray[np.bool_]], label: str = "") -> None:
        """Drops each row that has a problem, and reports its first."""
        bad = np.zeros(len(self.lines), np.bool_)
        for problem, rows in problems.items():
            reason = f"{problem} in {label}" if label else problem
            self._columns.table.skipped.add(reason, self.lines[rows & ~bad])
            bad |= rows
        self.keep(~bad)

    def store_counts(
        self, name: str | int, label: str, values: NDArray[np.float64], problems: dict[str, Any]
    ) -> None:
        """Keeps `values` as whole numbers, and skips each row that has a problem."""
        self.values[name] = values
        unusable = {"no number": ~np.isfinite(values), "a negative number": values < 0}
        self.skip(unusable | problems, label)
        self.values[name] = self.values[name].astype(np.int64)


def _two_digits(cell: Any) -> str:
    whole, point, fraction = str(cell).strip().removesuffix(".0").partition(".")
    return "?" if is_null(cell) else whole.zfill(2) + point + fraction
