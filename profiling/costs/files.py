"""Reads the JSON files that Dooly writes, plain or packed with xz."""

import json
import lzma
import re
from pathlib import Path

from profiling.costs.errors import BadData

XZ_MAGIC = b"\xfd7zXZ\x00"


def format_of(path: Path) -> str | None:
    """Which of Dooly's formats a file says, near its start, that it has."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16)
        if start.startswith(XZ_MAGIC):
            start = lzma.LZMADecompressor().decompress(start, max_length=2**16)
    except (OSError, lzma.LZMAError):
        return None
    text = start.decode(json.detect_encoding(start), errors="replace")
    found = re.search(r'"format"\s*:\s*"(dooly-[\w-]*)', text)
    return found[1] if found else None


def read_text(path: Path) -> str:
    """A JSON or JSON-lines file, unpacked if it is xz."""
    try:
        data = path.read_bytes()
        if data.startswith(XZ_MAGIC):
            data = lzma.decompress(data)
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadData(f"{path}: {error.strerror}") from None
    except lzma.LZMAError as error:
        raise BadData(f"{path}: the xz file is damaged ({error})") from None
    except UnicodeDecodeError:
        raise BadData(f"{path}: not JSON text, plain or packed with xz") from None
