"""Sets up what a signature needs of vLLM in order to run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from profiling.probe import Json, configs
from profiling.probe.engines.vllm.attention_bench import AttentionBench
from profiling.probe.engines.vllm.model import configured, with_random_weights
from profiling.probe.engines.vllm.module_bench import ModuleBench
from profiling.probe.engines.vllm.quantized import QuantizedLinearBench
from profiling.probe.engines.vllm.sampler_bench import SamplerBench
from profiling.probe.errors import ProbeError
from profiling.probe.sweeps.bench import Bench
from profiling.probe.sweeps.program_bench import ProgramBench

_SETTINGS = ("attention_backend", "kv_cache_dtype", "block_size")


def _engine_args(task: Json) -> Json:
    attrs, limits = task["signature"]["attrs"], task["limits"]
    return {
        **task["recipe"]["engine_args"],
        **{name: attrs[name] for name in _SETTINGS if name in attrs},
        "max_num_batched_tokens": max(limits["tokens"], limits["requests"]),
        "max_num_seqs": limits["requests"],
        "max_model_len": limits["context"],
    }


@contextmanager
def _layer(task: Json, config: Json) -> Iterator[tuple[Any, Any]]:
    """The engine's settings and one of its modules, in a model that ends at that layer."""
    path = task["recipe"]["path"]
    index = re.search(r"\.(\d+)\.", path)
    config = configs.small_vocabulary(configs.shallow(config, int(index[1]) + 1 if index else 1))
    with configured(config, **_engine_args(task)) as settings:
        yield settings, with_random_weights(settings).get_submodule(path)


@contextmanager
def bench_for(task: Json, config: Json) -> Iterator[Bench]:
    match task["recipe"]["kind"]:
        case "program":  # Importing vLLM has registered its operators.
            yield ProgramBench(task)
        case "attention":
            with _layer(task, config) as (settings, layer):
                yield AttentionBench(task, settings, layer)
        case "module":
            with _layer(task, config) as (settings, layer):
                yield ModuleBench(task, settings, layer)
        case "quantized_linear":
            with configured(config, **_engine_args(task)) as settings:
                yield QuantizedLinearBench(task, settings)
        case "sampler":
            with configured(config, **_engine_args(task)) as settings:
                yield SamplerBench(task, settings)
        case kind:
            raise ProbeError(f"the probe cannot measure a {kind}")
