"""Reads the JSON files that Dooly writes, plain or compressed."""

import io
import json
import lzma
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from xopen import xopen

from profiling.costs.errors import BadData

_UNREADABLE = OSError, EOFError, lzma.LZMAError, zlib.error


def format_of(path: Path) -> str | None:
    """Which of Dooly's formats a file says, near its start, that it has."""
    with suppress(*_UNREADABLE):  # Whoever then reads it says what is wrong.
        with path.open("rb") as file:
            start = _unpacked(file.read(2**20)).read(2**12)
        text = start.decode(json.detect_encoding(start), errors="replace")
        if found := re.search(r'"format"\s*:\s*"(dooly-[\w-]*)', text):
            return found[1]
    return None


def _unpacked(data: bytes) -> IO[bytes]:
    """Given a name, xopen would trust it, and a bundle is xz whatever it is named."""
    return xopen(io.BytesIO(data), "rb", threads=0)


def read_text(path: Path) -> str:
    try:
        data = _unpacked(path.read_bytes()).read()
        return data.decode(json.detect_encoding(data))
    except _UNREADABLE as error:
        raise BadData(f"{path}: {getattr(error, 'strerror', None) or 'it is damaged'}") from None
    except UnicodeDecodeError:
        raise BadData(f"{path}: not JSON text, plain or compressed") from None
