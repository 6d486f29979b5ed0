"""What a running SGLang scheduler chose at its start."""

from typing import Any

import torch

from profiling.probe import Json


def _mib(gib: float) -> int:
    return round(gib * 1024)


def _memory(scheduler: Any) -> Json:
    """SGLang's `free` figures are the whole GPU's, so they count other processes too."""
    runner = scheduler.tp_worker.model_runner
    weights = sum(each.numel() * each.element_size() for each in runner.model.parameters())
    return {
        "weights_mib": weights // 2**20,
        "kv_cache_mib": _mib(runner.token_to_kv_pool.mem_usage),
        "torch_reserved_mib": torch.cuda.memory_reserved() // 2**20,
        "free_before_weights_mib": _mib(runner.pre_model_load_memory),
        "free_after_graphs_mib": _mib(scheduler.startup_available_gpu_memory_gb),
    }


def observe(scheduler: Any) -> Json:
    runner = scheduler.tp_worker.model_runner
    decode, prefill = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
    named = ("max_total_num_tokens", "page_size", "max_running_requests", "max_prefill_tokens")
    return {
        **{name: getattr(scheduler, name) for name in named},
        "num_gpu_blocks": scheduler.max_total_num_tokens // scheduler.page_size,
        "chunked_prefill_size": scheduler.chunked_prefill_size,
        "context_length": scheduler.model_config.context_len,
        "mem_fraction_static": runner.mem_fraction_static,
        "overlap": scheduler.enable_overlap,
        "decode_graph_sizes": list(getattr(decode, "capture_bs", ())),
        "prefill_graph_sizes": list(getattr(prefill, "capture_num_tokens", ())),
        # Where it has planned graphs, SGLang falls back on this runner only for lack of memory.
        "prefill_graphs_dropped": prefill is runner.eager_runner
        and runner.server_args.cuda_graph_config.prefill.backend != "disabled",
        "memory": _memory(scheduler),
    }
