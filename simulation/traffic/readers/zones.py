"""A column of time zones, beside one of local times."""

import re
from collections.abc import Sequence
from datetime import UTC, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from simulation.traffic.readers.columns import Columns
from simulation.traffic.readers.dates import EPOCH, MICROSECOND, NO_TIME, OUT_OF_ORDER, text_of
from simulation.traffic.readers.outcome import Question
from simulation.traffic.traffic import Integers

_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-]?)(0?\d|1[0-4])(?:(?::|(?<=\d\d))([0-5]\d)|(\.\d\d?))?")


@lru_cache(maxsize=1024)
def _zone(text: str) -> tzinfo | None:
    """Not for a name such as CST, which several zones go by."""
    if text.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if found := _OFFSET.fullmatch(text):
        offset = timedelta(hours=float(found[2] + (found[4] or "")), minutes=int(found[3] or 0))
        return timezone(-offset if found[1] == "-" else offset)
    try:
        return ZoneInfo(text) if "/" in text else None
    except (KeyError, ValueError, OSError):
        return None


def is_zone(cell: Any) -> bool:
    return bool(_zone(text := text_of(cell)) or re.fullmatch(r"[A-Z]{2,4}T|[+-]?\d+", text))


class Zones:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._seen: set[str] = set()  # Two are enough to know that there are several.
        self._unknown = False
        self._latest: dict[str, int] = {}  # local time, by zone

    def in_utc(self, times: Integers, cells: Sequence[Any]) -> Integers:
        offsets = np.zeros_like(times)
        for row, (local, text) in enumerate(zip(times.tolist(), map(text_of, cells), strict=True)):
            if local == NO_TIME:
                continue
            if len(self._seen) < 2:
                self._seen.add(text)
            if not (zone := _zone(text)):
                self._unknown = True
                continue
            # When clocks go back an hour is repeated, and only the order of the rows shows it.
            latest = self._latest[text] = max(local, self._latest.get(text, 0))
            moment = (EPOCH + local * MICROSECOND).replace(fold=int(latest - local > OUT_OF_ORDER))
            offsets[row] = (zone.utcoffset(moment) or timedelta()) // MICROSECOND
        steps, shifted = (np.diff(each[times != NO_TIME]) for each in (times, times - offsets))
        disorders = (steps >= 0).all() and (shifted < -OUT_OF_ORDER).any()
        if disorders and not self._columns.given["zone"]:
            raise self._question("may be the users' zones: the times are in order without it")
        return times - offsets

    def finish(self) -> None:
        if self._unknown and len(self._seen) > 1:
            raise self._question(
                "mixes zones that are not all known. Write them as +01:00 or Europe/Berlin, or "
                "answer none if the times are all in one zone"
            )

    def _question(self, doubt: str) -> Question:
        columns = self._columns
        return columns.question(
            "zone", f"{columns.label('zone')} {doubt}.", columns.by_role["zone"]
        )
