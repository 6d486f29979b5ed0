"""vLLM's names, and what it refuses to run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from profiling.costs.errors import CannotAnswer
from profiling.probe.engines.description import ADA, FLASHINFER_HEAD_SIZES, HOPPER, Engine

if TYPE_CHECKING:
    from profiling.costs.configuration import Configuration
    from profiling.costs.formats import SignatureFields
    from profiling.costs.records import Gpu, Trace


class Vllm(Engine):
    name, title = "vllm", "vLLM"
    packages = {"FLASH_ATTN": "vllm", "FLASHINFER": "flashinfer-python", "TRITON_ATTN": "triton"}
    block_size = 16
    fp8 = "fp8"
    install = "Install it with: pip install vllm==0.26.0"

    def preferred_backends(self, gpu: Gpu) -> list[str]:
        return list(dict.fromkeys(filter(None, [gpu.default_attention_backend, *self.backends])))

    def check(self, configuration: Configuration, gpu: Gpu, trace: Trace) -> None:
        backend, capability = configuration.attention_backend, gpu.compute_capability
        if backend != "FLASHINFER" and configuration.block_size % 16:
            raise CannotAnswer(
                f"{backend} needs a block_size that is a multiple of 16.", "block_size"
            )
        lacks_fp8 = {"FLASH_ATTN": capability // 10 != 9, "TRITON_ATTN": capability < ADA}
        if configuration.kv_cache_dtype == "fp8" and lacks_fp8.get(backend):
            raise CannotAnswer(
                f"{backend} has no fp8 KV cache on {gpu}. Use FLASHINFER, or kv_cache_dtype=auto.",
                "kv_cache_dtype",
            )
        if (backend, configuration.kv_cache_dtype, trace.dtype) == ("FLASH_ATTN", "fp8", "float16"):
            raise CannotAnswer(
                "FLASH_ATTN has an fp8 KV cache only for bfloat16 models. "
                "Set dtype=bfloat16 or kv_cache_dtype=auto, or choose another attention_backend.",
                "kv_cache_dtype",
            )
        # Any window counts, even one that no request could fill.
        if (backend, capability) == ("FLASHINFER", HOPPER) and any(c.window for c in trace.caches):
            raise CannotAnswer(
                f"vLLM refuses FLASHINFER on {gpu} for a model with sliding-window layers. "
                "Choose another attention_backend.",
                "attention_backend",
            )

    def cannot_attend(self, signature: SignatureFields, backend: str, gpu: Gpu) -> str:
        size, capability = signature.dims["head_size"], gpu.compute_capability
        fits = {
            "FLASH_ATTN": size % 8 == 0 and size <= (512 if capability >= HOPPER else 256),
            "FLASHINFER": size in FLASHINFER_HEAD_SIZES,
            "TRITON_ATTN": size >= 32,
        }
        if not fits[backend]:
            return f"heads of size {size}"
        lacks_sinks = {"FLASH_ATTN": capability < HOPPER, "FLASHINFER": capability // 10 != 10}
        return (
            "attention sinks" if signature.attrs.get("sinks") and lacks_sinks.get(backend) else ""
        )


ENGINE = Vllm()
