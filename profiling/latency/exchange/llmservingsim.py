"""LLMServingSim's profile folder, HARDWARE/MODEL/VARIANT. Times are microseconds for one call."""

import json
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from profiling.latency.exchange.roles import Roles, ladder
from profiling.latency.exchange.tables import Row, as_csv

SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Each layer's roles, and how often the simulator calls it in a block; 0 is once in a step.
DENSE = {
    "embedding": (["embedding"], 0),
    "layernorm": (["norm", "other"], 2),
    "qkv_proj": (["qkv"], 1),
    "qk_norm": ([], 1),  # vLLM compiles it into one kernel with the rotary embedding.
    "rotary_emb": (["rope"], 1),
    "o_proj": (["output"], 1),
    "gate_up_proj": (["up"], 1),
    "act_fn": (["activation"], 1),
    "down_proj": (["down"], 1),
    "final_layernorm": (["final_norm"], 0),
}
LONGEST_CACHE = 32768


def files(exported: Sequence[Roles]) -> dict[str, str]:
    configuration, trace = exported[0].configuration, exported[0].trace
    variant = SHORT_DTYPES.get(trace.dtype, trace.dtype)
    if configuration.kv_cache_dtype != "auto":
        variant += f"-kv{configuration.kv_cache_dtype}"
    root = f"{configuration.gpu}/{configuration.model}/{variant}"
    # JSON is YAML too.
    written = {f"{root}/meta.yaml": json.dumps(_meta(exported, variant), indent=2) + "\n"}
    for roles in exported:
        tables = {"dense": _dense, "per_sequence": _per_sequence, "attention": _attention}
        tables |= {"moe": _moe} if roles.has("moe") else {}
        folder = f"{root}/tp{roles.configuration.tensor_parallel_size}"
        written |= {f"{folder}/{name}.csv": as_csv(rows(roles)) for name, rows in tables.items()}
    return written


def _meta(exported: Sequence[Roles], variant: str) -> dict[str, Any]:
    first = exported[0]
    return {
        "exported_by": "dooly",
        "vllm_version": first.trace.engine_version,
        "hardware": first.gpu.name,
        "model": first.configuration.model,
        "variant": variant,
        "attention_backend": first.configuration.attention_backend,
        "tp_degrees": [roles.configuration.tensor_parallel_size for roles in exported],
        "source_by_tp": {r.configuration.tensor_parallel_size: r.source for r in exported},
        "engine_effective": {
            "block_size": first.configuration.block_size,
            "max_num_batched_tokens": min(roles.reach("tokens") for roles in exported),
            "max_num_seqs": min(roles.reach("requests") for roles in exported),
        },
        "skew_fit": {"enabled": False},
    }


def _dense(roles: Roles) -> Iterator[Row]:
    sizes = roles.corners("tokens")
    for layer, (names, calls) in DENSE.items():
        times = roles.ms(sizes, *names) * 1e3 / (calls * roles.layers or 1)
        for tokens, time in zip(sizes, times, strict=True):
            yield {"layer": layer, "tokens": tokens, "time_us": time}


def _per_sequence(roles: Roles) -> Iterator[Row]:
    sizes = roles.corners("requests")
    for layer in ("lm_head", "sampler"):
        for sequences, ms in zip(sizes, roles.ms(sizes, layer), strict=True):
            yield {"layer": layer, "sequences": sequences, "time_us": ms * 1e3}


def _attention(roles: Roles) -> Iterator[Row]:
    caches = [0, *ladder(16, min(roles.reach("context") - 1, LONGEST_CACHE), 2)]
    prefills = [(0, 0), *product(ladder(16, roles.reach("tokens"), 2), caches)]
    decodes = [(0, 0), *product(ladder(1, roles.reach("requests"), 2), caches[1:])]
    cells = [(*prefill, *decode) for prefill, decode in product(prefills, decodes)][1:]
    batches = [
        [[kv_decode, 1, count]] * bool(count) + [[kv_prefill, chunk, 1]] * bool(chunk)
        for chunk, kv_prefill, count, kv_decode in cells
    ]
    for cell, ms in zip(cells, roles.attention_ms(batches), strict=True):
        keys = zip(("prefill_chunk", "kv_prefill", "n_decode", "kv_decode"), cell, strict=True)
        yield {**dict(keys), "time_us": ms * 1e3}


def _moe(roles: Roles) -> Iterator[Row]:
    """One curve, which holds the experts that so many tokens touch, so it serves every count."""
    sizes, experts = roles.corners("tokens"), roles.dims("moe")["num_experts"]
    for tokens, ms in zip(sizes, roles.ms(sizes, "moe") / roles.layers, strict=True):
        yield {"tokens": tokens, "activated_experts": experts, "time_us": ms * 1e3}
