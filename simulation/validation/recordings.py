"""Reads what the real engine did: a recording, or the result of `vllm bench serve`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

from profiling.costs import snapshot
from profiling.costs.engines import VLLM
from profiling.latency.models import Gpu
from profiling.probe.host_speed import launches_per_ms
from simulation.config import Config, Neighbours
from simulation.core.workload import Workload
from simulation.engines.registry import ARGS
from simulation.inputs import BadInput
from simulation.neighbours import usage
from simulation.traffic import inline
from simulation.traffic.readers import bench
from simulation.traffic.traffic import Floats
from simulation.validation import formats, step_logs

SHIPPED = Path(__file__).parent / "data" / "recordings"
GROUPS = ("reference", "further", "families", "modes", "sglang")  # the folders in it
MOST_BYTES = 2**29  # once unpacked
BENCH_RUN = "bench"
BENCH_METADATA = (
    "gpu", "engine", "engine_version", "attention_backend", "tensor_parallel_size", "sampling",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class RecordedRun:
    workload: Workload  # what was asked of the engine, with nothing that it measured
    samples: dict[str, Floats]  # ttft_ms and tpot_ms
    steps: Sequence[formats.Step] = ()  # those with work in them
    cached_tokens: int | None = None  # of all requests, if each has a count
    neighbours: Neighbours | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    config: Config
    runs: dict[str, RecordedRun]
    num_gpu_blocks: int | None  # what the engine chose, unless it was told
    group: str | None = None  # of a shipped one
    others: Sequence["Recording"] = ()  # on its GPU, each of whose runs began with its own
    machine: str | None = None


def shipped_paths() -> list[Path]:
    return [path for group in GROUPS for path in sorted(SHIPPED.glob(f"{group}/*.json.xz"))]


def read(path: Path, given: Mapping[str, Any] | None = None) -> Recording:
    """`given` holds the parts of a config that a benchmark's result does not state."""
    document = _load(path)
    name = path.name.removesuffix(".xz").removesuffix(".json")
    if bench.is_result(document):
        recording = _from_benchmark(name, document, given or {})
    elif not isinstance(document, dict) or "runs" not in document:
        raise BadInput("It is neither a recording nor a result of vllm bench serve.")
    elif given:
        raise BadInput("A recording states its own configuration, so it takes no flags for one.")
    else:
        recording = _from_recording(name, formats.RecordingFile.model_validate(document))
    return replace(recording, group=path.parent.name) if SHIPPED in path.parents else recording


def _load(path: Path) -> Any:
    try:
        with xopen(path, "rb", threads=0) as file:
            data = file.read(MOST_BYTES + 1)
    except Exception as error:  # Each decompressor has errors of its own.
        cause = getattr(error, "strerror", None) or "the compressed file is damaged or cut short"
        raise BadInput(f"Cannot read it: {cause}.") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"It holds more than {MOST_BYTES // 2**20} MiB.")
    try:
        return json.loads(data, object_hook=step_logs.unpacked)
    except BadInput:
        raise
    except (ValueError, RecursionError) as error:
        raise BadInput(f"It is not JSON, plain or compressed: {error}") from None


def _gpu_name(name: str) -> str:
    """Dooly's name for a GPU, given that or the driver's."""
    return next((gpu.name for gpu in Gpu.objects.all() if name in gpu.device_names), name)


def _from_recording(name: str, file: formats.RecordingFile) -> Recording:
    args, blocks = dict(file.engine_args), file.observed.num_gpu_blocks
    if args.pop("kv_cache_memory_bytes", None) and blocks:
        args.pop("gpu_memory_utilization", None)  # The engine ignored it.
        args["num_gpu_blocks_override"] = blocks
    args.setdefault("load_format", "dummy")  # A recording has no checkpoint to load.
    size = args.pop("tp_size", None) or args.pop("tensor_parallel_size", 1)
    # Where its speed was tested, the CPU's name is no further help.
    speed = launches_per_ms(file.host.model_dump())
    cpus = [] if speed else snapshot.current().host_cpus_of(file.engine)
    config = Config.model_validate(
        file.model_dump(include={"model", "engine", "engine_version", "attention_backend"})
        | {"front_end": "engine", "sampling": file.sampling}
        | {"acceptance_length": file.acceptance_length, "ngram_match_rate": _match_rate(file)}
        | {"gpu": _gpu_name(file.gpu), "tensor_parallel_size": size, "engine_args": args}
        | {"host_cpu": file.host_cpu if file.host_cpu in cpus else None, "host_speed": speed}
    )
    runs = {name: _run(run) for name, run in file.runs.items()}
    was_told = config.engine_args.own("num_gpu_blocks_override")
    others = [_from_recording(name, each) for each in file.shares_gpu_with]
    chosen = None if was_told else blocks
    return Recording(name, config, runs, chosen, others=others, machine=file.machine)


def _match_rate(file: formats.RecordingFile) -> float | None:
    """How often an n-gram was found is a fact of the replies' text, which only the steps show."""
    if '"ngram"' not in json.dumps(file.engine_args.get("speculative_config")):
        return None
    found = [
        scheduled > 1
        for run in file.runs.values()
        for step in run.steps
        for request, computed, scheduled in step.batch
        if computed >= run.requests[request].input_tokens
    ]
    return sum(found) / len(found) if found else None


def _run(run: formats.Run) -> RecordedRun:
    asked = [vars(each) | {"id": n, "cached_tokens": None} for n, each in enumerate(run.requests)]
    begun: set[int] = set()
    for request in asked:
        has_waited = request["after"] or request["session_id"] in begun
        if has_waited and request["think_s"] is not None:
            request["arrival_s"] = None
        if request["session_id"] is not None:
            begun.add(request["session_id"])
    try:
        workload = inline.from_requests(asked, run.concurrency)
    except ValueError as error:
        raise BadInput(str(error)) from None
    ttft_ms, e2e_ms = np.array([(each.ttft_ms, each.e2e_ms) for each in run.requests]).T
    gaps = workload.output_tokens - 1
    samples = {"ttft_ms": ttft_ms, "tpot_ms": (e2e_ms - ttft_ms)[gaps > 0] / gaps[gaps > 0]}
    cached = [each.cached_tokens for each in run.requests if each.cached_tokens is not None]
    steps = [step for step in run.steps if step.batch]
    total = sum(cached) if len(cached) == len(asked) else None
    return RecordedRun(workload, samples, steps, total, _neighbours(run.neighbours))


def _neighbours(stated: str | None) -> Neighbours | None:
    if not stated:
        return None
    if not (constant := usage.constant(stated)):
        raise BadInput(
            f"A run was recorded beside the usage trace {stated}, and the load that it met is not "
            "known. Only a constant one can be scored, such as cpu_load=1.5."
        )
    cpu, memory = (each.item() for each in constant.loads)
    return Neighbours(cpu_load=cpu, memory_load=memory)


def setting(text: Any) -> Any:
    """The value of a KEY=VALUE, which is a number or a truth value if it reads as one."""
    try:
        return json.loads(text if text.startswith("{") else text.lower())
    except (ValueError, AttributeError, RecursionError):
        return text


def _from_benchmark(name: str, document: dict[str, Any], given: Mapping[str, Any]) -> Recording:
    reading = bench.read_result(document)
    samples = reading.samples()
    if "tpot_ms" not in samples or not (document.get("start_times") or reading.concurrency):
        raise BadInput("It lacks each request's times. Run the benchmark with --save-detailed.")

    def stated(keys: Any) -> dict[str, Any]:
        return {key: setting(document[key]) for key in keys if key in document}

    chosen = {"model": document.get("model_id"), "front_end": "http"}
    chosen |= stated(BENCH_METADATA) | dict(given)
    names = ARGS.get(str(chosen.get("engine")), ARGS[VLLM.name]).model_fields
    chosen["engine_args"] = stated(names) | given.get("engine_args", {})
    for key in ("model", "gpu"):
        if not chosen.get(key):
            raise BadInput(f"The benchmark's result does not name its {key}. Give it with --{key}.")
    config = Config.model_validate(chosen | {"gpu": _gpu_name(str(chosen["gpu"]))})
    run = RecordedRun(reading.traffic.workload(concurrency=reading.concurrency), samples)
    observed = formats.Observed.model_validate(stated(["num_gpu_blocks"]))
    return Recording(name, config, {BENCH_RUN: run}, observed.num_gpu_blocks)
