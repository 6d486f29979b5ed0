"""The time of one engine step, for use in another simulator. Needs no Django."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from profiling.costs import fits
from profiling.costs.attention_model import MODES, attention_ms
from profiling.costs.configuration import Configuration
from profiling.costs.engines import SGLANG, engine_named
from profiling.costs.errors import BadData, CannotAnswer
from profiling.costs.formats import ESTIMATED, MEASURED, SOURCES
from profiling.costs.sampling import AUTO
from profiling.costs.store import Store
from profiling.costs.stores import BundleStore
from simulation.config import Config
from simulation.costing import NOTABLE_SHARE, with_default_backend
from simulation.deployment import resolve

__all__ = ["Step", "StepModel"]

CORE_STAGES = ("schedule", "prepare", "plan", "launch", "sample", "update")


class Step(NamedTuple):
    ms: float  # From one step's end to the next's, in a run of steps like this one.
    gpu_ms: float
    host_ms: float  # The engine core's work, which overlaps with the GPU's.
    source: str  # The weakest among the costs that hold more than 1% of the time.


class StepModel:
    """One configuration of a store, or of the bundle at a path.

    `settings` are those of `dooly export`, such as engine, attention_backend or host_cpu.
    Raises ValueError if the bundle cannot be read, or a prediction would be refused.
    """

    def __init__(
        self,
        path: str | PathLike[str] | Store,
        model: str,
        gpu: str,
        *,
        max_num_seqs: int | None = None,
        **settings: Any,
    ) -> None:
        try:
            store = path if isinstance(path, Store) else BundleStore(path)
            if isinstance(store, BundleStore):
                settings.setdefault("sampling", _exported_sampling(store, model))
            wanted = Configuration.of(model, gpu, **settings)
            wanted.check()
            if "attention_backend" not in settings:
                wanted = with_default_backend(wanted, store)
            given = wanted.as_config()
            if max_num_seqs:
                name = engine_named(wanted.engine).setting("max_num_seqs")
                given["engine_args"][name] = max_num_seqs
            deployment = resolve(Config.model_validate(given), store)
        except (BadData, CannotAnswer) as error:
            raise ValueError(str(error)) from None
        self._costing = deployment.costing
        self.engine_version, self.host_cpu = deployment.trace.engine_version, self._costing.host_cpu
        stages = ("body", "head", *CORE_STAGES)
        self._parts = [part for part in self._costing.parts() if part.operation.stage in stages]
        self._is_sglang = wanted.engine == SGLANG.name
        self._full, self._piecewise = deployment.settings.graph_tables()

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
        for call, origin in self._parts:
            fit = origin.model
            if isinstance(fit, fits.AttentionFit):
                ms, swept = attention_ms(fit.params, cached, new, requests, MODES.index(mode))
            elif isinstance(fit, fits.HostFit):
                ms, swept = fit.predict([on_host])[0], fit.covers_mode[MODES.index(mode)]
            else:
                size = np.array([padded if call.stage == "body" else requests], float)
                ms, swept = fit.ms(size)[0], fit.covers(size)[0]
            spent.append(
                (call.stage, call.calls * float(ms), origin.source if swept else ESTIMATED)
            )

        def total(*stages: str) -> float:
            return sum(ms for stage, ms, _ in spent if stage in stages)

        gpu_ms, host_ms = total("body", "head"), total(*CORE_STAGES)
        notable = [source for _, ms, source in spent if ms > NOTABLE_SHARE * (gpu_ms + host_ms)]
        waits = self._costing.waits_for_gpu or self._costing.prefill_waits and mode != "full"
        idle_ms = total("plan") if waits else 0.0
        source = max(notable, key=SOURCES.index, default=MEASURED)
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


def _exported_sampling(store: BundleStore, model: str) -> str:
    """A bundle from before `auto` existed has no generation configs, and measured one sampler."""
    held = [each.settings["sampling"] for each in store.exported if each.settings["model"] == model]
    return AUTO if AUTO in held or not held else held[0]
