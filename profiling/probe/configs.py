"""Variants of a model's config.json, and the folder that an engine reads one from."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from profiling.costs.quantization import as_loaded
from profiling.probe import Json

SMALL_VOCABULARY = 8192
_NARROW_KV_HEADS = 2


@contextmanager
def model_folder(config: Json) -> Iterator[str]:
    """A folder with only this config. `auto_map` goes, so that no remote code is ever asked for."""
    with tempfile.TemporaryDirectory() as folder:
        kept = {key: value for key, value in as_loaded(config).items() if key != "auto_map"}
        Path(folder, "config.json").write_text(json.dumps(kept))
        yield folder


def text_part(config: Json) -> Json:
    return config.get("text_config", config)


def shallow(config: Json, layers: int) -> Json:
    """The model's first layers."""
    config = copy.deepcopy(config)
    text = text_part(config)
    key = "n_layer" if "n_layer" in text else "num_hidden_layers"
    depth, text[key] = text.get(key), layers
    for name, value in text.items():  # Whatever has an entry for each layer.
        is_list = isinstance(value, list) or name == "hybrid_override_pattern"
        if is_list and (len(value) == depth or name in ("layer_types", "layers_block_type")):
            text[name] = value[:layers]
    return config


def small_vocabulary(config: Json) -> Json:
    config = copy.deepcopy(config)
    text = text_part(config)
    text.update(vocab_size=SMALL_VOCABULARY, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return config


def narrow(config: Json) -> Json:
    """A copy that launches the same kernels but gives the GPU almost nothing to do."""
    config = small_vocabulary(config)
    text = text_part(config)
    if "hidden_size" not in text:
        return config
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    # With one KV head, or few query heads, the backends take other and slower paths on the host.
    heads = 2048 // head_dim // 2 * 2
    text.update(head_dim=head_dim, hidden_size=heads * head_dim)
    text.update(num_attention_heads=heads, num_key_value_heads=_NARROW_KV_HEADS)
    for key in ("intermediate_size", "moe_intermediate_size"):
        if key in text:
            text[key] = 128
    return config


def narrow_cache_bytes(config: Json, tokens: int) -> int:
    """The cache that holds this many tokens of a narrow copy."""
    text = text_part(config)
    layers = text.get("num_hidden_layers") or text.get("n_layer") or 32
    return int(tokens * layers * _NARROW_KV_HEADS * 4 * text.get("head_dim", 128))
