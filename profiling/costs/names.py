"""Checkpoints that run just what a shipped one does, such as its Instruct version."""

import csv
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from profiling.costs import shipped
from profiling.costs.errors import CannotAnswer
from profiling.costs.records import Model, Trace
from profiling.costs.store import Store

_TABLES = shipped.DATA


class Twin(NamedTuple):
    same_shape_as: str
    max_model_len: int | None
    generation_config: dict[str, Any] | None


@cache
def twins() -> dict[str, Twin]:
    sampling = shipped.generation_configs([_TABLES / "sampling.csv"])
    return {
        name: Twin(other, int(length) if length else None, sampling.get(name))
        for name, other, length in [*csv.reader((_TABLES / "names.csv").read_text().split())][1:]
    }


def model_for(name: str, store: Store) -> Model:
    """The stored model whose traces serve this name. One stored under the name itself is first."""
    try:
        return store.model(name)
    except CannotAnswer as unknown:
        try:
            return store.model(twins()[name].same_shape_as)
        except (KeyError, CannotAnswer):
            raise unknown from None


def as_named(trace: Trace, name: str) -> Trace:
    """With what the twin of that name has of its own. Its `model` keeps the stored one's name."""
    if name == trace.model.name:
        return trace
    _, length, sampling = twins()[name]
    model = replace(trace.model, generation_config=sampling or trace.model.generation_config)
    if length:
        model = replace(model, config=model.config | {"max_position_embeddings": length})
    return replace(trace, model=model, max_model_len=length or trace.max_model_len)
