"""Starts a configuration as SGLang 0.5.17 would: its defaults, its memory rule and its refusals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from profiling.costs.errors import CannotAnswer
from simulation.core.sglang.graphs import prefill_sizes
from simulation.core.sglang.settings import SglangSettings

MIB, GIB = 2**20, 2**30
# SGLang's defaults follow the total that nvidia-smi shows, which on an H100 is this much more
# than CUDA's.
DRIVER_BYTES = 479 * MIB
# What the process holds besides the weights when it sizes the pool. It follows from the pool of
# one real start: 411,280 tokens for Llama-3.1-8B on an H100.
CONTEXT_BYTES = 0.69 * GIB
PREFILL_GRAPH_ROOM = 4 * GIB  # with less memory free after the pool, SGLang captures none
# SGLang's prefill graphs look for a model's layers under names that these do not have.
_WITHOUT_PREFILL_GRAPHS = ("GPT2LMHeadModel", "GPTBigCodeForCausalLM", "GPTJForCausalLM")
# It serves these as text models unless told otherwise. For the rest it has no such setting.
_TEXT_ONLY = ("Gemma3", "Llama4", "Step3VL", "Inkling")

# Below so many GiB: chunked_prefill_size, and the largest decode graph on up to 3 GPUs and on more.
_TIERS = (
    (20, 2048, 8, 8),
    (35, 2048, 24, 80),
    (60, 4096, 32, 160),
    (160, 8192, 256, 512),
    (math.inf, 16384, 512, 512),
)


@dataclass(frozen=True, kw_only=True)
class Args:
    """The server's arguments that are modelled. With None, SGLang chooses."""

    context_length: int | None = None
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None  # -1 for no chunks
    max_prefill_tokens: int = 16384
    page_size: int = 1
    schedule_conservativeness: float = 1.0
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False
    cuda_graph_max_bs_decode: int | None = None
    cuda_graph_max_bs_prefill: int | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    """What one GPU holds of a model."""

    name: str
    context_length: int
    weight_bytes: int
    activation_bytes_per_token: int
    kv_layers: Sequence[Mapping[str, Any]]  # as in a trace
    kv_bytes_per_element: int
    architecture: str = ""
    vision_config: Mapping[str, Any] | None = None

    @property
    def serves_images(self) -> bool:
        family = self.architecture.removesuffix("ForConditionalGeneration")
        return self.vision_config is not None and family not in _TEXT_ONLY

    @property
    def kv_bytes_per_token(self) -> int:
        elements = sum(layer["count"] * layer["elements_per_token"] for layer in self.kv_layers)
        return int(elements * self.kv_bytes_per_element)


@dataclass(frozen=True)
class Start:
    settings: SglangSettings
    mem_fraction_static: float
    kv_cache_bytes: int
    warnings: tuple[str, ...]


def start(args: Args, model: Model, gpu_bytes: float, tensor_parallel_size: int = 1) -> Start:
    """`gpu_bytes` is CUDA's total. Raises CannotAnswer if SGLang would not start or serve."""
    context = _context_length(args, model)
    gpu_mib = (gpu_bytes + DRIVER_BYTES) / MIB
    _, chunk, *decodes = next(tier for tier in _TIERS if gpu_mib < tier[0] * 1024)
    chunk = chunk if args.chunked_prefill_size is None else args.chunked_prefill_size
    decode = args.cuda_graph_max_bs_decode or decodes[tensor_parallel_size >= 4]
    decode = 0 if args.disable_decode_cuda_graph else decode
    prefill = _largest_prefill_graph(args, model, chunk)
    fraction = args.mem_fraction_static
    if fraction is None:
        step_tokens = max(chunk if chunk > 0 else args.max_prefill_tokens, 2048)
        reserve_mib = 512 + 1.5 * step_tokens + 128 * tensor_parallel_size
        reserve_mib += 2 * decode + 8 * len(prefill_sizes(prefill))
        reserve_mib = max(reserve_mib, 10 * 1024 if gpu_mib > 60 * 1024 else 0)
        if (fraction := round(1 - reserve_mib / gpu_mib, 3)) <= 0:
            raise CannotAnswer(
                f"For steps of {step_tokens:,} tokens and its graphs SGLang sets aside "
                f"{_gib(reserve_mib * MIB)}, and the GPU has {_gib(gpu_bytes)}. Make the steps "
                "smaller, or give mem_fraction_static.",
                "engine_args.chunked_prefill_size",
            )
        fraction *= _share_left_by_images(model)

    free_bytes = gpu_bytes - CONTEXT_BYTES
    pool = _pool_tokens(args, model, free_bytes, fraction)
    usual = min(max(int(pool / context * 512), 2048), 4096)
    try:
        settings = SglangSettings(
            context_length=context,
            max_total_tokens=pool,
            chunked_prefill_size=chunk,
            max_prefill_tokens=args.max_prefill_tokens,
            max_running_requests=min(args.max_running_requests or usual, pool // 2),
            page_size=args.page_size,
            schedule_conservativeness=args.schedule_conservativeness,
            disable_radix_cache=args.disable_radix_cache,
            disable_overlap_schedule=args.disable_overlap_schedule,
            cuda_graph_max_bs_decode=decode,
            cuda_graph_max_bs_prefill=prefill,
        )
    except ValueError as error:
        raise CannotAnswer(str(error), "engine_args") from None
    pool_bytes = pool * model.kv_bytes_per_token
    token_table = 4 * settings.max_running_requests * context
    spare_bytes = free_bytes - model.weight_bytes - pool_bytes - token_table
    _check_room_to_run(settings, model, spare_bytes)
    warnings = _warnings(args, settings)
    if prefill and (reason := _against_prefill_graphs(model, spare_bytes)):
        settings = replace(settings, cuda_graph_max_bs_prefill=0)
        warnings.append(f"SGLang runs prefills without CUDA graphs, because {reason}.")
    return Start(settings, fraction, pool_bytes, tuple(warnings))


def _context_length(args: Args, model: Model) -> int:
    if not model.kv_layers:
        raise CannotAnswer("The model has no layer with a KV cache.", "model")
    if any(layer["window"] for layer in model.kv_layers):
        raise CannotAnswer(
            f"{model.name} has sliding-window layers, which Dooly does not simulate on SGLang.",
            "model",
        )
    if (length := args.context_length or model.context_length) > model.context_length:
        raise CannotAnswer(
            f"{length:,} is more than the {model.context_length:,} tokens that {model.name} "
            "supports.",
            "engine_args.context_length",
        )
    return length


def _largest_prefill_graph(args: Args, model: Model, chunk: int) -> int:
    if args.disable_prefill_cuda_graph or model.serves_images:
        return 0
    default = min(chunk, args.max_total_tokens or chunk)
    if "llama-2" in model.name.lower():
        default = min(default, 4096)
    return args.cuda_graph_max_bs_prefill or max(default, 0)


def _share_left_by_images(model: Model) -> float:
    """SGLang keeps 5% back for an encoder of 24 layers of 1,024, and more for a larger one."""
    if not model.serves_images:
        return 1.0
    vision = model.vision_config or {}
    size = vision.get("num_hidden_layers", 24) / 24 * (vision.get("hidden_size", 1024) / 1024) ** 2
    return float(0.95 * min(max(1.1 - size / 10, 0.8), 1.05))


def _pool_tokens(args: Args, model: Model, free_bytes: float, fraction: float) -> int:
    page, least = args.page_size, max(args.page_size, 2)
    if page < 1:
        raise CannotAnswer("It must be at least 1.", "engine_args.page_size")
    room = int((free_bytes * fraction - model.weight_bytes) // model.kv_bytes_per_token)
    if room < least:
        advice = "raise tensor_parallel_size, or choose a GPU with more memory"
        if (needed := math.ceil(1000 * model.weight_bytes / free_bytes) / 1000) < 1:
            advice = f"raise mem_fraction_static above {needed}, {advice}"
        raise CannotAnswer(
            f"{model.name} does not fit. Each GPU needs {_gib(model.weight_bytes)} for weights "
            f"before any KV cache, and mem_fraction_static ({fraction}) allows "
            f"{_gib(max(free_bytes * fraction, 0))}. To make it fit, {advice}.",
            "model",
        )
    if (tokens := min(room, args.max_total_tokens or room)) < least:
        raise CannotAnswer(f"It must be at least {least}.", "engine_args.max_total_tokens")
    return tokens // page * page


def _check_room_to_run(settings: SglangSettings, model: Model, spare_bytes: float) -> None:
    """SGLang does not check this; it runs out of memory. Graphs and workspaces need more still."""
    needed = settings.max_num_batched_tokens * model.activation_bytes_per_token
    if needed > spare_bytes:
        raise CannotAnswer(
            f"The weights, the KV cache and its index leave {_gib(max(spare_bytes, 0))}; a step of "
            f"{settings.max_num_batched_tokens:,} tokens needs at least {_gib(needed)}. Lower "
            "mem_fraction_static, chunked_prefill_size, max_running_requests or context_length.",
            "engine_args.mem_fraction_static",
        )


def _against_prefill_graphs(model: Model, spare_bytes: float) -> str | None:
    if model.architecture in _WITHOUT_PREFILL_GRAPHS:
        return f"it cannot capture them for {model.architecture}"
    if spare_bytes < PREFILL_GRAPH_ROOM:
        return f"the KV cache leaves {_gib(spare_bytes)} of the {_gib(PREFILL_GRAPH_ROOM)} it wants"
    return None


def _warnings(args: Args, settings: SglangSettings) -> list[str]:
    pool, warnings = settings.max_total_tokens, []
    for name, slack in (("max_total_tokens", args.page_size - 1), ("max_running_requests", 0)):
        if (given := getattr(args, name) or 0) > (used := getattr(settings, name)) + slack:
            warnings.append(
                f"SGLang lowers {name} from {given:,} to {used:,}, for lack of KV cache."
            )
    if pool < settings.context_length:
        warnings.append(
            f"The KV cache holds {pool:,} tokens, fewer than context_length "
            f"({settings.context_length:,}). SGLang starts, but refuses or cuts longer requests."
        )
    return warnings


def _gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"
