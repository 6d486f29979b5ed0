"""Each engine's own settings, under its names. Null leaves the choice to the engine."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, model_validator

from profiling.costs import configuration
from profiling.costs.engines import SGLANG, VLLM, Engine
from simulation.inputs import Input

if TYPE_CHECKING:
    Dtype: TypeAlias = str
    KvCacheDtype: TypeAlias = str
else:
    Dtype = Literal[configuration.DTYPES]
    KvCacheDtype = Literal[configuration.KV_CACHE_DTYPES]

Tokens = Annotated[int, Field(ge=1, le=2**24)]
Requests = Annotated[int, Field(ge=1, le=2**16)]

# Settings that serve one purpose, vLLM's first. A switch may have the opposite sense.
_ALIKE = (
    *SGLANG.own_names.items(),
    ("enable_prefix_caching", "disable_radix_cache"),
    ("async_scheduling", "disable_overlap_schedule"),
    ("enable_chunked_prefill", "chunked_prefill_size"),
    ("max_cudagraph_capture_size", "cuda_graph_max_bs_decode"),
    ("max_cudagraph_capture_size", "cuda_graph_max_bs_prefill"),
    ("enforce_eager", "disable_decode_cuda_graph"),
    ("enforce_eager", "disable_prefill_cuda_graph"),
)
_OTHER_NAMES = {
    "tp_size": "Give tensor_parallel_size, beside engine_args.",
    "disable_cuda_graph": "Give SGLang disable_decode_cuda_graph and disable_prefill_cuda_graph.",
    "cuda_graph_max_bs": "SGLang now calls it cuda_graph_max_bs_decode.",
}


class _Args(Input):
    ENGINE: ClassVar[Engine]

    @model_validator(mode="before")
    @classmethod
    def refuse_what_is_not_modelled(cls, given: Any) -> Any:
        refuse_unknown(given if isinstance(given, dict) else (), [cls.ENGINE.name])
        return given

    def own(self, name: str) -> Any:
        """The value of the setting that vLLM calls `name`."""
        return getattr(self, self.ENGINE.setting(name))

    def profiled(self) -> dict[str, Any]:
        """Those that decide which signatures run, as a Configuration names them."""
        return {
            "dtype": self.own("dtype"),
            "kv_cache_dtype": "fp8" if self.own("kv_cache_dtype") == self.ENGINE.fp8 else "auto",
            "block_size": self.own("block_size"),
            "enforce_eager": getattr(self, "enforce_eager", False),
            "load_format": getattr(self, "load_format", "auto"),
        }


class EngineArgs(_Args):
    """vLLM's own settings, under its names. Null leaves the choice to the engine."""

    ENGINE = VLLM

    max_model_len: Tokens | None = Field(
        default=None, description="Default: the model's own, lowered to what the KV cache holds."
    )
    max_num_batched_tokens: Tokens | None = Field(
        default=None, description="The token budget of a step. Default: the engine's, on this GPU."
    )
    max_num_seqs: Requests | None = Field(
        default=None,
        description="The most requests that run at once. Default: the engine's.",
    )
    max_cudagraph_capture_size: Annotated[int, Field(ge=1, le=2**16)] | None = Field(
        default=None,
        description="The most tokens in a CUDA graph. Default: twice max_num_seqs, up to 512.",
    )
    gpu_memory_utilization: float = Field(default=0.92, gt=0, le=1)
    num_gpu_blocks_override: Annotated[int, Field(ge=1, le=2**24)] | None = None
    block_size: int = Field(default=16, ge=16, le=1024, multiple_of=16)
    long_prefill_token_threshold: int = Field(default=0, ge=0, le=2**24)
    dtype: Dtype = "auto"
    kv_cache_dtype: KvCacheDtype = "auto"
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="In FP8, dummy weights are nearly all 0, and multiply faster."
    )
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    async_scheduling: bool = True
    enforce_eager: bool = False


class SglangArgs(_Args):
    """SGLang's own settings, under its names. Null leaves the choice to the engine."""

    ENGINE = SGLANG

    context_length: Tokens | None = Field(default=None, description="Default: the model's own.")
    chunked_prefill_size: Annotated[int, Field(ge=-1, le=2**24)] | None = Field(
        default=None,
        description="The most tokens of a prefill step; -1 for no chunks. Default: by GPU.",
    )
    max_prefill_tokens: Tokens = 16384
    max_running_requests: Requests | None = Field(
        default=None, description="The most requests that run at once. Default: by the KV cache."
    )
    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The share of memory for weights and KV cache. Default: by GPU."
    )
    max_total_tokens: Annotated[int, Field(ge=1, le=2**28)] | None = Field(
        default=None, description="A limit on the size of the KV cache."
    )
    page_size: int = Field(default=1, ge=1, le=1024)
    schedule_conservativeness: float = Field(default=1.0, ge=0, le=1000)
    cuda_graph_max_bs_decode: Requests | None = Field(
        default=None, description="The most requests in a decode's CUDA graph. Default: by GPU."
    )
    cuda_graph_max_bs_prefill: Annotated[int, Field(ge=1, le=2**20)] | None = Field(
        default=None,
        description="The most tokens in a prefill's CUDA graph. Default: chunked_prefill_size.",
    )
    dtype: Dtype = "auto"
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False


ARGS: Mapping[str, type[EngineArgs] | type[SglangArgs]] = {
    each.ENGINE.name: each for each in (EngineArgs, SglangArgs)
}


def refuse_unknown(keys: Iterable[str], engines: list[str]) -> None:
    """Raises ValueError, with a hint, for a setting that none of these engines has."""
    known = list(dict.fromkeys(name for engine in engines for name in ARGS[engine].model_fields))
    for key in keys:
        if key in known:
            continue
        if owner := next((each for each in ARGS.values() if key in each.model_fields), None):
            alike = [b if a == key else a for a, b in _ALIKE if key in (a, b)]
            title = ARGS[engines[0]].ENGINE.title
            hint = f"{title} has {' and '.join(alike)}." if alike else f"{title} has none like it."
            raise ValueError(
                f"{key} is a setting of {owner.ENGINE.title}, and the engine is {title}. {hint}"
            )
        close = difflib.get_close_matches(key[:100].lower(), known, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else f"It models {', '.join(known)}."
        hint = _OTHER_NAMES.get(key, hint) if SGLANG.name in engines else hint
        raise ValueError(f"Dooly does not model the setting {key[:100]!r}. {hint}")
