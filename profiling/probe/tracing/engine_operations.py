"""The signatures of a step that lie outside the model: the sampler, and the host's work."""

from collections import Counter

from profiling.costs.layers import ATTENTION
from profiling.probe import Json
from profiling.probe.tracing.signing import operation

_FRONT_END = ("submit", "admit", "deliver", "emit", "http_in", "http_out")


def _layer_operations(operations: list[Json], num_layers: int) -> dict[str, int]:
    """What one layer launches. The cost of launching depends on this, and hardly on widths."""
    calls: Counter[str] = Counter()
    for entry in operations:
        if entry["stage"] == "body" and entry["recipe"]["kind"] != "collective":
            calls[entry["signature"]["op"]] += entry["calls"]
    per_layer = {op: round(count / num_layers) for op, count in sorted(calls.items())}
    return {op: count for op, count in per_layer.items() if count}


def engine_operations(facts: Json, model_operations: list[Json]) -> list[Json]:
    runner = {"model_runner": facts["model_runner"]}
    by_backend = {"varies_with": ["attention_backend"]}
    session = {"kind": "host"}

    def host(phase: str, dims: Json, attrs: Json, **extra: object) -> Json:
        recipe = {**session, "phase": phase}
        return operation(f"host_{phase}", "host", dims, attrs, stage=phase, recipe=recipe, **extra)

    layer = {"layer": _layer_operations(model_operations, facts["num_layers"])}
    graphs = {**runner, "enforce_eager": facts["enforce_eager"]}
    # Layers with and without a window form several cache groups, each with blocks to keep.
    cache: Json = {"hybrid_cache": True} if len(facts["kv_layers"]) > 1 else {}
    if others := {each.get("kind", ATTENTION) for each in facts["kv_layers"]} - {ATTENTION}:
        cache["layer_kinds"] = sorted(others)  # Their caches are kept by other code.
    if any(each.get("chunk") for each in facts["kv_layers"]):
        cache["chunked_attention"] = True
    return [
        operation(
            "sampler",
            "requests",
            {"vocab_size": facts["vocab_size"]},
            {**runner, "dtype": facts["dtype"]},
            stage="head",
            recipe={"kind": "sampler"},
            varies_with=["sampling"],
        ),
        operation(
            "bookkeeping",
            "requests",
            {},
            runner,
            stage="head",
            recipe={**session, "phase": "bookkeeping"},
            **by_backend,
        ),
        host("launch", layer, graphs, calls=facts["num_layers"], **by_backend),
        host("prepare", {}, graphs, **by_backend),
        host("plan", {}, graphs, **by_backend),
        host("sample", {}, runner, varies_with=["sampling"]),
        *(host(phase, {}, cache) for phase in ("schedule", "update")),
        *(host(phase, {}, {}) for phase in _FRONT_END),
    ]
