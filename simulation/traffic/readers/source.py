"""Unpacks and decodes a file."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any

from simulation.traffic import limits
from simulation.traffic.readers.outcome import BadFile, choose_part

ZIP = b"PK\x03\x04"
COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
UNREADABLE = {
    b"PAR1": "a Parquet file. Save it as CSV or JSON lines",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the trace itself. Run `git lfs pull`",
}
HEAD_LINES = 1000
HEAD_CHARACTERS = 2**23
LONG_TRACE = "Read a window or a sample of it with `dooly import`."


@contextmanager
def unpacked(
    file: IO[bytes], part: str | None, uploaded: bool
) -> Iterator["zipfile.ZipFile | Lines"]:
    """A workbook, or lines of text. What was `uploaded` is held to the limits on size."""
    try:
        with ExitStack() as stack:
            yield _unpack(file, part, uploaded, stack)
    except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise BadFile(f"The file is damaged or incomplete: {error}") from error


def _unpack(
    file: IO[bytes], part: str | None, uploaded: bool, stack: ExitStack
) -> "zipfile.ZipFile | Lines":
    if _start(file).startswith(ZIP):
        archive = _archive(file)
        if _is_workbook(archive):
            return archive
        file = stack.enter_context(_member(archive, part))
    for magic, opener in COMPRESSIONS.items():
        if _start(file).startswith(magic):
            file = stack.enter_context(opener(file))
            break
    start = _start(file)
    if start.startswith(ZIP):  # A workbook is read out of order, which a packed stream does slowly.
        _check_size(file, count_lines=False)
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        if _is_workbook(archive := _archive(copy)):
            return archive
        raise BadFile("This is an archive inside another. Unpack it first.")
    for magic, what in UNREADABLE.items():
        if start.startswith(magic):
            raise BadFile(f"This is {what}.")
    if start[257:262] == b"ustar":
        raise BadFile("This is a tar archive. Unpack it first.")
    encoding = json.detect_encoding(start)  # By the byte-order mark, or where the zero bytes are.
    if start.decode(encoding, "replace").count("\0") > 2:
        raise BadFile("This is not a text file or an .xlsx workbook.")
    if uploaded:
        _check_size(file, count_lines=True)
    text = io.TextIOWrapper(file, encoding, errors="replace")
    stack.callback(text.detach)  # The caller's file stays open.
    return Lines(text)


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    return start


def _archive(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (NotImplementedError, ValueError) as error:
        raise zipfile.BadZipFile(error) from error


def _is_workbook(archive: zipfile.ZipFile) -> bool:
    if "content.xml" in archive.namelist():
        raise BadFile("This is an OpenDocument file. Save it as .xlsx or CSV.")
    return "[Content_Types].xml" in archive.namelist()


def _member(archive: zipfile.ZipFile, part: str | None) -> IO[bytes]:
    names = [
        name
        for name in archive.namelist()
        if not name.endswith("/") and not name.rpartition("/")[2].startswith(".")
    ]
    if not names:
        raise BadFile("The archive is empty.")
    name = choose_part(names, part, "files")
    try:
        return archive.open(name)
    except (RuntimeError, ValueError) as error:
        raise BadFile("The archive is encrypted or packed in a rare way. Unpack it.") from error


def _check_size(file: IO[bytes], count_lines: bool) -> None:
    """Counting is a hundred times as fast as parsing, so a file past a limit is refused at once."""
    size = feeds = returns = 0
    while block := file.read(2**22):
        size += len(block)
        feeds += block.count(b"\n")
        returns += 0 if feeds else block.count(b"\r")
        if size > limits.MAX_UNPACKED_BYTES:
            limit = f"{limits.MAX_UNPACKED_BYTES / 2**20:,.0f} MiB unpacked"
        elif count_lines and max(feeds, returns) > limits.MAX_UPLOAD_LINES:
            limit = f"{limits.MAX_UPLOAD_LINES:,} lines"
        else:
            continue
        raise BadFile(f"The file is past the limit for an upload, {limit}. {LONG_TRACE}")
    file.seek(0)


def check_kept(requests: int, blocks: int = 0) -> None:
    for count, limit, what in (
        (requests, limits.MAX_REQUESTS, "requests"),
        (blocks, limits.MAX_BLOCKS, "prefix blocks"),
    ):
        if count > limit:
            raise BadFile(f"That is more than the limit of {limit:,} {what}. {LONG_TRACE}")


class Lines:
    """Text that is read once, line by line, but whose `head` can be looked at first."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._rest = self._read()
        self.head: list[str] = []
        size = 0
        for line in self._rest:
            self.head.append(line)
            size += len(line)
            if len(self.head) == HEAD_LINES or size > HEAD_CHARACTERS:
                break

    def _read(self) -> Iterator[str]:
        while line := self._text.readline(limits.MAX_JSON_CHARACTERS + 1):
            if len(line) > limits.MAX_JSON_CHARACTERS:
                raise _too_long("A line")
            yield line

    def __iter__(self) -> Iterator[str]:
        return chain(self.head, self._rest)

    def whole(self) -> str:
        text = "".join(self.head) + self._text.read(limits.MAX_JSON_CHARACTERS + 1)
        if len(text) > limits.MAX_JSON_CHARACTERS:
            raise _too_long("The JSON document")
        return text


def _too_long(what: str) -> BadFile:
    return BadFile(
        f"{what} is longer than the limit of {limits.MAX_JSON_CHARACTERS:,} characters. "
        "Save the trace with one request on each line."
    )
