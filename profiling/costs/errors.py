"""The refusals of a store. Their messages are written for users."""

import difflib
from collections.abc import Iterable


class CannotAnswer(Exception):
    """The store lacks what a configuration needs. `field` is the setting to blame."""

    def __init__(self, message: str, field: str = "config") -> None:
        super().__init__(message)
        self.field = field


class TraceNeeded(CannotAnswer):
    """The trace is missing, and the store's `make_trace` can make it on this machine."""


class BadData(Exception):
    """A trace, a result or a model config cannot be stored."""


class Question(BadData):
    """A model's files leave something open. The input named by `field` settles it."""

    def __init__(self, text: str, field: str, choices: Iterable[str]) -> None:
        self.text, self.field, self.choices = text, field, list(choices)
        super().__init__(f"{text} Set `{field}` to one of: {', '.join(map(repr, self.choices))}.")


def unknown_gpu(name: str, known: Iterable[str]) -> CannotAnswer:
    return CannotAnswer(f"Unknown GPU {name!r}. Known GPUs: {', '.join(known)}.", "gpu")


def unknown_model(name: str, known: Iterable[str]) -> CannotAnswer:
    return CannotAnswer(
        f"Unknown model {name!r}.{suggestion(name, known)} Add it on the Models page, "
        "or with POST /api/v1/models/.",
        "model",
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, with the known names that are like this one; or nothing."""
    names, wanted = {each.lower(): each for each in known}, name.lower()[:200]
    close = [each for each in names if wanted in each][:3]
    close = close or difflib.get_close_matches(wanted, names)
    return f" Did you mean {' or '.join(names[each] for each in close)}?" if close else ""
