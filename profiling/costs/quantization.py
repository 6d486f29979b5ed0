"""How a checkpoint stores its weights, and whether that is modelled. It needs no Django."""

import re
from collections.abc import Mapping
from typing import Any

from profiling.costs.errors import BadData, Question

Config = dict[str, Any]

# The answers to "how are its weights stored?"
WEIGHT_FORMATS: Mapping[str, str] = {
    "bf16": "16-bit",
    "fp8_block": "FP8 in 128 × 128 blocks",
    "fp8": "FP8 with a scale per tensor",
    "fp8_channel": "FP8 with a scale per channel",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
    "awq": "AWQ",
    "gptq": "GPTQ",
    "other": "another quantized format",
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
_MODELLED = "It models 16-bit weights, and FP8 in blocks, as in Qwen's FP8 checkpoints."

_NAMES_A_FORMAT = re.compile(
    r"(nv|mx)?fp[468](?!\d)|float[468](?!\d)|e4m3|e5m2|e2m1|gptq|gguf|smoothquant"
    r"|auto.?round|(?<![a-z])(awq|u?int[1-8]"
    r"|w[1-8](a(fp)?\d+|g\d+)?|(?<!\d)[1-8][-_]?bits?|[\d.]+bpw|bnb|nf4"
    r"|i?q[1-8]_\w+|exl[23]|aqlm|hqq|marlin|quantized|modelopt)(?![a-z\d])|awq$",
    re.IGNORECASE,
)


def _described(config: Config) -> Any:
    """In the order in which vLLM looks. MLX and ChatGLM have keys of their own."""
    text = config.get("text_config")
    parts = (config, text) if isinstance(text, dict) else (config,)
    keys = ("quantization_config", "compression_config", "quantization", "quantization_bit")
    return next((part[key] for part in parts for key in keys if part.get(key)), None)


def is_named_in(config: Config) -> bool:
    return _described(config) is not None


def check_file(hf_quant_config: Any) -> Config:
    if not isinstance(hf_quant_config, dict) or not names_a_method(hf_quant_config):
        raise BadData(
            'An hf_quant_config.json is a JSON object with a "quantization" or a "quant_method".'
        )
    return hf_quant_config


def names_a_method(hf_quant_config: Config) -> bool:
    return any(hf_quant_config.get(key) for key in ("quantization", "quant_algo", "quant_method"))


def merged(config: Config, hf_quant_config: Config | None) -> Config:
    """The config as vLLM holds it: the other file counts only without a `quantization_config`."""
    if hf_quant_config and not config.get("quantization_config"):
        return config | {"quantization_config": hf_quant_config}
    return config


def answered(config: Config, weight_format: str) -> Config:
    """The config of a checkpoint whose files name no format, once the user has."""
    if weight_format == "fp8_block":
        config = merged(config, None if is_named_in(config) else _BLOCK_FP8)
        if _described(config) == _BLOCK_FP8:
            return config
    if weight_format and is_named_in(config):
        raise BadData(f"Its files say that it has {_in_words(config)}. Leave weight_format out.")
    return config


def question(name: str, config: Config, weight_format: str) -> Question | None:
    """To be asked where only the name says that the weights are not 16-bit."""
    found = _NAMES_A_FORMAT.search(name.rpartition("/")[2])
    if not found or weight_format or is_named_in(config):
        return None
    return Question(
        f"The name {name} says {found[0]}, but its config.json names no quantization. Give the "
        "hf_quant_config.json beside it, if there is one. If not, how are its weights stored?",
        "weight_format",
        WEIGHT_FORMATS,
    )


def refusal(name: str, config: Config, weight_format: str) -> str:
    """Why the latency of these weights cannot be predicted. Empty if it can."""
    if question(name, config, weight_format):
        return (
            f"{name} is stored as 16-bit, but is named like a quantized checkpoint. Add it again, "
            "with its hf_quant_config.json or its weight_format."
        )
    if is_named_in(config):
        stored = "" if _is_block_fp8(_described(config)) else _in_words(config)
    else:
        is_plain = weight_format in ("", "bf16")
        stored = (
            "" if is_plain else f"weights in {WEIGHT_FORMATS.get(weight_format, weight_format)}"
        )
    return stored and f"{name} has {stored}, which Dooly does not model yet. {_MODELLED}"


def _is_block_fp8(described: Any) -> bool:
    """vLLM takes a ModelOpt file's `quant_algo` over any `quant_method`."""
    return (
        isinstance(described, dict)
        and str(described.get("quant_method")).lower() == "fp8"
        and bool(described.get("weight_block_size"))
        and described.get("activation_scheme") != "static"
        and not described.get("quantization")
    )


def _in_words(config: Config) -> str:
    described = _described(config)
    outer = described if isinstance(described, dict) else {}
    inner = outer.get("quantization")
    given = outer | (inner if isinstance(inner, dict) else {})
    method = str(given.get("quant_method") or "")[:40].lower()
    if algorithm := given.get("quant_algo"):
        weights = f"{str(algorithm)[:40]} weights from ModelOpt"
    elif method == "fp8":
        scales = "static" if given.get("activation_scheme") == "static" else "dynamic"
        unit = "block" if given.get("weight_block_size") else "tensor"
        weights = f"per-{unit} FP8 weights with {scales} activation scales"
    else:
        weights = f"{WEIGHT_FORMATS.get(method, method) or 'quantized'} weights"
    cache = given.get("kv_cache_quant_algo") or given.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"{'FP' if cache.get('type') == 'float' else 'INT'}{cache.get('num_bits', 8)}"
    return f"{weights} and a KV cache in {str(cache)[:40]}" if cache else weights
