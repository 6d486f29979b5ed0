"""CSV text."""

import csv
import io
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]


def as_csv(rows: Iterable[Row]) -> str:
    """The first row's keys are the columns."""
    listed, text = list(rows), io.StringIO()
    writer = csv.DictWriter(text, listed[0], lineterminator="\n")
    writer.writeheader()
    for row in listed:
        writer.writerow({k: f"{v:.6g}" if isinstance(v, float) else v for k, v in row.items()})
    return text.getvalue()
