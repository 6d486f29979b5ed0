"""A model's generation_config.json, by which the engines sample when a request does not say."""

from typing import Annotated, Any

from pydantic import Field

from profiling.costs import formats
from profiling.costs.errors import BadData

Number = Annotated[float, Field(strict=True)]


class _Taken(formats.Record):
    """What both engines take from it, within the bounds at which they refuse a request.

    Neither reads `do_sample`.
    """

    temperature: Number = Field(default=1, ge=0)
    top_p: Number = Field(default=1, gt=0, le=1)
    top_k: Number = Field(default=0, ge=-1, lt=2**31, multiple_of=1)
    min_p: Number = Field(default=0, ge=0, le=1)
    repetition_penalty: Number = Field(default=1, gt=0)


def check(given: Any) -> dict[str, Any]:
    """Without its nulls, which the engines pass over."""
    if not isinstance(given, dict):
        raise BadData("A generation_config.json is a JSON object.")
    kept = {key: value for key, value in given.items() if value is not None}
    taken = formats.parse(_Taken, kept)
    return kept | ({"top_k": int(taken.top_k)} if "top_k" in kept else {})
