"""Traffic drawn from length distributions and an arrival process."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, WrapValidator, model_validator

from simulation.inputs import Input
from simulation.traffic import limits
from simulation.traffic.traffic import Integers, Traffic

DEFAULT_RATE = 8.0
DEFAULT_REQUESTS = 1000  # Of a batch.


def lognormal(mean: int, std: int, most: int) -> dict[str, Any]:
    return {"distribution": "lognormal", "mean": mean, "std": std, "max": most}


# Prompt and reply together stay within 8,192 tokens. docs/workloads.md has the figures' origins.
PRESETS: dict[str, dict[str, Any]] = {
    "chat": {
        "input_tokens": lognormal(1100, 980, 7000),
        "output_tokens": lognormal(265, 170, 1000),
    },
    "rag": {
        "input_tokens": lognormal(4000, 1000, 7000) | {"min": 1000},
        "output_tokens": lognormal(200, 100, 1000),
        "prefix_tokens": 512,
    },
    "code": {
        "input_tokens": lognormal(2000, 1900, 7500),
        "output_tokens": lognormal(30, 75, 600),
    },
    "summarisation": {
        "input_tokens": {
            "distribution": "normal",
            "mean": 2540,
            "std": 970,
            "min": 50,
            "max": 4000,
        },
        "output_tokens": lognormal(310, 570, 4000),
    },
}
# What each distribution needs, and what else it takes.
PARAMETERS = {
    "lognormal": (("mean", "std"), ("min", "max")),
    "normal": (("mean", "std"), ("min", "max")),
    "exponential": (("mean",), ("min", "max")),
    "uniform": (("min", "max"), ()),
}


class Distribution(Input):
    """A length in tokens. Draws are rounded, and clipped to `min` and `max`."""

    distribution: Literal["lognormal", "normal", "exponential", "uniform"]
    mean: Annotated[float, Field(ge=1, le=limits.MAX_TOKENS)] | None = None
    std: Annotated[float, Field(ge=0, le=limits.MAX_TOKENS)] | None = None
    min: limits.Tokens | None = None
    max: limits.Tokens | None = None

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        needed, optional = PARAMETERS[self.distribution]
        for name in ("mean", "std", "min", "max"):
            given = getattr(self, name) is not None
            if given != (name in needed) and name not in optional:
                verb = "takes no" if given else "needs"
                raise ValueError(f"The {self.distribution} distribution {verb} `{name}`.")
        low, high = self._bounds
        if low > high:
            raise ValueError(f"`min` ({low}) is above `max` ({high}).")
        if not low <= self.centre <= high:
            raise ValueError(f"`mean` ({self.centre:g}) must lie between `min` and `max`.")
        return self

    @property
    def _bounds(self) -> tuple[int, int]:
        return self.min or 1, self.max or limits.MAX_TOKENS

    @property
    def centre(self) -> float:
        return self.mean or sum(self._bounds) / 2

    def draw(self, random: np.random.Generator, size: int) -> Integers:
        low, high = self._bounds
        mean, std = self.centre, self.std or 0.0
        match self.distribution:
            case "uniform":
                return random.integers(low, high, size, endpoint=True)
            case "normal":
                values = random.normal(mean, std, size)
            case "exponential":
                values = random.exponential(mean, size)
            case "lognormal":
                variance = np.log1p((std / mean) ** 2)
                values = random.lognormal(np.log(mean) - variance / 2, np.sqrt(variance), size)
        return np.clip(np.rint(values), low, high).astype(np.int64)


_FIXED: TypeAdapter[int] = TypeAdapter(limits.Tokens)


def _one_kind(value: Any, handler: Any) -> int | Distribution:
    """A plain union would report one mistake twice, once for each of its members."""
    if isinstance(value, dict | Distribution):
        return Distribution.model_validate(value)
    return _FIXED.validate_python(value, strict=True)


Length = Annotated[limits.Tokens | Distribution, WrapValidator(_one_kind)]


def mean_length(length: int | Distribution) -> float:
    return length if isinstance(length, int) else length.centre


def _lengths(length: int | Distribution, random: np.random.Generator, size: int) -> Integers:
    return np.full(size, length) if isinstance(length, int) else length.draw(random, size)


def arrivals(size: int, rate: float, burstiness: float, seed: int) -> NDArray[np.float64]:
    """Gamma-distributed gaps, scaled so that the mean rate is exactly `rate`.

    `burstiness` is the gamma's shape, as in `vllm bench serve`: 1 is Poisson, less is burstier.
    """
    gaps = np.random.default_rng([seed, 0]).gamma(burstiness, size=size - 1) + np.finfo(float).tiny
    return np.append(0.0, np.cumsum(gaps / gaps.sum()) * (size - 1) / rate)


class Synthetic(Input):
    """Generated requests. A `preset` supplies the lengths and the prefix that are left out."""

    preset: Literal["chat", "rag", "code", "summarisation"] | None = None
    sustained: bool = Field(
        default=True,
        description="The traffic goes on, and is judged on its steady state. False is one batch.",
    )
    num_requests: limits.Count | None = Field(
        default=None,
        description="If given, `metrics` are of that many requests, from an idle start. "
        f"A batch has {DEFAULT_REQUESTS:,} by default.",
    )
    rate: limits.Rate | None = Field(
        default=None, description=f"Per second; {DEFAULT_RATE:g} by default."
    )
    burstiness: limits.Burstiness = Field(
        default=1.0, description="1 is Poisson; less is burstier."
    )
    concurrency: limits.Count | None = Field(
        default=None, description="Clients, in place of a rate."
    )
    input_tokens: Length = 1024
    output_tokens: Length = 256
    prefix_tokens: limits.PrefixTokens = Field(
        default=0, description="The shared start of each prompt."
    )
    num_prefixes: limits.Count = 1
    seed: limits.Seed = 0

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(preset := given.get("preset"), str):
            return PRESETS.get(preset, {}) | given
        return given

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.rate and self.concurrency:
            raise ValueError("Give either `rate` or `concurrency`, not both.")
        length = self.input_tokens
        longest = length if isinstance(length, int) else length.max or limits.MAX_TOKENS
        if self.prefix_tokens > longest:
            raise ValueError(
                f"`prefix_tokens` ({self.prefix_tokens}) is part of the prompt, "
                f"which has at most {longest} tokens."
            )
        return self

    @property
    def size(self) -> int:
        return self.num_requests or DEFAULT_REQUESTS

    def draw(self) -> Traffic:
        """Each column has its own random stream, so changing one leaves the others as they were."""
        prompts, replies, prefixes = (np.random.default_rng([self.seed, n]) for n in (1, 2, 3))
        inputs = _lengths(self.input_tokens, prompts, self.size)
        outputs = _lengths(self.output_tokens, replies, self.size)
        return self.with_prefixes(inputs, outputs, prefixes)

    def with_prefixes(
        self, inputs: Integers, outputs: Integers, random: np.random.Generator
    ) -> Traffic:
        if not self.prefix_tokens:
            return Traffic(inputs, outputs)
        return Traffic(
            inputs,
            outputs,
            prefix_id=random.integers(self.num_prefixes, size=len(inputs)),
            prefix_tokens=np.minimum(inputs, self.prefix_tokens),
        )
