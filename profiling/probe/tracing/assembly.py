"""Puts a model's signed units together as a trace."""

import json

from profiling.probe import Json
from profiling.probe.tracing.engine_operations import engine_operations
from profiling.probe.versions import Versions

USUAL: Json = {"tensor_parallel_size": 1, "enforce_eager": False}  # Every trace names these.


def _count_calls(signed: list[Json]) -> list[Json]:
    """Merge equal signatures, keeping the order in which they first ran."""
    merged: dict[str, Json] = {}
    for entry in signed:
        key = json.dumps([entry["signature"], entry["stage"]], sort_keys=True)
        merged.setdefault(key, {**entry, "calls": 0})["calls"] += entry["calls"]
    return list(merged.values())


def assemble(engine: Versions, chosen: Json, facts: Json, memory: Json, signed: list[Json]) -> Json:
    """`chosen` are the settings that it was traced with, and `facts` describe the model."""
    about = {"engine": engine.package, "engine_version": engine.installed(), **chosen, **facts}
    operations = _count_calls(signed)
    operations += engine_operations(about, operations)
    for entry in operations:
        entry["recipe"] = {**entry["recipe"], "engine_args": chosen}
    head = {"format": "dooly-trace", "version": 1, **about}
    return {**head, "memory": memory, "operations": operations}
