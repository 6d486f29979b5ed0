"""Starts a configuration as its engine would, with every default filled in, or refuses it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from profiling.costs.collectives import check_world_size
from profiling.costs.configuration import Configuration
from profiling.costs.coverage import coverage_of
from profiling.costs.engines import VLLM
from profiling.costs.errors import CannotAnswer
from profiling.costs.records import Gpu, Trace
from profiling.costs.store import Store
from simulation.config import Config
from simulation.core.costs import StepCosts
from simulation.core.settings import Settings
from simulation.costing import Costing, costing_for, with_default_backend
from simulation.engines.registry import SIMULATED
from simulation.engines.startup import ELEMENT_BYTES, Load, MemoryBudget, Started

__all__ = ["ELEMENT_BYTES", "Deployment", "Launch", "launch", "profiled_configuration", "resolve"]


@dataclass(frozen=True)
class Launch:
    """A configuration that starts, whether or not anything is known of its costs."""

    config: Config
    settings: Settings
    trace: Trace
    gpu: Gpu


@dataclass(frozen=True)
class Deployment:
    """A configuration that starts. Its `config` has every default filled in."""

    config: Config
    costing: Costing
    settings: Settings
    memory: MemoryBudget
    warnings: tuple[str, ...]

    @property
    def trace(self) -> Trace:
        return self.costing.trace

    @property
    def gpu(self) -> Gpu:
        return self.costing.gpu

    def step_costs(self) -> StepCosts:
        return self.costing.step_costs(
            self.settings.max_num_batched_tokens,
            self.settings.max_num_seqs,
            http=self.config.front_end == "http",
        )

    @property
    def length_limit(self) -> str:
        """In words, what rejects a request as too long."""
        engine, settings = self.config.engine_args.ENGINE, self.settings
        words = f"{engine.setting('max_model_len')} is {settings.max_model_len:,}"
        if engine == VLLM:
            return words
        return f"{words}, and {engine.title} serves up to {settings.longest_request:,} tokens"

    @property
    def launch_command(self) -> str:
        """The command that starts one replica."""
        named = replace(self.costing.configuration, model=self.config.model)
        load = Load(named, self.trace, self.gpu)
        return shlex.join(SIMULATED[self.config.engine].command(self.config.engine_args, load))


def profiled_configuration(config: Config, store: Store | None = None) -> Configuration:
    """The part of a config that decides which signatures it runs."""
    check_world_size(config.tensor_parallel_size)  # Before a minute is spent on its trace.
    configuration = Configuration.of(
        config.model,
        config.gpu,
        config.engine,
        tensor_parallel_size=config.tensor_parallel_size,
        sampling=config.sampling_name,
        host_cpu=config.host_cpu or "",
        engine_version=config.engine_version or "",
        **config.engine_args.profiled(),
    )
    if config.expert_routing and config.engine == VLLM.name:
        configuration = replace(configuration, load_format="dummy")
    if config.attention_backend:
        return replace(configuration, attention_backend=config.attention_backend)
    return with_default_backend(configuration, store)


def resolve(config: Config, store: Store | None = None) -> Deployment:
    """Raises CannotAnswer if the engine would not start, or the store lacks its costs.

    The default store is the database where Django is set up, and otherwise the shipped data.
    """
    with _blaming_own_names(config):
        costing = costing_for(profiled_configuration(config, store), store)
    load = Load(
        costing.configuration, costing.trace, costing.gpu, costing.sampler_bytes_per_request
    )
    filled, start = _start(config, load)
    return Deployment(filled, costing, start.settings, start.memory, start.warnings)


def launch(config: Config) -> Launch:
    """As `resolve`, but it needs only the trace."""
    with _blaming_own_names(config):
        coverage = coverage_of(profiled_configuration(config))
    filled, start = _start(config, Load(coverage.configuration, coverage.trace, coverage.gpu))
    return Launch(filled, start.settings, coverage.trace, coverage.gpu)


def _start(config: Config, load: Load) -> tuple[Config, Started]:
    start = SIMULATED[config.engine].started(config.engine_args, load)
    filled = {
        "engine_version": load.trace.engine_version,
        "attention_backend": load.configuration.attention_backend,
        "engine_args": config.engine_args.model_copy(update=start.chosen),
    }
    return config.model_copy(update=filled), start


@contextmanager
def _blaming_own_names(config: Config) -> Iterator[None]:
    args = config.engine_args
    try:
        yield
    except CannotAnswer as error:
        if (name := args.ENGINE.setting(error.field)) in type(args).model_fields:
            error.field = f"engine_args.{name}"
        raise
