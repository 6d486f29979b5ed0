"""Rows under a header, whatever held them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic import limits
from simulation.traffic.readers.numbers import numbers_in
from simulation.traffic.readers.outcome import BadFile, Skipped, printable

Row = tuple[int, Sequence[Any]]  # a line number, and cells
NULLS = {"", "-", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "nil", "undefined", "\\n"}
PREVIEW_ROWS = 8
PREVIEW_CHARACTERS = 60


@dataclass(kw_only=True, eq=False)
class Table:
    names: list[str]  # as the file has them, so perhaps empty or repeated
    head: list[Sequence[Any]]  # the first rows, each as wide as `names`
    rows: Iterator[Row]  # all rows, as wide
    skipped: Skipped
    usual_decimal: str | None = None  # what this kind of file has, if nothing in it says
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.names) > limits.MAX_COLUMNS:
            raise BadFile(f"The table has more than the limit of {limits.MAX_COLUMNS:,} columns.")
        names = [printable(name, 100) for name in self.names]
        counts = Counter(names)
        # What users call the columns.
        self.labels = [
            name if name and counts[name] == 1 else f"{name} column {number}".strip()
            for number, name in enumerate(names, 1)
        ]

    def sample(self, column: int) -> list[Any]:
        """The first cells of a column that hold something."""
        return [row[column] for row in self.head if not is_null(row[column])]

    def numbers(self, *columns: int) -> NDArray[np.float64]:
        """The values of each column, in those first rows that have a number in all of them."""
        rows = (numbers_in([row[column] for column in columns]) for row in self.head)
        return (
            np.array([row for row in rows if len(row) == len(columns)]).reshape(-1, len(columns)).T
        )

    def preview(self) -> dict[str, Any]:
        rows = [[_shorten(cell) for cell in row] for row in self.head[:PREVIEW_ROWS]]
        return {"columns": self.labels, "rows": rows}


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_null(cell: Any) -> bool:
    """Blank, or as programs write that they had no value."""
    if isinstance(cell, str):
        return cell.strip().lower() in NULLS
    return cell is None or cell != cell


def _shorten(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return f"({len(cell):,} values)"
    text = "" if cell is None else str(cell)
    return printable(text, PREVIEW_CHARACTERS) + "…" * (len(text) > PREVIEW_CHARACTERS)
