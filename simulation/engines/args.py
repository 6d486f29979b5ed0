"""What the engines' `engine_args` have in common, and how they are written as flags."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field

from profiling.costs import configuration
from profiling.costs.engines import Engine
from simulation.inputs import Input

if TYPE_CHECKING:
    Dtype: TypeAlias = str
    KvCacheDtype: TypeAlias = str
else:
    Dtype = Literal[configuration.DTYPES]
    KvCacheDtype = Literal[configuration.KV_CACHE_DTYPES]

Tokens = Annotated[int, Field(ge=1, le=2**24)]
Requests = Annotated[int, Field(ge=1, le=2**16)]


class Args(Input):
    ENGINE: ClassVar[Engine]
    # For hints. The first pairs a setting of vLLM's with one of like purpose, or opposite sense.
    ALIKE: ClassVar[tuple[tuple[str, str], ...]] = ()
    OTHER_NAMES: ClassVar[Mapping[str, str]] = {}

    def own(self, name: str) -> Any:
        """The value of the setting that vLLM calls `name`."""
        return getattr(self, self.ENGINE.setting(name))

    def passed_to(self, settings: type) -> dict[str, Any]:
        """Those that a dataclass of scheduler settings has too, by name."""
        return self.model_dump(include={each.name for each in fields(settings)})

    def profiled(self) -> dict[str, Any]:
        """Those that decide which signatures run, as a Configuration names them."""
        return {
            "dtype": self.own("dtype"),
            "kv_cache_dtype": "fp8" if self.own("kv_cache_dtype") == self.ENGINE.fp8 else "auto",
            "block_size": self.own("block_size"),
            "enforce_eager": getattr(self, "enforce_eager", False),
            "load_format": getattr(self, "load_format", "auto"),
        }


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
