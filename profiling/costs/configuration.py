"""The settings that decide which signatures a deployment runs, and how far to sweep them."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any, Literal, NamedTuple, Self

from profiling.costs.engines import (
    ENGINES,
    EVERY_BACKEND,
    SGLANG,
    VLLM,
    Engine,
    check_backend,
    engine_named,
    release,
)
from profiling.costs.errors import CannotAnswer
from profiling.costs.sampling import AUTO, SAMPLINGS
from profiling.costs.weight_formats import FORMATS, OWN
from profiling.probe.samplers import GREEDY, SAMPLERS

DEFAULT_LIMITS: Mapping[str, int] = {"tokens": 16384, "requests": 1024, "context": 131072}
DEEPEP = "deepep"
LAYOUT = ("data_parallel_size", "pipeline_parallel_size", "expert_parallel")
METHODS = EAGLE3, EAGLE, MTP, DRAFT_MODEL, NGRAM = "eagle3", "eagle", "mtp", "draft_model", "ngram"
WITH_STATES = (EAGLE3, EAGLE, MTP)  # Their drafts read the target's hidden states.
SPECULATION = ("speculation", "draft_passes", "draft_model")
LORA = ("max_loras", "max_lora_rank")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
USUAL_LORA_RANK = 16


class Setting(NamedTuple):
    """From this follow the key in a config, the flags of the commands, and what is stored."""

    default: Any  # Its type is the setting's.
    changes: Literal["trace", "signatures"]  # A trace serves every value of the second kind.
    choices: tuple[str, ...] = ()
    in_engine_args: bool = True
    only: Engine | None = None  # No other engine has it.
    implied: bool = False  # A signature names it only if it is not the default.
    description: str | None = None

    def is_of(self, engine: str) -> bool:
        return self.only is None or self.only.name == engine


def _setting(*facts: Any, **more: Any) -> Any:
    setting = Setting(*facts, **more)
    return field(default=setting.default, metadata={"setting": setting})


@dataclass(frozen=True)
class Configuration:
    """Under vLLM's names, whatever the engine. `of` takes the defaults from the engine."""

    model: str
    gpu: str
    engine: str = VLLM.name
    attention_backend: str = _setting(
        VLLM.backends[0], "signatures", EVERY_BACKEND, in_engine_args=False
    )
    tensor_parallel_size: int = _setting(1, "trace", in_engine_args=False)
    dtype: str = _setting("auto", "trace", ("auto", "bfloat16", "float16"))
    kv_cache_dtype: str = _setting("auto", "signatures", ("auto", "fp8"))
    block_size: int = _setting(VLLM.block_size, "signatures")
    enforce_eager: bool = _setting(False, "trace", only=VLLM)
    sampling: str = _setting(AUTO, "signatures", SAMPLINGS, in_engine_args=False)
    load_format: str = _setting(
        "auto",
        "signatures",
        ("auto", "dummy"),
        implied=True,
        description="Quantized dummy weights are nearly all 0, and multiply faster.",
    )
    weight_format: str = _setting(
        OWN, "signatures", (OWN, *FORMATS), in_engine_args=False, implied=True
    )
    gdn_prefill_backend: str = _setting(
        "auto",
        "signatures",
        ("auto", "triton"),
        only=VLLM,
        implied=True,
        description="For Gated DeltaNet layers. On Hopper, auto is FlashInfer's kernel.",
    )
    moe_a2a_backend: str = _setting(
        "none",
        "signatures",
        ("none", DEEPEP),
        only=SGLANG,
        implied=True,
        description="With deepep, data-parallel ranks send each token only to its experts.",
    )
    # These choose among measurements or scale them, so they are no settings. Empty: the default.
    host_cpu: str = ""
    host_speed: float = 0
    engine_version: str = ""
    # A replica's layout. Its operations are derived from a trace, so these are no settings either.
    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    expert_parallel: bool = False
    # So are a draft's. The first is one of METHODS.
    speculation: str = ""
    draft_passes: int = 0
    draft_model: str = ""
    # And LoRA's. 0: it is off.
    max_loras: int = 0
    max_lora_rank: int = 0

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
        check_backend(engine, self.attention_backend)
        for name in self._unusual().keys() & SETTINGS:
            if (owner := SETTINGS[name].only) and owner != engine:
                raise CannotAnswer(
                    f"{name} is modelled for {owner.title}, and not for {engine.title}.", name
                )

    def without(self, names: Iterable[str]) -> Self:
        return replace(self, **{name: getattr(Configuration, name) for name in names})

    def of_draft(self) -> Self:
        """Its `draft_model`, served alone."""
        alone = self.without((*LAYOUT, *SPECULATION, "weight_format"))
        return replace(alone, model=self.draft_model, sampling=GREEDY)

    @property
    def models(self) -> list[Self]:
        """Itself, and that of a draft model, which has a trace of its own."""
        return [self, self.of_draft()] if self.draft_model else [self]

    @property
    def stage_gpus(self) -> int:
        """Those of one pipeline stage, over which experts are sliced or spread."""
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def num_gpus(self) -> int:
        """Of one replica."""
        return self.stage_gpus * self.pipeline_parallel_size

    @property
    def layout(self) -> dict[str, Any]:
        """What is not the default, of all parallelism but the tensor-parallel size."""
        return {name: value for name, value in self._unusual().items() if name in LAYOUT}

    @property
    def settings(self) -> dict[str, Any]:
        """All but the model, the hardware and the engine's version."""
        return {name: getattr(self, name) for name in ("engine", *SETTINGS)}

    def as_config(self) -> dict[str, Any]:
        """As the API's `config`, which has the engine's own names."""
        engine, inside = engine_named(self.engine), engine_settings(self.engine)
        args = {engine.setting(name): engine.value(name, getattr(self, name)) for name in inside}
        if self.max_loras:
            args |= {"enable_lora": True} | {name: getattr(self, name) for name in LORA}
        others = vars(self).keys() - {*SETTINGS, *LAYOUT, *LORA}
        main = {name: value for name, value in vars(self).items() if value and name in others}
        main |= self.layout | {
            name: getattr(self, name) for name in SETTINGS if not SETTINGS[name].in_engine_args
        }
        return main | {"engine_args": args}

    def profile_command(self) -> str:
        """The command that measures what this configuration lacks."""
        words = ["dooly", "profile", self.model, "--gpu", self.gpu]
        for name, value in self._unusual().items():
            if not name.startswith("host_") and name not in LAYOUT:
                words.append("--" + name.replace("_", "-"))
                words += [] if value is True else [str(value)]
        return shlex.join(words)

    def _unusual(self) -> dict[str, Any]:
        """What is not the default, and the backend, whose default depends on the GPU."""
        defaults = {setting.name: setting.default for setting in fields(self)[2:]}
        defaults["attention_backend"] = None
        defaults["block_size"] = ENGINES.get(self.engine, VLLM).block_size
        return {name: own for name in defaults if (own := getattr(self, name)) != defaults[name]}


SETTINGS: Mapping[str, Setting] = {
    each.name: each.metadata["setting"] for each in fields(Configuration) if each.metadata
}
TRACE_SETTINGS = [name for name, each in SETTINGS.items() if each.changes == "trace"]
SIGNATURE_SETTINGS = [name for name, each in SETTINGS.items() if each.changes == "signatures"]
IMPLIED = {name: each.default for name, each in SETTINGS.items() if each.implied}


def engine_settings(engine: str) -> dict[str, Setting]:
    """Those that are among this engine's `engine_args`."""
    return {
        name: each for name, each in SETTINGS.items() if each.in_engine_args and each.is_of(engine)
    }


def trace_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """What tells traces apart. It holds no default, so a new setting leaves it as it is."""
    given = sorted(values.keys() & TRACE_SETTINGS)
    return {name: values[name] for name in given if values[name] != SETTINGS[name].default}


def variants(engine: str, kinds: Collection[str] = ()) -> Mapping[str, tuple[Any, ...]]:
    """The values that a trace's signatures are listed under. Any other block size works as well."""
    known = ENGINES.get(engine, VLLM)
    return {name: SETTINGS[name].choices for name in SIGNATURE_SETTINGS} | {
        "attention_backend": known.backends_for(kinds),
        "block_size": (known.block_size,),
        "sampling": tuple(SAMPLERS),
    }


def combinations(choices: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Every way to pick one value for each name, the last name changing fastest."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
