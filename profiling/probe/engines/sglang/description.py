"""SGLang's names, and what it refuses to run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from profiling.costs.errors import CannotAnswer
from profiling.probe.engines.description import ADA, FLASHINFER_HEAD_SIZES, HOPPER, Engine

if TYPE_CHECKING:
    from profiling.costs.configuration import Configuration
    from profiling.costs.formats import SignatureFields
    from profiling.costs.records import Gpu, Trace


class Sglang(Engine):
    name, title = "sglang", "SGLang"
    packages = {"fa3": "sglang-kernel", "flashinfer": "flashinfer-python", "triton": "triton"}
    block_size = 1
    fp8 = "fp8_e4m3"
    requirement = "sglang==0.5.17"
    own_names = {
        "block_size": "page_size",
        "max_model_len": "context_length",
        "max_num_batched_tokens": "chunked_prefill_size",
        "max_num_seqs": "max_running_requests",
        "gpu_memory_utilization": "mem_fraction_static",
        "num_gpu_blocks_override": "max_total_tokens",
    }
    preemption = "retraction"
    mixes_steps = False
    spare_tokens = 7

    def preferred_backends(self, gpu: Gpu, trace: Trace | None = None) -> list[str]:
        """On Blackwell it prefers trtllm_mha, which is not modelled."""
        first, *others = self.backends
        return [first, *others] if gpu.compute_capability // 10 == 9 else [*others, first]

    def check(self, configuration: Configuration, gpu: Gpu, trace: Trace) -> None:
        backend, capability = configuration.attention_backend, gpu.compute_capability
        if backend == "fa3" and capability // 10 > 9:
            raise CannotAnswer(
                f"SGLang's fa3 does not run on {gpu}. Use flashinfer or triton.",
                "attention_backend",
            )
        lacks = {"fa3": capability < HOPPER or trace.dtype == "float16", "triton": capability < ADA}
        if configuration.kv_cache_dtype == "fp8" and lacks.get(backend):
            raise CannotAnswer(
                f"{backend} has no fp8 KV cache for a {trace.dtype} model on {gpu}. "
                "Use flashinfer, or kv_cache_dtype=auto.",
                "kv_cache_dtype",
            )

    def cannot_attend(self, signature: SignatureFields, backend: str, gpu: Gpu) -> str:
        size = signature.dims["head_size"]
        fits = {"fa3": size % 8 == 0 and size <= 256, "flashinfer": size in FLASHINFER_HEAD_SIZES}
        if not fits.get(backend, True):
            return f"heads of size {size}"
        return "attention sinks" if signature.attrs.get("sinks") and backend == "flashinfer" else ""


ENGINE = Sglang()
