"""Turns a config.json into a trace: the model's signatures, and the facts that size its memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.forward_context import set_forward_context

from profiling.costs import quantization
from profiling.probe import Json
from profiling.probe.engines.vllm import layers, quantized
from profiling.probe.engines.vllm.cache_layers import kv_layers
from profiling.probe.engines.vllm.environment import VERSIONS, is_since
from profiling.probe.engines.vllm.model import META, configured, without_weights
from profiling.probe.errors import ProbeError, not_modelled
from profiling.probe.tracing import refusals, signing, tracer
from profiling.probe.tracing.activations import compiler_peak, memory_facts
from profiling.probe.tracing.assembly import USUAL, assemble
from profiling.probe.tracing.graph import Graph
from profiling.probe.tracing.labels import Sizes
from profiling.probe.tracing.program import torch_name
from profiling.probe.tracing.resolver import Unit, resolve


def _check_supported(config: Json, model_config: ModelConfig) -> None:
    if (method := model_config.quantization) not in (None, "fp8"):
        reason = quantization.refusal("The checkpoint", config, "")
        raise ProbeError(reason) if reason else not_modelled(f"{method} weights")
    if model_config.runner_type != "generate":
        raise ProbeError(refusals.NO_TEXT)
    if model_config.is_encoder_decoder:
        raise not_modelled(refusals.CROSS_ATTENTION)


@contextmanager
def traceable(config: Json, **engine_args: Any) -> Iterator[tuple[VllmConfig, torch.nn.Module]]:
    # DeepGEMM prepares weights with CUDA. No signature names it, so a trace can do without.
    with patch.dict(os.environ, VLLM_USE_DEEP_GEMM="0"), ExitStack() as stack:
        with refusals.reading_config("vLLM"):
            settings = stack.enter_context(configured(config, **engine_args))
        _check_supported(config, settings.model_config)
        model = without_weights(settings)
        with torch.compiler.set_stance("force_eager"), set_forward_context(None, settings):
            yield settings, model


def trace_pass(model: Any, hints: Sizes = tracer.FIRST_SIZES) -> Graph:
    """Trace what a model runner calls for one step."""

    def run(tokens: int, requests: int, begin_head: Callable[[], None]) -> Any:
        input_ids = torch.empty(tokens, dtype=torch.int32, device=META)
        positions = torch.empty(tokens, dtype=torch.int64, device=META)
        hidden_states = model(input_ids=input_ids, positions=positions, intermediate_tensors=None)
        begin_head()
        last_tokens = torch.empty(requests, dtype=torch.int64, device=META)
        return model.compute_logits(hidden_states[last_tokens])

    return tracer.trace(model, run, hints)


def _sign(unit: Unit, chosen: Json, context: int) -> Json:
    node = unit.nodes[0]
    if unit.kind == "collective":
        size = chosen["tensor_parallel_size"]
        return signing.sign_collective(unit, size, node.name, node.inputs[0])
    if unit.kind == "module":
        return layers.sign_layer(unit, context)
    if quantized.is_product(unit):
        return quantized.sign(unit)
    return signing.sign_stateless(unit, layers.module_name, not chosen["enforce_eager"])


def trace_model(config: Json, dtype: str = "auto", **given: Any) -> Json:
    chosen = USUAL | given
    with traceable(config, dtype=dtype, **chosen) as (settings, model):
        model_config = settings.model_config
        chosen["dtype"] = torch_name(model_config.dtype)
        facts = {
            "architecture": model_config.architecture,
            "num_layers": model_config.get_total_num_hidden_layers(),
            "max_model_len": model_config.max_model_len,
            "vocab_size": model_config.get_vocab_size(),
            "model_runner": "v2" if is_since("0.35") or settings.use_v2_model_runner else "v1",
            "kv_layers": kv_layers(settings),
        }
        units = resolve(trace_pass(model), layers.is_collective)
        signed = [_sign(unit, chosen, model_config.max_model_len) for unit in units]
    workspace = max(map(layers.moe_workspace_bytes_per_token, model.modules()))
    memory = {**memory_facts(model, units), "workspace_bytes_per_token": workspace}
    trace = assemble(VERSIONS, chosen, facts, memory, signed)
    trace["memory"] |= compiler_peak(trace["operations"])
    return trace
