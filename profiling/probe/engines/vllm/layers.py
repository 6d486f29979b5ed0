"""Signs vLLM's stateful layers, whose operators' arguments say little about their cost."""

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from profiling.probe import Json
from profiling.probe.errors import not_modelled
from profiling.probe.tracing import signing
from profiling.probe.tracing.graph import Node
from profiling.probe.tracing.resolver import Unit

_COLLECTIVES = {"all_reduce", "all_gather", "reduce_scatter"}


def is_collective(node: Node) -> bool:
    return node.op.namespace == "vllm" and node.name in _COLLECTIVES


def module_name(module: torch.nn.Module) -> str | None:
    """The name under which vLLM registers a layer's class, such as `rms_norm`."""
    name = getattr(type(module), "name", None)
    return name if isinstance(name, str) else None


def _sign_attention(layer: Attention, recipe: Json, context: int) -> Json:
    window = layer.sliding_window
    dims = {
        "num_heads": layer.num_heads,
        "num_kv_heads": layer.num_kv_heads,
        "head_size": layer.head_size,
        "window": window if window and window < context else None,
    }
    return signing.sign_attention(
        dims,
        recipe,
        soft_cap=bool(layer.impl.logits_soft_cap),
        sinks=bool(layer.has_sink),
        alibi=layer.impl.alibi_slopes is not None,
    )


def _sign_moe(layer: MoERunner, recipe: Json) -> Json:
    moe, experts = layer.moe_config, layer.routed_experts
    expert_weights = [experts.w13_weight, experts.w2_weight]
    routed = {id(weight) for weight in experts.parameters()}
    dims = {
        "hidden_size": moe.hidden_dim,
        "intermediate_size": moe.intermediate_size_per_partition,
        "num_experts": moe.num_experts,
        "top_k": moe.experts_per_token,
        "other_weights": [list(w.shape) for w in layer.parameters() if id(w) not in routed],
    }
    attrs = {
        "dtype": recipe["inputs"][0]["dtype"],
        "activation": moe.activation.value,
        "method": type(experts.quant_method).__name__,
        "router": type(layer.router).__name__,
    }
    share = moe.experts_per_token / moe.num_experts
    work = {
        "flops_per_unit": int(2 * share * sum(weight.numel() for weight in expert_weights)),
        "bytes_per_unit": 2 * moe.hidden_dim * moe.in_dtype.itemsize,
        "bytes_fixed": int(share * sum(weight.nbytes for weight in expert_weights)),
    }
    return signing.operation("moe", "tokens", dims, attrs, stage="body", recipe=recipe, work=work)


def moe_workspace_bytes_per_token(layer: torch.nn.Module) -> int:
    """The two buffers that vLLM's Triton experts keep for their intermediate results."""
    if not isinstance(layer, MoERunner):
        return 0
    moe = layer.moe_config
    inner, outer = moe.intermediate_size_per_partition, moe.hidden_dim
    widths = max(inner, outer) + max(2 * inner, outer)
    return int(moe.experts_per_token * widths * moe.in_dtype.itemsize)


def sign_layer(unit: Unit, context: int) -> Json:
    assert unit.call is not None
    layer = unit.call.module
    if isinstance(layer, Attention):
        return _sign_attention(layer, signing.module_recipe(unit.call), context)
    if isinstance(layer, MoERunner):
        return _sign_moe(layer, signing.module_recipe(unit.call))
    if isinstance(layer, AttentionLayerBase):
        # Without its cache and metadata such a layer returns at once, having done nothing.
        raise not_modelled(f"a layer with a special kind of cache (vLLM's {type(layer).__name__})")
    return signing.sign_module(unit)
