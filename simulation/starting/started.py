"""What any engine's start comes to."""

import json
from typing import Any, NamedTuple

from profiling.costs.configuration import Configuration
from profiling.costs.records import Gpu, Trace
from simulation.core.settings import Settings
from simulation.memory import MemoryBudget

ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


class Load(NamedTuple):
    """What an engine is asked to start, and where."""

    configuration: Configuration
    trace: Trace
    gpu: Gpu
    sampler_bytes_per_request: float = 0.0  # Known once it is measured.


class Started(NamedTuple):
    settings: Settings
    memory: MemoryBudget
    chosen: dict[str, Any]  # The engine_args that the engine fills in.
    warnings: tuple[str, ...]


def flags(args: dict[str, Any]) -> list[str]:
    words = []
    for name, value in args.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words.append(f"--{flag}={json.dumps(value)}")
        else:
            words.append(f"--{flag}={value}")
    return words
