"""The refusals of the latency database. Their messages are written for users."""

from collections.abc import Iterable


class CannotAnswer(Exception):
    """The database lacks what a configuration needs. `field` is the setting to blame."""

    def __init__(self, message: str, field: str = "config") -> None:
        super().__init__(message)
        self.field = field


class TraceNeeded(CannotAnswer):
    """The trace is missing, and `tracing.ensure_trace` can make it on this machine."""


class BadData(Exception):
    """A trace, a result or a model config cannot be stored."""


class Question(BadData):
    """A model's files leave something open. The input named by `field` settles it."""

    def __init__(self, text: str, field: str, choices: Iterable[str]) -> None:
        self.text, self.field, self.choices = text, field, list(choices)
        super().__init__(f"{text} Set `{field}` to one of: {', '.join(map(repr, self.choices))}.")
