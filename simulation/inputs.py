"""The base of what users send. Pages, the API and commands parse it with the same classes."""

from collections.abc import Iterable
from typing import Annotated, Any, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MOST_CAUSES = 20
ONE_LINE = r"^[^\x00-\x1f\x7f]*$"  # No control character, which a database or terminal acts on.
Line = Annotated[str, Field(max_length=200, pattern=ONE_LINE)]


class BadInput(ValueError):
    """Input that cannot be used. `field` is its dotted path in the request."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Input(BaseModel):
    """Refuses unknown keys, NaN, and a value of the wrong type, such as `true` for a count."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _take_whole_floats_as_counts(cls, given: Any) -> Any:
        """JSON has one kind of number, so 20.0 and 1e3 are counts."""
        if not isinstance(given, dict):
            return given
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in given.items()
        }

    def as_json(self) -> dict[str, Any]:
        """Data that parses to the same again, with today's defaults written out."""
        return self.model_dump(mode="json", exclude_none=True)


class Cause(TypedDict):
    field: str | None
    message: str


def causes_of(error: ValidationError) -> list[Cause]:
    found = error.errors(include_url=False, include_input=False)
    return [*map(_pydantic_cause, found[:MOST_CAUSES])]


def detail_of(causes: Iterable[Cause]) -> str:
    """For people: a line for each."""
    return "\n".join(": ".join(filter(None, (each["field"], each["message"]))) for each in causes)


def _pydantic_cause(error: Any) -> Cause:
    message = {
        "extra_forbidden": "Unknown key.",
        "missing": "This field is required.",
        "model_type": "Expected a JSON object.",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    if error.get("ctx", {}).get("pattern") == ONE_LINE:
        message = "It must not hold a line break or another control character."
    path = ".".join(str(part)[:100] for part in error["loc"])
    return {"field": path or None, "message": message}
