"""Rows that each stand for many requests, as in a provider's usage report."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic import limits
from simulation.traffic.readers import names
from simulation.traffic.readers.batch import Batch
from simulation.traffic.readers.columns import NEEDED, Columns
from simulation.traffic.readers.dates import MINUTE, SECOND
from simulation.traffic.readers.outcome import Question
from simulation.traffic.readers.selection import Selection
from simulation.traffic.readers.source import check_kept
from simulation.traffic.readers.table import is_null
from simulation.traffic.traffic import Integers, Traffic, positions

SHORTEST = {"input": 16, "output": 2}  # Requests are longer than this, on average.
LONGEST = {"input": 10_000, "output": 1000}  # They are seldom longer in both, on average.
FOLLOWS = 0.7  # Tokens with less `_spread_left` than this grow with a count.
UNCOUNTED = (
    "These rows look like totals, which cannot be simulated without a count of requests. "
    "Answer none only if each row is one request."
)
BUCKETS_S = ["0", "1", "10", "60", "300", "900", "3600", "86400"]


class Totals:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._options = columns, columns.options
        self._form: str | None = self._options.row_tokens  # of the columns whose names do not say
        self._counts: list[Integers] = []
        self._ends: list[Integers] = []
        self._starts: list[Integers] = []  # also of rows that have no requests
        self._requests = 0

    def form_of(self, label: str) -> str:
        return self._options.row_tokens or _form_in(label) or self._form or "total"

    def count(self, batch: Batch) -> None:
        if "time" in batch.values:
            self._starts.append(np.unique(batch.values["time"]))
        # A report has rows for the stretches in which nothing was asked.
        cells = zip(batch.cells("count"), batch.cells("input"), strict=True)
        batch.keep(np.array([not (is_null(a) and is_null(b)) for a, b in cells], np.bool_))
        counts = batch.numbers("count")
        problems = {
            f"more than {limits.MAX_ROW_REQUESTS:,} requests": counts > limits.MAX_ROW_REQUESTS,
            "a fraction of a request": counts != np.floor(counts),
        }
        batch.store_counts("count", batch.label("count"), counts, problems)
        batch.keep(batch.values["count"] > 0)
        if not self._form and (batch.values["count"] > 1).any():
            self._form = self._find_form(batch)

    def _find_form(self, batch: Batch) -> str:
        if _only_grows(batch):
            raise Question(
                f"{batch.label('count')} keeps growing, like a cumulative counter. If it is one, "
                "export each row's increase instead. If each row counts only its own requests, "
                "are its tokens their total, or the mean for one of them?",
                "row_tokens",
                ["total", "mean"],
            )
        forms = [_form_in(batch.label(role)) for role in NEEDED]
        if forms[0] and forms[1]:
            return forms[0]
        counts, too_short, too_long, follows = batch.values["count"], False, True, []
        for role in (role for role, form in zip(NEEDED, forms, strict=True) if not form):
            tokens = batch.numbers(role)
            if (usable := (tokens > 0) & (tokens < 1e30)).any():
                tokens, many = tokens[usable], counts[usable]
                too_short |= bool(tokens.sum() < SHORTEST[role] * many.sum() or (tokens % 1).any())
                too_long &= bool(tokens.mean() >= LONGEST[role])
                if np.ptp(many) and len(many) >= 5:
                    follows.append(_spread_left(tokens, many))
        ratio = np.mean(follows) if follows else 1
        is_report = batch.has("time") and names.role_of(batch.label("count")) == "count"
        if (
            too_short
            or "mean" in forms
            or not (ratio < FOLLOWS or (is_report and too_long and ratio <= 1))
        ):
            raise Question(
                f"By {batch.label('count')}, a row stands for several requests. Are its tokens "
                "their total, or the mean for one of them?",
                "row_tokens",
                ["total", "mean"],
            )
        return "total"

    def add(self, batch: Batch) -> None:
        """Takes note of the rows that are left of a batch."""
        self._counts.append(batch.values["count"])
        if "end" in batch.values:
            self._ends.append(batch.values["end"])
        self._requests += int(batch.values["count"].sum())
        if not (self._options.has_window or self._options.sample):
            check_kept(self._requests)

    def expand(self, rows: Traffic, selection: Selection) -> Traffic:
        """A row's requests share its tokens evenly, and arrive at random within its time."""
        counts = np.concatenate(self._counts)
        widths = self._widths(rows.arrival_us, counts)
        kept, starts, widths = selection.of_totals(counts, rows.arrival_us, widths)
        blocks = 0.0 if rows.hash_counts is None else rows.hash_counts @ kept.astype(float)
        check_kept(int(kept.sum()), int(blocks))
        row_of, turn = np.repeat(np.arange(len(rows)), kept), positions(kept)
        changes: dict[str, Any] = {}
        for name in ("input_tokens", "output_tokens", "cached_tokens", "prefix_tokens"):
            if (totals := getattr(rows, name)) is not None:
                each, left = np.divmod(totals, counts)
                changes[name] = each[row_of] + (turn < (left * (kept / counts))[row_of])
        random = np.random.default_rng([self._options.seed, 1])
        if starts is not None:
            offsets = random.random(len(row_of)) * widths[row_of]
            changes["arrival_us"] = starts[row_of] + offsets.astype(np.int64)
        traffic = replace(rows.take(row_of), **changes)
        if counts.max() == 1:
            return traffic
        self._columns.read_as["row_tokens"] = self.form_of(self._columns.label("input"))
        paced = "" if starts is None else " and a random arrival within its row's time"
        self._columns.table.warnings.append(
            f"Each row stands for several requests, and each of them was given the row's mean "
            f"lengths{paced}. Real requests vary more, so expect a longer tail of latency."
        )
        # With no times the order is that of arrival, and a row's requests did not come in a run.
        return traffic.take(random.permutation(len(traffic))) if starts is None else traffic

    def _widths(self, starts: Integers | None, counts: Integers) -> Integers:
        """How long each row lasts."""
        if starts is None or counts.max() == 1:
            return np.zeros_like(counts)
        if (given := self._options.bucket_s) is not None:
            return np.full_like(counts, round(given * SECOND))
        if self._ends and ((widths := np.concatenate(self._ends) - starts) > 0).all():
            return widths
        gaps = np.diff(np.unique(np.concatenate(self._starts)))
        steps = gaps / gaps.min() if gaps.size else gaps
        # Rows may be missing, and a scrape may be a little late, but there is a grid.
        if (
            not gaps.size
            or np.mean(steps < 1.2) < 0.2
            or np.mean(abs(steps - steps.round()) < 0.2) < 0.9
        ):
            text = "Over how many seconds do the requests of one row arrive?"
            raise Question(text, "bucket_s", BUCKETS_S)
        width = int(np.median(gaps[steps < 1.2]))
        self._columns.read_as["bucket_s"] = width / SECOND
        return np.full_like(counts, width)


def may_count(columns: Columns, column: int) -> bool:
    """Whether a column of any name holds whole numbers that both counts of tokens grow with."""
    values = columns.table.numbers(column, *(columns.by_role[role][0] for role in NEEDED))
    counts, *lengths = values[:, ((values > 0) & (values < 1e30)).all(axis=0)]
    if len(counts) < 5 or not np.ptp(counts) or (counts % 1).any():
        return False
    return all(
        np.ptp(tokens)
        and tokens.sum() >= SHORTEST[role] * counts.sum()
        and _spread_left(tokens, counts) < FOLLOWS
        for role, tokens in zip(NEEDED, lengths, strict=True)
    )


def look_like_totals(rows: Traffic) -> bool:
    """Whether rows are whole minutes apart, and too long for single requests."""
    return (
        rows.arrival_us is not None
        and len(rows) >= 5
        and not (np.diff(rows.arrival_us) % MINUTE).any()
        and bool(np.ptp(rows.arrival_us))
        and all(getattr(rows, f"{role}_tokens").mean() >= LONGEST[role] for role in NEEDED)
    )


def _spread_left(tokens: NDArray[Any], counts: NDArray[Any]) -> float:
    """Dividing by the count takes spread out of totals, and adds it to means."""
    return float(np.log(tokens / counts).std() / (np.log(tokens).std() + 1e-9))


def _only_grows(batch: Batch) -> bool:
    """A cumulative counter falls only at a restart. Those of several servers are added up."""
    counts = batch.values["count"]
    if batch.has("time"):
        counts = np.bincount(np.unique(batch.values["time"], return_inverse=True)[1], counts)
    steps = np.diff(counts)
    return bool((steps > 0).sum() >= 3 + 5 * (steps < 0).sum())


def _form_in(label: str) -> str | None:
    said = set(names.words(label))
    return "mean" if said & {*names.MEAN, "per"} else "total" if said & names.SUM else None
