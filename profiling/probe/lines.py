"""Results leave a probe's process as lines of JSON."""

import json
import os
from typing import Any, TextIO


def take_stdout() -> TextIO:
    """Keep standard output for results. What libraries print goes to standard error."""
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return out


def write_line(line: Any, out: TextIO) -> None:
    print(json.dumps(line, separators=(",", ":")), file=out, flush=True)
