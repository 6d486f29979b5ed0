"""How a checkpoint stores its weights, and whether that is modelled. It needs no Django."""

import re
from collections.abc import Mapping
from typing import Any

from profiling.costs.errors import BadData, Question
from profiling.costs.weight_formats import FORMATS, PLAIN, Weights

Config = dict[str, Any]

# The answers to "how are its weights stored?"
WEIGHT_FORMATS: Mapping[str, str] = {name: each.title for name, each in FORMATS.items()} | {
    "other": "another quantized format"
}
_KEYS = ("quantization_config", "compression_config", "quantization", "quantization_bit")
_METHODS = (
    "fp8", "fbgemm_fp8", "modelopt", "modelopt_fp4", "mxfp4", "awq", "gptq", "compressed-tensors",
)  # fmt: skip
_MODELLED = "It models 16-bit weights, FP8, NVFP4, MXFP4, and 4-bit AWQ and GPTQ."

_GPTQ_LAYERS = "modules_in_block_to_quantize"
_PROJECTIONS = ["proj", "dense", "fc", "c_attn", "query_key_value", "w1", "w2", "w3", "wo", "wqkv"]
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")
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
    return next((part[key] for part in parts for key in _KEYS if part.get(key)), None)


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


def as_loaded(config: Config) -> Config:
    """For an engine that sees no weights, and so would take some checkpoints for 16-bit.

    It finds GPTQ's layers among the tensors, and knows only some of ModelOpt's layouts.
    """
    described = config.get("quantization_config")
    if not isinstance(described, dict):
        return config
    if described.get("quant_method") == "gptq" and not described.get(_GPTQ_LAYERS):
        return config | {"quantization_config": described | {_GPTQ_LAYERS: _PROJECTIONS}}
    if not _algorithm(described):
        return config
    flat = {"quant_method": "modelopt"} | described | (described.get("quantization") or {})
    if "exclude_modules" in flat:
        flat["ignore"] = flat.pop("exclude_modules")
    if isinstance(layers := flat.get("quantized_layers"), dict):
        # Tens of thousands may be listed, and a layer's experts all take its first one's format.
        flat["quantized_layers"] = {k: v for k, v in layers.items() if not _LATER_EXPERT.search(k)}
    kept = {key: value for key, value in flat.items() if key not in ("producer", "quantization")}
    return config | {"quantization_config": kept}


def _algorithm(described: Config) -> Any:
    inner = described.get("quantization") or described
    return isinstance(inner, dict) and inner.get("quant_algo")


def stored_as(config: Config, weights: Weights) -> Config:
    """The config of this model with every layer but its head stored so."""
    config = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = {key: value for key, value in text.items() if key not in _KEYS}
    return merged(config, weights.described)


def answered(config: Config, weight_format: str) -> Config:
    """The config of a checkpoint whose files name no format, once the user has."""
    if weight_format in FORMATS and (usual := FORMATS[weight_format].described):
        config = merged(config, None if is_named_in(config) else usual)
        if _described(config) == usual:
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
        stored = "" if _may_be_modelled(_described(config)) else _in_words(config)
    else:
        stored = "" if weight_format in ("", PLAIN) else f"weights in {WEIGHT_FORMATS['other']}"
    return stored and f"{name} has {stored}, which Dooly does not model yet. {_MODELLED}"


def _may_be_modelled(described: Any) -> bool:
    """Tracing has the last word, since a method can stand for several formats."""
    if not isinstance(described, dict):
        return False
    method = str(described.get("quant_method")).lower().replace("_tensors", "-tensors")
    return bool(_algorithm(described)) or method in _METHODS and described.get("bits", 4) == 4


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
        bits = f"{given['bits']}-bit " if isinstance(given.get("bits"), int) else ""
        weights = f"{bits}{WEIGHT_FORMATS.get(method, method) or 'quantized'} weights"
    cache = given.get("kv_cache_quant_algo") or given.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"{'FP' if cache.get('type') == 'float' else 'INT'}{cache.get('num_bits', 8)}"
    return f"{weights} and a KV cache in {str(cache)[:40]}" if cache else weights
