"""Token counts. Providers differ in whether the input includes what was cached, and whether the
output includes reasoning."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.traffic import limits
from simulation.traffic.readers import names
from simulation.traffic.readers.batch import Batch
from simulation.traffic.readers.columns import NEEDED, Columns
from simulation.traffic.readers.numbers import numbers_in
from simulation.traffic.readers.outcome import Question
from simulation.traffic.readers.table import is_null
from simulation.traffic.readers.totals import Totals
from simulation.traffic.traffic import Integers

PARTS = ("cached", "written", "uncached", "reasoning", "tool", "prefix_tokens")
# By option: the count that may include a part, and what the part is called.
INCLUSIONS = {"cached_input": ("input", "cached"), "reasoning_output": ("output", "reasoning")}
TOO_MANY = f"more than {limits.MAX_TOKENS:,} tokens"
PAST_THE_PROMPT = {
    "cached": "more cached tokens than the prompt",
    "prefix_tokens": "a prefix longer than the prompt",
}
STRAY = 0.01  # of the rows, which may contradict the rest before it is asked about

Rows = NDArray[np.bool_]


def _is_separate_by_name(part: str, wholes: list[str]) -> bool | None:
    """What is known of the programs that write these names. `wholes` may include `part`."""
    key, whole = names.key(part), " ".join(map(names.key, wholes))
    if "usagedetails" in whole or "uncached" in map(names.role_of, wholes):  # Langfuse; reports
        return True
    if "usagedetails" in key:
        return None
    if "thoughtstokencount" in key:  # Gemini
        return True
    if re.search(r"cache_(read|creation)\.input_tokens|reasoning\.output_tokens", part):
        return False  # OpenTelemetry
    if re.search("(tokens?|prompt|completion)details", key):  # OpenAI, LangChain, OpenInference
        return False
    if re.search("cache(read|creation|write)inputtoken", key):
        # Anthropic's and Bedrock's names. LiteLLM keeps them beside OpenAI's, and adds them in.
        return None if "genai" in key else "prompt" not in whole
    return False if re.search("cached|cachehit", key) else None  # OpenAI, Gemini, DeepSeek


class Usage:
    def __init__(self, columns: Columns, totals: Totals | None) -> None:
        self._columns, self._table = columns, columns.table
        self._options, self._numbers, self._totals = columns.options, columns.numbers, totals
        self._separate: dict[int, bool] = {}  # by the column of a part
        self.reports_cached = False

    def study(self, batch: Batch) -> None:
        for role in NEEDED:
            self._numbers.study(batch.label(role), batch.cells(role))

    def read(self, batch: Batch) -> None:
        """Leaves the whole `input` and `output` in the batch, and `cached` if the file has it."""
        for role in NEEDED:
            self._count(batch, role, batch.label(role), batch.cells(role))
        for column in self._of(*PARTS):
            self._read_part(batch, column)
        if self._of(*PARTS):
            self._add_parts(batch)
        for role in NEEDED:
            tokens, count = batch.values[role], batch.values.get("count", 1)
            problems = {
                "zero tokens": tokens == 0,
                "fewer tokens than requests": tokens < count,
                TOO_MANY: tokens > limits.MAX_TOKENS * count,
            }
            batch.skip(problems, batch.label(role))
        for role, problem in PAST_THE_PROMPT.items():
            if role in batch.values:
                batch.skip({problem: batch.values[role] > batch.values["input"]})

    def _of(self, *roles: str) -> list[int]:
        return [column for role in roles for column in self._columns.by_role.get(role, ())]

    def _count(self, batch: Batch, name: str | int, label: str, cells: list[Any]) -> None:
        is_mean = self._totals is not None and self._totals.form_of(label) == "mean"
        values = self._numbers.read(label, cells, whole=not is_mean)
        count = batch.values.get("count", 1)
        too_many = values > limits.MAX_TOKENS * (1 if is_mean else count)
        if is_mean:
            values = np.rint(np.where(too_many, 0, values) * count)
        problems = {TOO_MANY: too_many, "a fraction of a token": values != np.floor(values)}
        batch.store_counts(name, label, values, problems)

    def _read_part(self, batch: Batch, column: int) -> None:
        label = self._table.labels[column]
        cells = [0 if is_null(cell) else cell for cell in batch.by_column[column]]
        if column in self._of("cached") and names.SHARE & set(names.words(label)):
            head = [str(cell) for cell in self._table.sample(column)]
            in_percent = re.search("%|percent|pct", label.lower() + "".join(head))
            whole = 100 if in_percent or (numbers_in(head) > 1).any() else 1
            texts = [str(cell).rstrip("% ") for cell in cells]
            shares = self._numbers.read(label, texts, whole=False) / whole
            tokens = np.rint(shares.clip(-1, 2) * batch.values["input"])
            batch.store_counts(column, label, tokens, {"a share above 100%": shares > 1})
            self._separate[column] = False
        else:
            self._numbers.study(label, cells)
            self._count(batch, column, label, cells)

    def _add_parts(self, batch: Batch) -> None:
        values = batch.values

        def most(columns: list[int]) -> Integers:
            """Several columns of one role repeat each other."""
            return np.max([np.zeros_like(values["input"]), *(values[c] for c in columns)], axis=0)

        # Writes are given as one count, or split by how long they are kept, or both.
        written = self._of("written")
        split = [c for c in written if re.search(r"\d+_?[mh]", self._table.names[c].lower())]
        writes = np.maximum(most(written), sum(values[column] for column in split))
        cached, reasoning = most(self._of("cached")), most(self._of("reasoning"))
        values["input"] = values["input"] + most(self._of("tool"))
        total = batch.numbers("total") if batch.has("total") else np.nan
        rest = total - values["input"] - values["output"]
        for option, roles, part, other in (
            ("cached_input", ("cached", "written"), cached + writes, reasoning),
            ("reasoning_output", ("reasoning",), reasoning, cached + writes),
        ):
            whole = INCLUSIONS[option][0]
            left = part > 0
            apart = left & ((rest == part) | (rest == part + other))
            within = ~apart & ((rest == 0) | (rest == other))
            for column in self._of(*roles):  # Each provider's rows have their own columns.
                rows = left & ~batch.where(column, is_null)
                left = left & ~rows
                if answer := getattr(self._options, option):
                    apart[rows] = answer == "separate"
                elif (rows := rows & ~apart).any():
                    exceeds = part[rows] > values[whole][rows]
                    apart[rows] = self._is_separate(option, column, exceeds, within[rows])
            values[whole] = values[whole] + part * apart
            if apart.any():
                self._columns.read_as[option] = "separate"
            elif part.any():
                self._columns.read_as.setdefault(option, "included")

        for column in self._of("cached") or self._of("uncached"):
            reported = ~batch.where(column, is_null)
            self.reports_cached |= bool(reported.any())
            if not batch.has("cached"):
                cached = reported * np.maximum(values["input"] - values[column] - writes, 0)
            values["cached"] = cached
        if batch.has("prefix_tokens"):
            values["prefix_tokens"] = most(self._of("prefix_tokens"))

    def _is_separate(self, option: str, column: int, exceeds: Rows, within: Rows) -> bool:
        """`exceeds` marks rows whose part is larger than the whole, and `within` those whose total
        leaves no room for it. Some programs add up a total without it, so that proves less."""
        if self._separate.get(column):
            return True
        role, noun = INCLUSIONS[option]
        head = [row for row in self._table.head if not is_null(row[column])] or self._table.head
        wholes = [c for c in self._of(role) if any(not is_null(row[c]) for row in head)]
        usual = _is_separate_by_name(
            self._table.names[column], [self._table.names[c] for c in wholes]
        )
        if usual and not exceeds.any() and within.all():
            usual = None if role == "input" else False
        elif usual is None and within.mean() > 0.5:
            usual = False
        usual = self._separate.get(column, usual)
        if column not in self._separate and (usual or exceeds.mean() > 0.5):
            self._separate[column] = True
        elif usual is False and exceeds.mean() <= STRAY:
            self._separate[column] = False
        else:
            raise Question(
                f"Are the {noun} tokens of {self._table.labels[column]} included in "
                f"{self._columns.label(role)}, or separate and to be added to it?",
                option,
                ["included", "separate"],
            )
        return self._separate[column]
