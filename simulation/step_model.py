"""The time of one engine step, from a bundle, for use in another simulator. Needs no Django."""

import shlex
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from profiling.latency import fits
from profiling.latency.attention_model import MODES, attention_ms
from profiling.latency.configuration import Configuration
from profiling.latency.engines import ENGINES, SGLANG, VLLM
from profiling.latency.errors import BadData, CannotAnswer
from profiling.latency.exchange import bundle
from simulation.core.settings import Settings
from simulation.engines.sglang import startup as sglang_startup
from simulation.engines.sglang.settings import SglangArgs
from simulation.engines.vllm.settings import SchedulerSettings

__all__ = ["Step", "StepModel"]

SOURCES = ("measured", "imported", "estimated")
CORE_STAGES = ("schedule", "prepare", "plan", "launch", "sample", "update")
NOTABLE_SHARE = 0.01


class Step(NamedTuple):
    ms: float  # From one step's end to the next's, in a run of steps like this one.
    gpu_ms: float
    host_ms: float  # The engine core's work, which overlaps with the GPU's.
    source: str  # The weakest among the costs that hold more than 1% of the time.


class StepModel:
    """One configuration of a bundle that `dooly export` wrote.

    `settings` are those of `dooly export`, such as engine, attention_backend or host_cpu.
    Raises ValueError if the bundle cannot be read or does not hold that configuration.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        model: str,
        gpu: str,
        *,
        max_num_seqs: int | None = None,
        **settings: Any,
    ) -> None:
        try:
            packed = bundle.read(Path(path))
        except BadData as error:
            raise ValueError(str(error)) from None
        figures = next((each for each in packed.gpus if each["name"] == gpu), {})
        engine = settings.pop("engine", VLLM.name)
        if engine not in ENGINES:
            raise ValueError(f"There is no engine {engine!r}. Choose {' or '.join(ENGINES)}.")
        settings.setdefault("attention_backend", _default_backend(engine, figures))
        wanted = Configuration.of(model, gpu, engine, **settings)
        served = [each for each in packed.configurations if _serves(each, wanted)]
        same = [each for each in served if each.settings["sampling"] == wanted.sampling]
        found = next(iter(same if "sampling" in settings else same or served), None)
        if found is None:
            flags = wanted.profile_command().removeprefix("dooly profile")
            flags += f" --host-cpu {shlex.quote(wanted.host_cpu)}" if wanted.host_cpu else ""
            raise ValueError(
                f"{path} lacks {wanted}. Add it with: dooly export FILE --model{flags}"
            )
        self.engine_version, self.host_cpu = found.engine_version, found.host_cpu

        hardware = SimpleNamespace(**figures)
        self._parts = [
            (call, cost, fits.fit(cost, points, cost.limits, cost.facts, hardware))
            for call in found.operations
            if call.stage in ("body", "head", *CORE_STAGES)
            for cost in [packed.costs[call.cost]]
            for points in [[dict(point) for point in cost.points]]
        ]
        self._waits_for_gpu, self._prefill_waits = (
            any(cost.facts.get(fact) for _, cost, _ in self._parts)
            for fact in ("waits_for_gpu", "prefill_waits_for_gpu")
        )
        self._is_sglang = engine == SGLANG.name
        if self._is_sglang:
            started = _sglang_settings(packed, wanted, figures, max_num_seqs)
        else:
            started = _vllm_settings(wanted, figures, max_num_seqs or figures["max_num_seqs"])
        self._full, self._piecewise = started.graph_tables()

    def step(self, batch: Sequence[tuple[int, int]]) -> Step:
        """`batch` has a pair for each request: its tokens already cached, and those it runs now."""
        rows = np.array(batch)
        is_pairs = rows.ndim == 2 and rows.shape[1] == 2 and rows.dtype.kind in "iu" and len(rows)
        if not is_pairs or (rows < [0, 1]).any() or (rows >= 2**24).any():
            raise ValueError("A batch is a list of (cached tokens >= 0, new tokens >= 1).")
        cached, new = np.ascontiguousarray(rows.T, np.int64)
        requests, tokens = len(rows), int(new.sum())
        mode, padded = self._graph(tokens, is_decode=tokens == requests)
        admitted = {"new_requests": (cached == 0).sum(), "new_tokens": new[cached == 0].sum()}
        on_host = {"mode": mode, "requests": requests, "tokens": tokens, **admitted}

        spent = []
        for call, cost, fit in self._parts:
            if isinstance(fit, fits.AttentionFit):
                ms, swept = attention_ms(fit.params, cached, new, requests, MODES.index(mode))
            elif isinstance(fit, fits.HostFit):
                ms, swept = fit.predict([on_host])[0], fit.covers_mode[MODES.index(mode)]
            else:
                size = np.array([padded if call.stage == "body" else requests], float)
                ms, swept = fit.ms(size)[0], fit.covers(size)[0]
            spent.append((call.stage, call.calls * float(ms), cost.source if swept else SOURCES[2]))

        def total(*stages: str) -> float:
            return sum(ms for stage, ms, _ in spent if stage in stages)

        gpu_ms, host_ms = total("body", "head"), total(*CORE_STAGES)
        notable = [source for _, ms, source in spent if ms > NOTABLE_SHARE * (gpu_ms + host_ms)]
        waits = self._waits_for_gpu or self._prefill_waits and mode != "full"
        idle_ms = total("plan") if waits else 0.0
        source = max(notable, key=SOURCES.index, default=SOURCES[0])
        return Step(max(gpu_ms + idle_ms, host_ms), gpu_ms, host_ms, source)

    def _graph(self, tokens: int, is_decode: bool) -> tuple[str, int]:
        """The step's mode, and its tokens with padding."""
        tables = {"full": self._full} if is_decode else {}
        if not (is_decode and self._is_sglang):
            tables["piecewise"] = self._piecewise
        for mode, table in tables.items():
            if tokens < len(table) and table[tokens]:
                return mode, int(table[tokens])
        return "none", tokens


def _default_backend(engine: str, gpu: dict[str, Any]) -> str:
    figures = gpu.get("compute_capability", 0), gpu.get("default_attention_backend", "")
    return ENGINES[engine].preferred_backends(*figures)[0]


def _serves(held: bundle.Configuration, wanted: Configuration) -> bool:
    """With any sampling."""
    others = {"model": wanted.model, "gpu": wanted.gpu, "sampling": held.settings.get("sampling")}
    return (
        {"load_format": "auto"} | held.settings == wanted.settings | others
        and wanted.engine_version in ("", held.engine_version)
        and wanted.host_cpu in ("", held.host_cpu)
    )


def _vllm_settings(wanted: Configuration, gpu: dict[str, Any], max_num_seqs: int) -> Settings:
    return SchedulerSettings(
        max_model_len=1,
        num_gpu_blocks=1,
        max_num_batched_tokens=max(gpu["max_num_batched_tokens"], max_num_seqs),
        max_num_seqs=max_num_seqs,
        enforce_eager=wanted.enforce_eager,
    )


def _sglang_settings(
    packed: bundle.Bundle, wanted: Configuration, gpu: dict[str, Any], most_requests: int | None
) -> Settings:
    """Its graphs follow from how it starts on that GPU."""
    size = wanted.tensor_parallel_size
    traces = (t for each in packed.models if each.name == wanted.model for t in each.traces)
    trace = next(
        (t for t in traces if (t.engine, t.tensor_parallel_size) == (SGLANG.name, size)), None
    )
    if trace is None:
        raise ValueError(f"The bundle lacks the trace of {wanted}.")
    model = sglang_startup.Model(
        name=wanted.model,
        context_length=trace.max_model_len,
        weight_bytes=round(trace.memory.weight_bytes),
        activation_bytes_per_token=round(trace.memory.activation_bytes_per_token),
        kv_layers=[layers.model_dump() for layers in trace.kv_layers],
        kv_bytes_per_element=1 if wanted.kv_cache_dtype == "fp8" else 2,
    )
    args = SglangArgs.model_construct(max_running_requests=most_requests)
    try:
        return sglang_startup.start(args, model, gpu["memory_bytes"], size).settings
    except CannotAnswer as error:
        raise ValueError(str(error)) from None
