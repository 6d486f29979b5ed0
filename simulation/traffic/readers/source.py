"""Unpacks and decodes a file."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from xopen import xopen

from simulation.inputs import BadInput
from simulation.traffic import limits
from simulation.traffic.readers.outcome import BadFile, choose_part

ZIP = b"PK\x03\x04"
UNREADABLE = {
    b"PAR1": "a Parquet file. Save it as CSV or JSON lines",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as .xlsx or CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the trace itself. Run `git lfs pull`",
}
LONG_TRACE = "Read a window or a sample of it with `dooly import`."


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Each decompressor has its own errors, and openpyxl lets through whatever is raised."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadFile("The file is damaged or incomplete.") from error


class _Borrowed(io.BufferedReader):
    """The caller's file stays open. It has no name, or xopen would go by the extension."""

    name = None

    def close(self) -> None:
        pass


@unless_damaged()
def unpack(file: IO[bytes], part: str | None, uploaded: bool) -> zipfile.ZipFile | IO[str]:
    """A workbook, or text. What was `uploaded` is held to the limits on size."""
    if _start(file).startswith(ZIP):
        if _is_workbook(archive := zipfile.ZipFile(file)):
            return archive
        file = _member(archive, part)
    file = xopen(_Borrowed(cast(Any, file)), "rb", threads=0)
    if (start := _start(file)).startswith(ZIP):
        # A workbook is read out of order, which a packed stream does slowly.
        packed = file.read(limits.MAX_WORKBOOK_BYTES)
        if not file.read(1) and _is_workbook(archive := zipfile.ZipFile(io.BytesIO(packed))):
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
        _check_size(file)
    return io.TextIOWrapper(file, encoding, errors="replace")


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    return start


def _is_workbook(archive: zipfile.ZipFile) -> bool:
    if "content.xml" in archive.namelist():
        raise BadFile("This is an OpenDocument file. Save it as .xlsx or CSV.")
    return "[Content_Types].xml" in archive.namelist()


def _member(archive: zipfile.ZipFile, part: str | None) -> IO[bytes]:
    names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
    if not names:
        raise BadFile("The archive is empty.")
    name = choose_part(names, part, "files")
    try:
        return archive.open(name)
    except (RuntimeError, ValueError) as error:
        raise BadFile("The archive is encrypted or packed in a rare way. Unpack it.") from error


def _check_size(file: IO[bytes]) -> None:
    """Counting is a hundred times as fast as parsing, so a file past a limit is refused at once."""
    size = feeds = returns = 0
    while block := file.read(2**22):
        size += len(block)
        feeds += block.count(b"\n")
        returns += 0 if feeds else block.count(b"\r")
        if size > limits.MAX_UNPACKED_BYTES:
            limit = f"{limits.MAX_UNPACKED_BYTES / 2**20:,.0f} MiB unpacked"
        elif max(feeds, returns) > limits.MAX_UPLOAD_LINES:
            limit = f"{limits.MAX_UPLOAD_LINES:,} lines"
        else:
            continue
        raise BadFile(f"The file is past the limit for an upload, {limit}. {LONG_TRACE}")


def check_kept(requests: int, blocks: int = 0) -> None:
    for count, limit, what in (
        (requests, limits.MAX_REQUESTS, "requests"),
        (blocks, limits.MAX_BLOCKS, "prefix blocks"),
    ):
        if count > limit:
            raise BadFile(f"That is more than the limit of {limit:,} {what}. {LONG_TRACE}")


def pieces(text: IO[str], limit: int, *, whole: bool = False) -> Iterator[str]:
    """From the start: each line, or the `whole` in one piece."""
    read = text.read if whole else text.readline
    with unless_damaged():
        text.seek(0)
        while piece := read(limit + 1):
            if len(piece) > limit:
                raise BadFile(
                    f"{'The JSON document' if whole else 'A line'} is longer than the limit of "
                    f"{limit:,} characters. Save the trace with one request on each line."
                )
            yield piece
