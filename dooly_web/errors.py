"""The one shape of an error: `detail` for people, and `errors` with the field of each cause."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypedDict

import pydantic
from rest_framework.exceptions import APIException

from profiling.costs.errors import BadData, CannotAnswer
from simulation.inputs import MOST_CAUSES, BadInput, Cause, causes_of, detail_of

# The exceptions whose messages are written for users.
REFUSALS = (BadInput, BadData, CannotAnswer, pydantic.ValidationError)
FAILURE = "Dooly failed. The server's log has the cause."


class Conflict(APIException):
    status_code = 409


class Error(TypedDict):
    detail: str
    errors: list[Cause]


def describe(error: Exception | str) -> Error:
    causes = list(islice(_causes(error), MOST_CAUSES))
    return {"detail": detail_of(causes), "errors": causes}


def _causes(error: Exception | str) -> Iterator[Cause]:
    if isinstance(error, pydantic.ValidationError):
        yield from causes_of(error)
    elif isinstance(error, APIException):
        yield from _nested_causes(error.detail, [])
    elif isinstance(error, CannotAnswer):
        field = "config" if error.field == "config" else f"config.{error.field}"
        yield {"field": field, "message": str(error)}
    else:
        yield {"field": getattr(error, "field", None), "message": str(error)}


def _nested_causes(detail: Any, path: list[Any]) -> Iterator[Cause]:
    if isinstance(detail, dict):
        for key, inner in detail.items():
            yield from _nested_causes(inner, path if key == "non_field_errors" else [*path, key])
    elif isinstance(detail, list):
        for index, inner in enumerate(detail):
            yield from _nested_causes(inner, path if isinstance(inner, str) else [*path, index])
    else:
        yield {"field": ".".join(map(str, path)) or None, "message": str(detail)}


def add_to_schema(result: dict[str, Any], **_: Any) -> dict[str, Any]:
    """A hook of the OpenAPI schema: any route may answer with an error."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    refusal = {"description": "The request was refused.", "content": content}
    for operations in result["paths"].values():
        for operation in operations.values():
            operation["responses"].setdefault("4XX", refusal)
    return result
