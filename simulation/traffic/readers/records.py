"""JSON lines and JSON documents, and tables from them."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from simulation.traffic import limits
from simulation.traffic.readers.names import is_header, role_of
from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import BadFile, Skipped, choose_part
from simulation.traffic.readers.source import Lines
from simulation.traffic.readers.table import Row, Table

Record = tuple[int, Any]  # a line number, and what the JSON there holds
Path = tuple[str, ...]
HEAD_RECORDS = 500
COUNTS = {"input", "output", "cached", "written", "uncached", "reasoning"}
DEEP = {*COUNTS, "tool", "total", "media", "session", "content"}
NOT_SPACE = re.compile(r"[^\s,]")


class LateColumns(Exception):
    """Fields that matter first appear past the head of the file, so it must be read again."""

    def __init__(self, examples: list[dict[str, Any]]) -> None:
        self.examples = examples


def values(lines: Lines, skipped: Skipped) -> Iterator[Record] | None:
    """The file's top-level values, or None if it is not JSON."""
    starts = [line.strip() for line in islice(filter(str.strip, lines.head), 5)]
    if not starts:
        return None
    opens_document = starts[0] == "{" or starts[0].endswith("[")
    opens_array = re.match(r"\[\s*($|[{\[\]\d])", starts[0])
    if not (opens_document or opens_array) and any(
        line.startswith('{"') and line.rstrip(",").endswith("}") for line in starts
    ):
        return _by_line(lines, skipped)
    return _in_sequence(lines.whole()) if opens_array or starts[0].startswith("{") else None


def _by_line(lines: Lines, skipped: Skipped) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if text := line.strip(" \t\n,\ufeff"):
            try:
                value = json.loads(text)
            except ValueError:
                skipped.add("text that is not JSON", number)
            except RecursionError:
                skipped.add("JSON that is nested too deeply", number)
            else:
                yield number, value


def _in_sequence(text: str) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    number, start, end = 1, 0, 0
    while found := NOT_SPACE.search(text, end):
        number += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise BadFile(f"The file is not valid JSON: {error}.") from error
        except RecursionError:
            raise BadFile("The JSON is nested too deeply.") from None
        yield number, value


def table(
    records: Iterator[Record], skipped: Skipped, options: ReadOptions, late: list[dict[str, Any]]
) -> Table:
    """`late` holds records from further on, whose fields are columns too."""
    first = list(islice(records, HEAD_RECORDS))
    if len(first) == 1 and (items := _items(first[0][1], options)) is not None:
        skipped.place = "item"
        first, records = [], enumerate(items, 1)
    records = _out_of_buckets(chain(first, records))
    first = list(islice(records, HEAD_RECORDS))
    if packed := {key for _, value in first for key in _packed_keys(value)}:
        first = [(number, _unpacked(value, packed)) for number, value in first]
        records = ((number, _unpacked(value, packed)) for number, value in records)
    objects = [value for _, value in first if isinstance(value, dict)] + late
    paths = list(dict.fromkeys(path for value in objects for path in _paths(value)))
    if len(paths) < 2:
        raise BadFile("Found no requests: each must be a JSON object with two token counts.")
    shape: dict[str, Any] = {}
    for value in objects:
        _add_shape(shape, value, limits.MAX_DEPTH)

    def pick(columns: list[int]) -> Iterator[Row]:
        wanted, known = [paths[column] for column in columns], set(paths)
        examples: list[dict[str, Any]] = []
        for number, value in chain(first, records):
            if not isinstance(value, dict):
                skipped.add("JSON that is not an object", number)
                continue
            if not _has_shape(value, shape, limits.MAX_DEPTH) and (
                new := {p for p in _paths(value) if p not in known and role_of(".".join(p))}
            ):
                known |= new
                examples.append(value)
                if len(known) > limits.MAX_COLUMNS:
                    break
            if not examples:
                yield number, [_at(value, path) for path in wanted]
        if examples:
            raise LateColumns(examples)

    return Table(
        names=[".".join(path) for path in paths],
        head=[[_at(value, path) for path in paths[: limits.MAX_COLUMNS]] for value in objects],
        rows=pick,
        skipped=skipped,
        usual_decimal=".",
    )


def with_json_cells(grid: Table, options: ReadOptions, late: list[dict[str, Any]]) -> Table:
    """A database's export may hold the usage object of each request as the text of a cell."""
    if not any(_packed_keys(dict(zip(grid.labels, row, strict=True))) for row in grid.head):
        return grid
    rows = grid.rows(list(range(len(grid.labels))))
    records = ((line, dict(zip(grid.labels, cells, strict=True))) for line, cells in rows)
    found = table(records, grid.skipped, options, late)
    found.usual_decimal = grid.usual_decimal
    return found


def _packed_keys(value: Any) -> list[str]:
    """The fields whose text is a JSON object with token counts."""
    return [
        key
        for key, cell in (value.items() if isinstance(value, dict) else ())
        if isinstance(inner := _parsed(cell), dict)
        and inner is not cell
        and any(role_of(".".join(path)) in COUNTS for path in _paths(inner, (key,)))
    ]


def _unpacked(value: Any, keys: set[str]) -> Any:
    return value | {key: _parsed(value.get(key)) for key in keys} if type(value) is dict else value


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if cell.startswith("{'") and len(cell) < 10_000:  # as pandas saves a dict
                return json.loads(json.dumps(ast.literal_eval(cell)))
    return cell


def _out_of_buckets(records: Iterator[Record]) -> Iterator[Record]:
    """OpenAI's and Anthropic's usage reports list `results` under each stretch of time."""
    for number, value in records:
        if type(value) is dict and "results" in value and _is_bucket(value):
            results = (each for each in value.pop("results") if isinstance(each, dict))
            yield from ((number, value | result) for result in results)
        else:
            yield number, value


def _is_bucket(value: dict[str, Any]) -> bool:
    roles = set(map(role_of, value))
    return isinstance(value["results"], list) and {"time", "end"} <= roles and "output" not in roles


def _add_shape(shape: dict[str, Any], value: dict[str, Any], depth: int) -> None:
    for key, inner in value.items():
        below = shape.setdefault(key, {})
        if type(inner) is dict and depth:
            _add_shape(below, inner, depth - 1)


def _has_shape(value: dict[str, Any], shape: dict[str, Any], depth: int) -> bool:
    if not value.keys() <= shape.keys():
        return False
    if not depth or dict not in map(type, value.values()):
        return True
    inner = ((each, shape[key]) for key, each in value.items() if type(each) is dict)
    return all(_has_shape(each, below, depth - 1) for each, below in inner)


def _items(document: Any, options: ReadOptions) -> list[Any] | None:
    """The requests in a document, unless it is itself one request."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    fields = {".".join(path): _at(document, path) for path in _paths(document)}
    lists = {name: value for name, value in fields.items() if value and isinstance(value, list)}
    if is_header([name for name in fields if name not in lists], options):
        return None
    if tables := [name for name, value in lists.items() if isinstance(value[0], dict)]:
        traces = [name for name in tables if is_header(list(lists[name][0]), options)]
        return lists[choose_part(traces or tables, options.part, "lists")]
    if len(lists) < 2 or len({len(value) for value in lists.values()}) > 1:
        return None
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _paths(value: dict[str, Any], above: Path = ()) -> Iterator[Path]:
    for key, inner in value.items():
        path = (*above, key)
        if isinstance(inner, dict):
            if len(path) < limits.MAX_DEPTH:
                yield from _paths(inner, path)
        elif len(path) <= limits.MAX_NESTING or role_of(".".join(path)) in DEEP:
            yield path


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return None if type(value) is dict else value  # Its own fields are the columns.
