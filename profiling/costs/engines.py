"""The serving engines, by name."""

from collections.abc import Mapping

from profiling.costs.errors import CannotAnswer
from profiling.probe.engines import NAMES, Adapter
from profiling.probe.engines.description import Engine

ENGINES: Mapping[str, Engine] = {name: Adapter(name).description for name in NAMES}
VLLM, SGLANG = ENGINES["vllm"], ENGINES["sglang"]
EVERY_BACKEND = tuple(backend for each in ENGINES.values() for backend in each.packages)


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise CannotAnswer(f"Unknown engine {name!r}. Known: {', '.join(ENGINES)}.", "engine")
    return ENGINES[name]


def check_backend(engine: Engine, backend: str) -> None:
    if backend not in engine.packages:
        owner = next((each for each in ENGINES.values() if backend in each.packages), None)
        whose = f"{backend} is {owner.title}'s. " if owner else ""
        raise CannotAnswer(
            f"{whose}{engine.title}'s attention backends are {', '.join(engine.packages)}.",
            "attention_backend",
        )


def release(name: str, version: str | None = "") -> str:
    """For people, such as "SGLang 0.5.17"."""
    title = ENGINES[name].title if name in ENGINES else name
    return f"{title} {version}" if version else title
