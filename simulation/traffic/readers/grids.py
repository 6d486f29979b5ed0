"""Tables from delimited text and from workbooks."""

import csv
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any, cast

from simulation.traffic import limits
from simulation.traffic.readers.names import is_header
from simulation.traffic.readers.numbers import is_number
from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import BadFile, Skipped, choose_part
from simulation.traffic.readers.source import pieces, unless_damaged
from simulation.traffic.readers.table import Row, Table, is_blank

DELIMITERS = ",\t;| "
HEAD_ROWS = 200
SHEET_ROWS = 2**20

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))


def from_text(text: IO[str], options: ReadOptions) -> Table:
    filled = filter(str.strip, pieces(text, limits.MAX_CELL_CHARACTERS))
    head = [line[:10_000].rstrip("\n") for line in islice(filled, HEAD_ROWS)]
    delimiter = max(DELIMITERS, key=lambda each: _fit(head, each, options))
    table = _under_header(_records(text, delimiter), options)
    table.usual_decimal = "." if delimiter == "," else None
    return table


def _fit(head: list[str], delimiter: str, options: ReadOptions) -> tuple[bool, int]:
    """csv.Sniffer is misled by a title and by decimal commas, so judge by what comes out."""
    rows = [_split(line, delimiter) for line in head]
    has_header = delimiter != " " and any(is_header(row, options) for row in rows)
    numbers = sum(is_number(cell) for row in rows for cell in row)
    return has_header, min(numbers, 1) if delimiter == " " else numbers  # Prose has spaces too.


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _records(text: IO[str], delimiter: str) -> Iterator[Row]:
    """Strictly, because otherwise one stray quote swallows the rows after it unnoticed."""
    line = ""
    lines = (line := each for each in pieces(text, limits.MAX_CELL_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    while True:
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
            return
        except csv.Error as error:
            if reader.line_num > number:
                raise BadFile(f"The quote that opens on line {number} is not closed.") from error
            yield number, _split(line, delimiter)
            number += 1


def from_workbook(archive: zipfile.ZipFile, options: ReadOptions) -> Table:
    import openpyxl  # It takes a fifth of a second, which every command would pay.

    if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
        limit = f"{limits.MAX_WORKBOOK_BYTES / 2**20:,.0f} MiB unpacked"
        raise BadFile(f"The workbook is past the limit of {limit}. Save it as CSV.")
    warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles and extensions.
    try:
        book = openpyxl.load_workbook(cast(IO[bytes], archive.fp), read_only=True, data_only=True)
    except Exception as error:
        raise BadFile("This is not an .xlsx workbook, or it is damaged.") from error
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    heads = {title: list(islice(_cells(sheet), HEAD_ROWS)) for title, sheet in sheets.items()}
    filled = [title for title, head in heads.items() if any(any(row) for _, row in head)]
    if not filled:
        raise BadFile("The workbook is empty.")
    traces = [title for title in filled if any(is_header(row, options) for _, row in heads[title])]
    choices = filled if options.part in filled else traces or filled
    return _under_header(_cells(sheets[choose_part(choices, options.part, "sheets")]), options)


def _cells(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    with unless_damaged():
        for number, cells in enumerate(islice(sheet.iter_rows(values_only=True), SHEET_ROWS), 1):
            # A format applied to a whole row gives it thousands of empty cells.
            yield number, cells[: limits.MAX_COLUMNS]


def _under_header(rows: Iterator[Row], options: ReadOptions) -> Table:
    head = list(islice((row for row in rows if _width(row[1])), HEAD_ROWS))
    names, first = _header([cells for _, cells in head], options)
    head = head[first:]
    if not head:
        raise BadFile("The file has a header but no requests.")
    if _has_unnamed_index(names, head):
        names.insert(0, "")
    width, skipped = len(names), Skipped()

    def fitted(cells: Sequence[Any]) -> Sequence[Any]:
        return [*cells[:width], *[None] * (width - len(cells))]

    def body() -> Iterator[Row]:
        for number, cells in chain(head, rows):
            if len(cells) == width and not is_blank(cells[-1]):
                yield number, cells
            elif (filled := _width(cells)) > width:  # Its cells may have shifted.
                skipped.add("more cells than the header", number)
            elif filled:
                yield number, fitted(cells)

    return Table(names=names, head=[fitted(row[1]) for row in head], rows=body(), skipped=skipped)


def _header(rows: list[Sequence[Any]], options: ReadOptions) -> tuple[list[str], int]:
    """The names of the columns, and the index of the first row under them."""
    if not rows:
        raise BadFile("The file is empty.")
    data = [index for index, row in enumerate(rows) if sum(map(is_number, row)) >= 2]
    known = [index for index, row in enumerate(rows) if is_header(row, options)]
    if not known and not data:
        raise BadFile(
            "Found no table of requests. It needs a column of input tokens and one of output "
            "tokens, and no row here has two numbers."
        )
    above = [index for index in range(data[0] if data else 0) if _filled(rows[index]) >= 2]
    if not known and not above:
        width = Counter(_width(rows[index]) for index in data).most_common(1)[0][0]
        return [""] * width, data[0]
    index = known[0] if known else above[-1]
    return ["" if cell is None else str(cell) for cell in rows[index]], index + 1


def _has_unnamed_index(names: list[str], rows: list[Row]) -> bool:
    """As R writes a table: row numbers, and no cell for them in the header."""
    return all(
        _width(cells) == len(names) + 1 and cells[0] == str(number)
        for number, (_, cells) in enumerate(rows, rows[0][1][0] != "0")
    )


def _filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _width(cells: Sequence[Any]) -> int:
    width = len(cells)
    while width and is_blank(cells[width - 1]):
        width -= 1
    return width
