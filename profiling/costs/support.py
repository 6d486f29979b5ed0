"""What an engine refuses to run on a GPU, whatever the workload."""

from collections.abc import Sequence

from profiling.costs.configuration import Configuration
from profiling.costs.engines import SGLANG, engine_named
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import Operation, SignatureFields
from profiling.costs.gpu_catalog import GIB
from profiling.costs.records import Gpu, Trace

AMPERE, ADA, HOPPER = 80, 89, 90
FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)


def preferred_backends(engine: str, gpu: Gpu) -> list[str]:
    figures = gpu.compute_capability, gpu.default_attention_backend
    return engine_named(engine).preferred_backends(*figures)


def check(
    configuration: Configuration, gpu: Gpu, trace: Trace, operations: Sequence[Operation]
) -> None:
    """Raise CannotAnswer with the reason and the setting to change."""
    if trace.weight_bytes >= gpu.memory_bytes:
        raise CannotAnswer(
            f"The weights of {configuration.model} need {trace.weight_bytes / GIB:.1f} GiB on each "
            f"GPU with tensor_parallel_size={configuration.tensor_parallel_size}, and {gpu} has "
            f"{gpu.memory_bytes / GIB:.1f} GiB of memory. "
            "Raise tensor_parallel_size or choose a larger GPU.",
            "tensor_parallel_size",
        )
    if not gpu.compute_capability:  # Not a CUDA device, so the rules below are not its rules.
        return
    if gpu.compute_capability < AMPERE:
        raise CannotAnswer(f"{gpu} is older than compute capability 8.0: not modelled.", "gpu")
    if configuration.engine == SGLANG.name:
        _check_sglang(configuration, gpu, trace)
    else:
        _check_cache(configuration, gpu, trace)
    for operation in operations:
        if operation.signature.axis == "batch":
            _check_attention(operation.signature, configuration.attention_backend, gpu)


def _check_sglang(configuration: Configuration, gpu: Gpu, trace: Trace) -> None:
    backend, capability = configuration.attention_backend, gpu.compute_capability
    if backend == "fa3" and capability // 10 > HOPPER // 10:
        raise CannotAnswer(
            f"SGLang's fa3 does not run on {gpu}. Use flashinfer or triton.", "attention_backend"
        )
    lacks_fp8 = {"fa3": capability < HOPPER or trace.dtype == "float16", "triton": capability < ADA}
    if configuration.kv_cache_dtype == "fp8" and lacks_fp8.get(backend):
        raise CannotAnswer(
            f"{backend} has no fp8 KV cache for a {trace.dtype} model on {gpu}. "
            "Use flashinfer, or kv_cache_dtype=auto.",
            "kv_cache_dtype",
        )


def _check_cache(configuration: Configuration, gpu: Gpu, trace: Trace) -> None:
    backend, capability = configuration.attention_backend, gpu.compute_capability
    if backend != "FLASHINFER" and configuration.block_size % 16:
        raise CannotAnswer(f"{backend} needs a block_size that is a multiple of 16.", "block_size")
    lacks_fp8 = {"FLASH_ATTN": capability // 10 != HOPPER // 10, "TRITON_ATTN": capability < ADA}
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
    windowed = any(layer["window"] for layer in trace.kv_layers)
    if backend == "FLASHINFER" and capability == HOPPER and windowed:
        raise CannotAnswer(
            f"vLLM refuses FLASHINFER on {gpu} for a model with sliding-window layers. "
            "Choose another attention_backend.",
            "attention_backend",
        )


def _check_attention(signature: SignatureFields, backend: str, gpu: Gpu) -> None:
    size, capability = signature.dims["head_size"], gpu.compute_capability
    fits = {
        "FLASH_ATTN": size % 8 == 0 and size <= (512 if capability >= HOPPER else 256),
        "FLASHINFER": size in FLASHINFER_HEAD_SIZES,
        "TRITON_ATTN": size >= 32,
        "fa3": size % 8 == 0 and size <= 256,
        "flashinfer": size in FLASHINFER_HEAD_SIZES,
    }
    has_sinks = {
        "FLASH_ATTN": capability >= HOPPER,
        "FLASHINFER": capability // 10 == 10,
        "flashinfer": False,
    }
    if not fits.get(backend, True):
        lacking = f"heads of size {size}"
    elif signature.attrs.get("sinks") and not has_sinks.get(backend, True):
        lacking = "attention sinks"
    else:
        return
    raise CannotAnswer(
        f"{backend} cannot run {lacking} on {gpu}. Choose another attention_backend.",
        "attention_backend",
    )
