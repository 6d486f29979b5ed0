"""Cells to numbers, with either decimal mark and any grouping of thousands."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import Question

MARKS = {"point": ".", "comma": ","}
OTHER = {".": ",", ",": "."}
# Spaces and apostrophes group digits. U+FFFD is a no-break space that was not UTF-8.
_GROUPING = re.compile(r"(?<=\d)[ \ufffd'’](?=\d{3}(?!\d))")
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}(\{other}\d{{2,3}})*\{other}\d{{3}})(\{mark}\d*)?(e[+-]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in OTHER.items()
}
_AMBIGUOUS = re.compile(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$", re.MULTILINE)
# What can only be written with this decimal mark: 1.5, 1.2345, 0.123, 1234.567 and 1,234,567.
_PROOFS = {
    mark: re.compile(
        rf"^([\d\{other}]*\{mark}(\d\d?|\d{{4,}})|(0|\d{{4,}})\{mark}\d+"
        rf"|\d+\{other}\d{{3}}[.,][\d.,]+(?<!\{mark}\d\d\d\{mark}\d\d\d))$",
        re.MULTILINE,
    )
    for mark, other in OTHER.items()
}


def _bare(cell: str) -> str:
    """Spreadsheets guard a number as ="12" or '12."""
    if len(cell) > 100:
        return ""
    return _GROUPING.sub("", unicodedata.normalize("NFKC", cell).strip().strip("=\"'"))


def _value(cell: Any, decimal: str) -> float:
    if type(cell) in (int, float):
        return float(cell) if abs(cell) < 1e300 else math.nan
    if isinstance(cell, str):
        text = _bare(cell)
        for mark in (decimal, OTHER[decimal]):  # Only an ambiguous cell fits both.
            if _SPELLINGS[mark].fullmatch(text):
                try:
                    return float(text.replace(OTHER[mark], "").replace(mark, "."))
                except ValueError:  # A sign or a mark with no digits.
                    break
    return math.nan


def is_number(cell: Any) -> bool:
    return not math.isnan(_value(cell, "."))


def numbers_in(cells: Sequence[Any]) -> NDArray[np.float64]:
    """Those of a sample, to judge what a column holds."""
    values = np.array([_value(cell, ".") for cell in cells], np.float64)
    return values[np.isfinite(values)]


class Numbers:
    """Reads the numeric columns of one file, learning its decimal mark as it goes."""

    def __init__(self, options: ReadOptions, usual: str | None, warnings: list[str]) -> None:
        self._given = MARKS.get(options.decimal or "")
        self._usual = usual
        self._warnings = warnings
        self._proven: dict[str, set[str]] = {}  # by column
        self._decided: dict[str, str] = {}

    def study(self, column: str, cells: Sequence[Any]) -> None:
        """Study the columns of a batch before reading them, since one can settle another."""
        if not self._proven.get(column) and (text := _marked_text(cells)):
            self._proven[column] = {mark for mark, proof in _PROOFS.items() if proof.search(text)}

    def read(self, column: str, cells: Sequence[Any], *, whole: bool) -> NDArray[np.float64]:
        """NaN for a cell that holds no number."""
        decimal = self._decimal(column, cells, whole)
        if (kinds := set(map(type, cells))) <= {int, float} or kinds == {str}:
            try:
                if decimal == "." or kinds != {str}:
                    return np.array(cells, np.float64)
                if "." not in "".join(cells):
                    return np.array([cell.replace(",", ".") for cell in cells], np.float64)
            except (ValueError, OverflowError):
                pass
        return np.array([_value(cell, decimal) for cell in cells], np.float64)

    def _decimal(self, column: str, cells: Sequence[Any], whole: bool) -> str:
        if mark := self._given or self._decided.get(column):
            return mark
        if len(proven := self._proven.get(column, set())) == 1:
            return min(proven)
        text = _marked_text(cells)
        if not (doubtful := _AMBIGUOUS.findall(text)):
            return "."
        example = next((cell for cell in doubtful if not cell.endswith("000")), doubtful[0])
        mark = example[-4]
        signs = set().union(*self._proven.values())
        if whole and not example.endswith("000"):  # A count of tokens has no fraction.
            signs.add(OTHER[mark])
        if re.search(r"^\d{4,}$", text, re.MULTILINE):  # Thousands are not grouped here.
            signs.add(mark)
        if not signs and mark == self._usual:
            signs.add(mark)
        if len(signs) != 1:
            raise Question(
                f"In {column}, {example} could be {_value(example, mark):g} or "
                f"{_value(example, OTHER[mark]):.0f}. Which is the file's decimal mark?",
                "decimal",
                list(MARKS),
            )
        self._decided[column] = decimal = signs.pop()
        if decimal != mark:
            self._warnings.append(
                f"In {column}, {example} was read as {_value(example, decimal):.0f}."
            )
        return decimal


def _marked_text(cells: Sequence[Any]) -> str:
    """The text cells, one on each line, or nothing if none has a point or a comma."""
    try:
        text = "".join(cells)
    except TypeError:
        cells = [cell for cell in cells if isinstance(cell, str)]
        text = "".join(cells)
    return "\n".join(map(_bare, cells)) if "." in text or "," in text else ""
