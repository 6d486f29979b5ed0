"""Starts a configuration as its engine would, with every default filled in, or refuses it."""

import shlex
from dataclasses import dataclass, replace

from profiling.latency.collectives import check_world_size
from profiling.latency.configuration import Configuration
from profiling.latency.engines import SGLANG, VLLM
from profiling.latency.errors import CannotAnswer
from simulation.config import Config
from simulation.core.capacity import longest_request
from simulation.core.costs import StepCosts
from simulation.costing import Costing, costing_for, with_default_backend
from simulation.memory import MemoryBudget
from simulation.starting import sglang, vllm
from simulation.starting.started import ELEMENT_BYTES, Settings

__all__ = ["ELEMENT_BYTES", "Deployment", "profiled_configuration", "resolve"]

_RULES = {VLLM.name: vllm, SGLANG.name: sglang}


@dataclass(frozen=True)
class Deployment:
    """A configuration that starts. Its `config` has every default filled in."""

    config: Config
    costing: Costing
    settings: Settings
    memory: MemoryBudget
    warnings: tuple[str, ...]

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
        return f"{words}, and {engine.title} serves up to {longest_request(settings):,} tokens"

    @property
    def launch_command(self) -> str:
        """The command that starts one replica."""
        return shlex.join(_RULES[self.config.engine].command(self.config, self.costing.trace))


def profiled_configuration(config: Config) -> Configuration:
    """The part of a config that decides which signatures it runs."""
    check_world_size(config.tensor_parallel_size)  # Before a minute is spent on its trace.
    configuration = Configuration.of(
        config.model,
        config.gpu,
        config.engine,
        tensor_parallel_size=config.tensor_parallel_size,
        sampling=config.sampling,
        host_cpu=config.host_cpu or "",
        engine_version=config.engine_version or "",
        **config.engine_args.profiled(),
    )
    if config.attention_backend:
        return replace(configuration, attention_backend=config.attention_backend)
    return with_default_backend(configuration)


def resolve(config: Config) -> Deployment:
    """Raises CannotAnswer if the engine would not start, or the database lacks its costs."""
    configuration, args = profiled_configuration(config), config.engine_args
    try:
        costing = costing_for(configuration)
    except CannotAnswer as error:
        if (name := args.ENGINE.setting(error.field)) in type(args).model_fields:
            error.field = f"engine_args.{name}"
        raise
    start = _RULES[config.engine].started(args, costing)
    filled = {
        "engine_version": costing.trace.engine_version,
        "attention_backend": configuration.attention_backend,
        "engine_args": args.model_copy(update=start.chosen),
    }
    return Deployment(
        config.model_copy(update=filled), costing, start.settings, start.memory, start.warnings
    )
