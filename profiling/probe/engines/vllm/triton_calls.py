"""Makes operators of the Triton kernels that model code launches directly, which no tracer sees.

On a GPU each runs the kernel itself, so it is timed like any other operator.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from torch import Tensor

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"


@torch.library.custom_op("dooly::fused_qk_rmsnorm_rope_gate", mutates_args=(), device_types="cuda")
def _norm_rope_gate(
    q_gate: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    table: Tensor,
    positions: Tensor,
    eps: float,
    heads: int,
    kv_heads: int,
    head_size: int,
    rotary_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = resolve_name(f"{_LAYERS}.fused_qk_norm_rope:fused_qk_rmsnorm_rope_gate")
    sizes = heads, kv_heads, head_size, rotary_size
    return kernel(q_gate, k, q_weight, k_weight, table, positions, eps, *sizes)


@_norm_rope_gate.register_fake
def _queries_keys_gates(q_gate: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    half = q_gate.shape[0], q_gate.shape[1] // 2
    return q_gate.new_empty(half), k.new_empty(k.shape), q_gate.new_empty(half)


@torch.library.custom_op("dooly::fused_indexer_q_rope_quant", mutates_args=(), device_types="cuda")
def _indexer_query(
    positions: Tensor,
    q: Tensor,
    table: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    kernel = resolve_name(f"{_LAYERS}.sparse_attn_indexer:fused_indexer_q_rope_quant")
    return kernel(positions, q, table, weights, softmax_scale, head_scale, is_neox)


@_indexer_query.register_fake
def _queries_weights(positions: Tensor, q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    fp8 = q.new_empty(q.shape, dtype=torch.float8_e4m3fn)
    return fp8, q.new_empty(q.shape[:2], dtype=torch.float32)


_CALLED_FROM = {
    f"{_MODELS}.qwen3_next.fused_qk_rmsnorm_rope_gate": _norm_rope_gate,
    f"{_MODELS}.deepseek_v2.fused_indexer_q_rope_quant": _indexer_query,
}


@contextmanager
def as_operators() -> Iterator[None]:
    """In the model code that has been imported."""
    with ExitStack() as stack:
        for name, operator in _CALLED_FROM.items():
            if name.rpartition(".")[0] in sys.modules:
                stack.enter_context(patch(name, operator, create=True))
        yield
