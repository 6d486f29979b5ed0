"""Puts a configuration to SGLang's start-up rules, and writes its command."""

from profiling.costs.records import Trace
from simulation import sglang_startup
from simulation.config import Config, SglangArgs
from simulation.memory import MemoryBudget
from simulation.starting.started import ELEMENT_BYTES, Load, Started, flags

FILLED = (
    "context_length",
    "chunked_prefill_size",
    "max_running_requests",
    "cuda_graph_max_bs_decode",
    "cuda_graph_max_bs_prefill",
)


def command(config: Config, trace: Trace) -> list[str]:
    main = {"model_path": config.model, "attention_backend": config.attention_backend}
    words = ["python", "-m", "sglang.launch_server", *flags(main)]
    if config.tensor_parallel_size > 1:
        words.append(f"--tp-size={config.tensor_parallel_size}")
    return words + flags(config.engine_args.model_dump(exclude_defaults=True))


def started(args: SglangArgs, load: Load) -> Started:
    trace, configuration, total = load.trace, load.configuration, load.gpu.memory_bytes
    cache_dtype = trace.dtype if args.kv_cache_dtype == "auto" else configuration.kv_cache_dtype
    model = sglang_startup.Model(
        name=configuration.model,
        architecture=trace.architecture,
        context_length=trace.max_model_len,
        weight_bytes=trace.weight_bytes,
        activation_bytes_per_token=trace.activation_bytes_per_token,
        vision_config=trace.model.config.get("vision_config"),
        kv_layers=trace.kv_layers,
        kv_bytes_per_element=ELEMENT_BYTES[cache_dtype],
    )
    given = sglang_startup.Args(**args.model_dump(exclude={"dtype", "kv_cache_dtype"}))
    start = sglang_startup.start(given, model, total, configuration.tensor_parallel_size)
    fraction = start.mem_fraction_static
    # Activations and graphs live outside the static fraction.
    rest = total * fraction - trace.weight_bytes - start.kv_cache_bytes
    memory = MemoryBudget(total, fraction, trace.weight_bytes, activations=0, overhead=rest)
    chosen = {name: getattr(start.settings, name) or None for name in FILLED}
    chosen |= {"dtype": trace.dtype, "mem_fraction_static": fraction}
    # Named in the command, so that a few megabytes more or less cannot change it.
    chosen["disable_prefill_cuda_graph"] = not start.settings.cuda_graph_max_bs_prefill
    return Started(start.settings, memory, chosen, start.warnings)
