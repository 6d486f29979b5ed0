"""The settings that decide which signatures a deployment runs, and how far to sweep them."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, Self

from profiling.costs.engines import ENGINES, VLLM, engine_named, release
from profiling.costs.errors import CannotAnswer
from profiling.costs.sampling import AUTO
from profiling.probe.samplers import SAMPLERS

ATTENTION_BACKENDS = VLLM.backends
DTYPES = ("auto", "bfloat16", "float16")
KV_CACHE_DTYPES = ("auto", "fp8")
LOAD_FORMATS = ("auto", "dummy")


def variants(engine: str) -> Mapping[str, tuple[Any, ...]]:
    """The values that a trace's signatures are listed under. Any other block size works as well."""
    known = ENGINES.get(engine, VLLM)
    return {
        "attention_backend": known.backends,
        "kv_cache_dtype": KV_CACHE_DTYPES,
        "block_size": (known.block_size,),
        "sampling": tuple(SAMPLERS),
        "load_format": LOAD_FORMATS,
    }


VARIANTS = variants(VLLM.name)
DEFAULT_LIMITS: Mapping[str, int] = {"tokens": 16384, "requests": 1024, "context": 131072}


@dataclass(frozen=True)
class Configuration:
    """Under vLLM's names, whatever the engine. `of` takes the defaults from the engine."""

    model: str
    gpu: str
    engine: str = "vllm"
    attention_backend: str = "FLASH_ATTN"
    tensor_parallel_size: int = 1
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    block_size: int = 16
    enforce_eager: bool = False
    sampling: str = AUTO
    load_format: str = "auto"
    # These two choose among measurements, so they are no settings. Empty: the default.
    host_cpu: str = ""
    engine_version: str = ""

    @classmethod
    def of(cls, model: str, gpu: str, engine: str = VLLM.name, **settings: Any) -> Self:
        known = engine_named(engine)
        settings.setdefault("attention_backend", known.backends[0])
        settings.setdefault("block_size", known.block_size)
        return cls(model, gpu, engine, **settings)

    def __str__(self) -> str:
        engine, unusual = ENGINES.get(self.engine, VLLM), self._unusual()
        names = [f"{self.model} on {self.gpu}"]
        if [unusual.pop(name) for name in ("engine", "engine_version") if name in unusual]:
            names.append(release(self.engine, self.engine_version))
        names.append(unusual.pop("attention_backend"))
        return ", ".join([*names, *(f"{engine.setting(k)}={v}" for k, v in unusual.items())])

    def check(self) -> None:
        """Raises CannotAnswer for a setting that is another engine's."""
        engine = engine_named(self.engine)
        engine.check_backend(self.attention_backend)
        if self.enforce_eager and engine != VLLM:
            raise CannotAnswer(
                f"enforce_eager is vLLM's. {engine.title}'s steps without graphs run the same "
                "kernels, and are measured with the rest.",
                "enforce_eager",
            )

    @property
    def settings(self) -> dict[str, Any]:
        """All but the model, the hardware and the engine's version."""
        others = ("model", "gpu", "host_cpu", "engine_version")
        return {name: value for name, value in vars(self).items() if name not in others}

    def as_config(self) -> dict[str, Any]:
        """As the API's `config`, which has the engine's own names."""
        engine, main = engine_named(self.engine), {k: v for k, v in vars(self).items() if v}
        names = ("dtype", "kv_cache_dtype", "block_size", "enforce_eager")
        args = {engine.setting(name): main.pop(name) for name in names if name in main}
        if main.pop("load_format") != "auto":
            args["load_format"] = self.load_format
        if self.kv_cache_dtype == "fp8":
            args["kv_cache_dtype"] = engine.fp8
        return main | {"engine_args": args}

    def profile_command(self) -> str:
        """The command that measures what this configuration lacks."""
        words = ["dooly", "profile", self.model, "--gpu", self.gpu]
        for name, value in self._unusual().items():
            if name != "host_cpu":
                words.append("--" + name.replace("_", "-"))
                words += [] if value is True else [str(value)]
        return shlex.join(words)

    def _unusual(self) -> dict[str, Any]:
        """What is not the default, and the backend, whose default depends on the GPU."""
        defaults = {setting.name: setting.default for setting in fields(self)[2:]}
        defaults["attention_backend"] = None
        defaults["block_size"] = ENGINES.get(self.engine, VLLM).block_size
        return {name: own for name in defaults if (own := getattr(self, name)) != defaults[name]}


def combinations(choices: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Every way to pick one value for each name, the last name changing fastest."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
