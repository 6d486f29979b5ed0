"""Turns a configuration into the simulator's cost tables, and a run's usage into their shares."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiling.costs import fusion, host_link, roofline, shared_keys, snapshot, sustained_load
from profiling.costs.attention_model import PARAMS_SIZE, rescaled
from profiling.costs.configuration import Configuration
from profiling.costs.coverage import (
    Coverage,
    Part,
    coverage_of,
)
from profiling.costs.engines import engine_named, release
from profiling.costs.error_rates import ERROR_EXTRAPOLATED, ERROR_UNCHECKED
from profiling.costs.fits import AttentionFit, Curve, HostFit
from profiling.costs.formats import (
    DRAFT,
    ESTIMATED,
    LORA_STAGES,
    SOURCES,
    SignatureFields,
)
from profiling.costs.lora import adapter_bytes
from profiling.costs.regression import Floats
from profiling.costs.store import Store
from simulation.core.costs import HOST_SHAPE, PHASES, StepCosts, SustainedLoad
from simulation.core.result import Usage
from simulation.factors import UNCHANGED, Factors

NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Report:
    """Shares are of all the time that the GPU and the host worked, overlapping or not."""

    signatures: list[dict[str, Any]]  # The largest share first.
    source: str
    warnings: list[str]
    held_out_error: float  # Of the fits to measurements.
    estimated_share: float
    estimate_error: float  # The relative error that estimated and imported costs add.


class _Spent(NamedTuple):
    part: Part
    ms: float
    outside_ms: float  # Beyond what was swept.

    @property
    def source(self) -> str:
        return ESTIMATED if self.outside_ms > NOTABLE_SHARE * self.ms else self.part.origin.source

    @property
    def held_out_error(self) -> float | None:
        return self.part.origin.model.held_out_error if self.part.origin.pool else None

    @property
    def estimate_error(self) -> float:
        outside = self.outside_ms / self.ms if self.ms else 0.0
        return self.part.origin.error + outside * ERROR_EXTRAPOLATED


def _source(spent: Sequence[_Spent]) -> str:
    """The weakest that has a notable share. If nothing ran, the weakest of all."""
    notable_ms = NOTABLE_SHARE * sum(each.ms for each in spent)
    notable = [each for each in spent if each.ms > notable_ms]
    return max((each.source for each in notable or spent), key=SOURCES.index)


def _weighted(spent: Sequence[_Spent], error: Callable[[_Spent], float]) -> float:
    """The mean error by time. The host and the GPU overlap, so the busier counts for more."""
    on_host = [each.part.operation.signature.axis == "host" for each in spent]
    ms = np.array([each.ms for each in spent])
    weights = ms * np.where(on_host, ms @ on_host, ms.sum() - ms @ on_host)
    return float(np.average([error(each) for each in spent], weights=weights)) if ms.any() else 0.0


def _steps(usage: Usage, stage: str) -> NDArray[Any]:
    """How many ran at each size."""
    if stage in LORA_STAGES:
        return usage.lora_steps[LORA_STAGES.index(stage)]
    if stage.startswith(DRAFT):
        return usage.draft_passes[1 if stage.endswith("head") else 2 * stage.endswith("group")]
    if stage == "group":
        return usage.steps_by_group_tokens
    return usage.steps_by_requests if stage.endswith("head") else usage.steps_by_tokens


def _guesses_an_fp8_cache(part: Part) -> bool:
    is_fp8 = part.operation.signature.attrs.get("kv_cache_dtype") == "fp8"
    return is_fp8 and not (part.origin.pool or part.origin.is_from_table)


class Costing:
    """The costs of one configuration at one revision of a store."""

    factors = UNCHANGED

    def __init__(
        self,
        coverage: Coverage,
        revision: str,
        slowdown: sustained_load.Slowdown | None = None,
        link: host_link.HostLink | None = None,
        least_saving: shared_keys.Saving = shared_keys.NONE,
    ) -> None:
        self.revision, self.slowdown, self.least_saving = revision, slowdown, least_saving
        self.configuration = coverage.configuration
        self.link = link or host_link.estimate(coverage.gpu)
        self.gpu, self.trace = coverage.gpu, coverage.trace
        self.parts, self._savings = coverage.parts, fusion.savings(coverage)
        self._made_for_this: dict[int, bool] = {}  # By sweep.
        origins = [part.origin for part in self.parts()]
        self.host_cpu = " and ".join(dict.fromkeys(o.host_cpu for o in origins if o.host_cpu))
        self.signature_ids = frozenset(origin.id for origin in origins)
        on_host = [o.pool for o in origins if o.host_cpu and o.pool]
        self.has_own_host = any(not sweep.shipped for pool in on_host for sweep in pool.sweeps)
        self.sampler_bytes_per_request = float(
            max(origin.facts.get("peak_bytes_per_request") or 0 for origin in origins)
        )
        self.waits_for_gpu = any(origin.facts.get("waits_for_gpu") for origin in origins)
        self.waits_for_gpu |= engine_named(self.trace.engine).waits_for_drafts(self.configuration)
        self.prefill_waits = any(origin.facts.get("prefill_waits_for_gpu") for origin in origins)

    def scaled(self, factors: Factors) -> "Costing":
        """On a machine that differs from this one by these."""
        return _scaled(self, factors)

    def step_costs(
        self, max_num_batched_tokens: int, max_num_seqs: int, http: bool = False
    ) -> StepCosts:
        """Shared between callers, so not to be written to. `max_num_seqs` counts drafts too."""
        return _step_costs(self, max_num_batched_tokens, max_num_seqs, http)

    def ms(self, part: Part, sizes: Floats) -> Floats:
        """Of all calls of an operation with a curve, in steps of these sizes."""
        operation, curve = part.operation, part.origin.model
        assert isinstance(curve, Curve)
        alone = curve.ms(self.sizes_of(part, sizes))
        saving = self._saving(part)
        ms = operation.calls * alone - (saving.ms(sizes, alone) if saving else 0.0)
        return ms * self._gpu_factor(part, sizes)

    def _gpu_factor(self, part: Part, sizes: Floats) -> Floats | float:
        """The roofline says how far a kernel is bound by arithmetic. A link is not the GPU."""
        compute, bandwidth = self.factors.gpu_compute, self.factors.gpu_bandwidth
        if compute == bandwidth == 1 or part.operation.is_collective:
            return 1.0
        if not part.operation.work.flops_per_unit:
            return bandwidth
        times = roofline.times_at_sizes(part.operation, self.sizes_of(part, sizes), self.gpu)
        arithmetic = np.square(times.compute_ms)
        share = arithmetic / np.maximum(arithmetic + np.square(times.memory_ms), 1e-30)
        return bandwidth + share * (compute - bandwidth)

    def host_ms(self, part: Part) -> Floats:
        """Of all calls of one of the host's phases, by mode and feature."""
        operation, fit = part.operation, part.origin.model
        assert isinstance(fit, HostFit)
        factor = self.factors.by_phase()[PHASES.index(operation.stage)]
        return operation.calls * factor * fit.coefficients

    def _saving(self, part: Part) -> fusion.Saving | None:
        return self._savings.get(part.origin.id) if part.operation.stage == "body" else None

    def sizes_of(self, part: Part, sizes: Floats) -> Floats:
        """A head that the ranks share is priced as if each had as many requests."""
        is_shared = part.operation.stage.endswith("group_head")
        return sizes * self.configuration.data_parallel_size if is_shared else sizes

    def source(self, usage: Usage) -> str:
        return _source(list(self._spent(usage, http=False)))

    def report(self, usage: Usage, http: bool = False) -> Report:
        spent = sorted(self._spent(usage, http), key=lambda each: -each.ms)
        total = sum(each.ms for each in spent) or 1.0
        rows = [self._row(each, total) for each in spent]
        estimated = sum(e.ms if e.part.origin.source == ESTIMATED else e.outside_ms for e in spent)
        report = Report(
            signatures=rows,
            source=_source(spent),
            warnings=list(self._warnings(spent, total)),
            held_out_error=_weighted(spent, lambda each: each.held_out_error or 0.0),
            estimated_share=estimated / total,
            estimate_error=_weighted(spent, lambda each: each.estimate_error),
        )
        return self._with_loads(report, usage.load_ms / (total + usage.load_ms))

    def _with_loads(self, report: Report, share: float) -> Report:
        """A turn's TTFT may be mostly its load, however small a share of all time that is."""
        if not share or self.link.is_measured:
            return report
        command = (
            f"{self.configuration.profile_command()} --only {host_link.OPERATION.signature.op}"
        )
        warning = (
            f"Loads from the CPU's cache are estimated at {self.link.gb_per_s:.0f} GB/s for each "
            f"GPU, from its published link. Measure that with: {command}"
        )
        return replace(
            report,
            source=ESTIMATED,
            warnings=[*report.warnings, warning],
            estimate_error=report.estimate_error + share * ERROR_UNCHECKED,
        )

    def _spent(self, usage: Usage, http: bool) -> Iterator[_Spent]:
        attention = zip(usage.attention_ms, usage.attention_outside_ms, strict=True)
        ran: dict[str, tuple[int, NDArray[np.int64], NDArray[Any]]] = {}  # By stage.
        for position, part in enumerate(self.parts(http)):
            operation, model = part.operation, part.origin.model
            if isinstance(model, AttentionFit):
                yield _Spent(part, *map(float, next(attention)))
                continue
            if isinstance(model, HostFit):
                features = usage.host_features[PHASES.index(operation.stage)]
                ms = (features * self.host_ms(part)).sum(axis=1)
                inside = model.covers(features) & (not part.origin.is_extrapolated)
            else:
                if operation.stage not in ran:
                    steps = _steps(usage, operation.stage)
                    sizes = np.flatnonzero(steps != 0)
                    ran[operation.stage] = len(steps), sizes, steps[sizes]
                length, sizes, steps = ran[operation.stage]
                by_size, covered = _by_size(self, http, position, length)
                ms, inside = steps * by_size[sizes], covered[sizes]
            yield _Spent(part, float(ms.sum()), float(ms[~inside].sum()))

    def _row(self, spent: _Spent, total_ms: float) -> dict[str, Any]:
        operation, origin = spent.part
        first = origin.pool.sweeps[0] if origin.pool else None
        if first and first.id not in self._made_for_this:
            self._made_for_this[first.id] = first.was_made_for(self.configuration)
        beyond = " Extrapolated beyond the swept range." if spent.outside_ms else ""
        fused = f" {saving}" if (saving := self._saving(spent.part)) else ""
        return {
            "id": origin.id,
            **operation.signature.model_dump(),
            "stage": operation.stage,
            "calls": operation.calls,
            "time_ms": spent.ms,
            "time_share": spent.ms / total_ms,
            "source": spent.source,
            "basis": origin.basis + beyond + fused,
            "reused": first is not None and not self._made_for_this[first.id],
            "first_profiled_for": first.profiled_for if first else None,
            "first_profiled_with": first and release(first.run.engine, first.run.engine_version),
            "held_out_error": spent.held_out_error,
            "gpu_seconds": origin.pool.gpu_seconds if origin.pool else 0.0,
        }

    def _warnings(self, spent: Sequence[_Spent], total_ms: float) -> Iterator[str]:
        unmeasured = sum(
            each.ms
            for each in spent
            if each.part.origin.source == ESTIMATED and not each.part.operation.is_collective
        )
        if unmeasured > NOTABLE_SHARE * total_ms:
            advice = f" Measure it with: {self.configuration.profile_command()}"
            yield (
                f"{unmeasured / total_ms:.0%} of the time is estimated, not measured on "
                f"{self.gpu}.{'' if self.configuration.layout else advice}"
            )
        outside = sum(each.outside_ms for each in spent)
        if outside > NOTABLE_SHARE * total_ms:
            yield f"{outside / total_ms:.0%} of the time is extrapolated beyond the swept range."
        if any(_guesses_an_fp8_cache(each.part) for each in spent):
            yield (
                "Attention on an fp8 KV cache was not measured for this model. If its estimate "
                "comes from a 16-bit cache, it halves the time to read it, which is a best case."
            )
        yield from self._warnings_of_layout()

    def _warnings_of_layout(self) -> Iterator[str]:
        configuration = self.configuration
        if configuration.num_gpus > 1:
            yield (
                "On several GPUs, a step is one GPU's work plus the collectives. That is checked "
                "only against published benchmarks, whose settings are not all known."
            )
        unchecked = {
            "pipeline stages": configuration.pipeline_parallel_size > 1,
            "collectives between nodes": configuration.stage_gpus > self.gpu.gpus_per_node,
        }
        if names := [name for name, is_used in unchecked.items() if is_used]:
            yield f"None of those benchmarks has {' or '.join(names)}."


@lru_cache(maxsize=1024)
def _scaled(costing: Costing, factors: Factors) -> Costing:
    other = copy(costing)
    other.factors = costing.factors.times(factors)
    return other


def costing_for(configuration: Configuration, store: Store | None = None) -> Costing:
    """Raises CannotAnswer, with the reason, unless every signature has a cost."""
    known = snapshot.current(store)

    def make() -> Costing:
        coverage = coverage_of(configuration, known)
        slowdown = sustained_load.slowdown_on(known, coverage.gpu)
        link = host_link.measured(known, coverage.gpu)
        saving = shared_keys.least_on(known, coverage.gpu)
        return Costing(coverage, known.revision, slowdown, link, saving)

    return known.remember(("costing", configuration), make)


@lru_cache(maxsize=512)
def _by_size(
    costing: Costing, http: bool, position: int, length: int
) -> tuple[Floats, NDArray[np.bool_]]:
    """Of one of its parts that has a curve: the time of each size, and whether that was swept."""
    part, sizes = costing.parts(http)[position], np.arange(length, dtype=float)
    curve = part.origin.model
    assert isinstance(curve, Curve)
    return costing.ms(part, sizes), curve.covers(costing.sizes_of(part, sizes))


@lru_cache(maxsize=64)
def _sustained_load(costing: Costing, max_tokens: int) -> SustainedLoad | None:
    if not (slowdown := costing.slowdown):
        return None
    sizes, arithmetic_ms, products = np.arange(max_tokens + 1, dtype=float), 0.0, []
    for operation, origin in costing.parts():
        curve = origin.model
        if operation.signature.attrs.get("load_format") == "dummy":
            continue  # Zeros draw too little power to lower the clocks.
        if isinstance(curve, Curve) and operation.stage == "body" and operation.work.flops_per_unit:
            at_peak = roofline.times_at_sizes(operation, np.ones(1), costing.gpu)
            arithmetic_ms += operation.calls * float(at_peak.compute_ms[0])
            products.append((operation.calls, curve.ms(sizes)))
    return SustainedLoad(
        arithmetic_ms_per_token=arithmetic_ms,
        stages_ms=tuple(slowdown.stages_ms),
        ratios=slowdown.at_sizes(sizes, products),
        recovery_ms=slowdown.recovery_ms,
    )


def _verify_share(signature: SignatureFields, costing: Costing) -> float:
    engine, backend = engine_named(costing.trace.engine), costing.configuration.attention_backend
    is_prefill = engine.verifies_as_prefill(backend, costing.gpu) == signature.op
    return 0.0 if is_prefill else signature.layer.verify_share(signature.dims)


def _memory_costs(costing: Costing, savings: Sequence[shared_keys.Saving]) -> dict[str, Any]:
    """Those that follow from the bytes of a token's cache. `savings` are of the attention."""
    trace, link = costing.trace, costing.link
    dtype = trace.kv_cache_dtype(costing.configuration.kv_cache_dtype)
    sizes = {c: c.bytes_per_token(trace.dtype if dtype == "auto" else dtype) for c in trace.caches}
    token_bytes = sum(size * trace.caches[cache] for cache, size in sizes.items())
    # Each of the L2 cache's two partitions keeps its own copy of what its half of the GPU reads.
    l2_bytes = max([0, *(each.l2_bytes for each in savings)]) / 2
    return {
        "shared_key_savings": tuple(each.share for each in savings),
        "l2_keys": l2_bytes / max([1, *sizes.values()]),
        "load_ms": link.latency_ms,
        "load_token_ms": token_bytes / link.gb_per_s / 1e6,
    }


@lru_cache(maxsize=64)
def _step_costs(costing: Costing, max_tokens: int, max_requests: int, http: bool) -> StepCosts:
    ranks = costing.configuration.data_parallel_size
    sends = costing.configuration.pipeline_parallel_size - 1
    tables = {"body": np.zeros(max_tokens + 1), "head": np.zeros(max_requests + 1)}
    tables["group"] = np.zeros(ranks * max_tokens + 1 if ranks > 1 else 0)
    tables["handoff"] = np.zeros(max_tokens + 1 if sends else 0)
    has_draft = costing.configuration.draft_passes > 0
    tables |= {DRAFT + stage: np.zeros(len(each) * has_draft) for stage, each in tables.items()}
    tables["group_head"], tables["draft_group_head"] = tables["head"], tables["draft_head"]
    for stage, like in zip(LORA_STAGES, ("body", "body", "head"), strict=True):
        tables[stage] = np.zeros(len(tables[like]) * bool(costing.configuration.max_loras))
    host_ms = np.zeros(HOST_SHAPE)
    params, layers, savings = [], [], []
    for position, part in enumerate(costing.parts(http)):
        operation, origin = part
        match origin.model:
            case Curve():
                table = tables[operation.stage]
                table += _by_size(costing, http, position, len(table))[0]
            case HostFit():
                host_ms[PHASES.index(operation.stage)] += costing.host_ms(part)
            case AttentionFit() as attention:
                on_gpu = costing.factors.gpu_compute, costing.factors.gpu_bandwidth
                params.append(rescaled(attention.params, *on_gpu))
                layers.append(operation)
                savings.append(
                    shared_keys.saving_of(operation.signature, origin, costing.least_saving)
                )
    return StepCosts(
        body_ms=tables["body"],
        head_ms=tables["head"],
        group_ms=tables["group"],
        handoff_ms=tables["handoff"] / max(sends, 1),
        attention_params=np.reshape(params, (len(layers), PARAMS_SIZE)),
        attention_calls=np.array([each.calls for each in layers]),
        draft_body_ms=tables["draft_body"],
        draft_head_ms=tables["draft_head"],
        draft_group_ms=tables["draft_group"],
        draft_signatures=sum(each.stage.startswith(DRAFT) for each in layers),
        lora_one_ms=tables["lora_one"],
        lora_all_ms=tables["lora_all"],
        lora_head_ms=tables["lora_head"],
        lora_copy_ms=adapter_bytes(costing.trace.parsed_operations) / costing.link.gb_per_s / 1e6,
        verify_shares=tuple(_verify_share(each.signature, costing) for each in layers),
        **_memory_costs(costing, savings),
        host_ms=host_ms,
        sustained_load=_sustained_load(costing, max_tokens),
        waits_for_gpu=costing.waits_for_gpu,
        prefill_waits_for_gpu=costing.prefill_waits,
    )
