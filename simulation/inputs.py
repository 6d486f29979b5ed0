"""The base of what users send. Pages, the API and commands parse it with the same classes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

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
