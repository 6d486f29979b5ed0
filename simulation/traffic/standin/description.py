"""What a stand-in holds. Users exchange it as JSON."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from simulation.inputs import Input
from simulation.traffic import limits
from simulation.traffic.standin.congestion import SIZE

FORMAT = "traffic-stand-in"
SMALLEST_GROUP = 10

Lean = Annotated[float, Field(ge=-10, le=10)]


def run_length(requests: Any) -> Any:
    """How many gaps of a phase of this size a swell stretches or shrinks together."""
    return np.clip(np.sqrt(requests), 5, 64).astype(int)


class _Part(Input):
    model_config = ConfigDict(strict=False)  # so that a JSON array is taken for a tuple


# A distribution: from low to high, [weight, mean value] of each group of requests.
Curve = Annotated[
    list[tuple[limits.Count, Annotated[float, Field(ge=0, le=limits.MAX_TOKENS)]]],
    Field(min_length=1, max_length=100, fail_fast=True),
]


class Band(_Part):
    """Requests with prompts of similar length."""

    input_tokens: Curve
    output_tokens: Curve
    reused_share: Curve | None = Field(
        default=None, description="Of a prompt, as an earlier one's start."
    )


class Prefixes(_Part):
    """Reused prefixes of about one length. A preamble recurs at once, and a conversation later."""

    tokens: limits.Tokens
    distance: Curve = Field(description="Requests since the prefix's last use.")


class Phase(_Part):
    """A stretch of steady traffic. A lean is how far it is from usual, in standard scores."""

    requests: limits.Count
    pause_s: limits.Seconds = 0
    duration_s: limits.Seconds = 0
    rhythm: int = Field(default=0, ge=0, description="An index into `rhythms`.")
    swell: float = Field(
        default=0, ge=0, le=10, description="How the pace varies by runs of requests."
    )
    input_tokens: float = Field(ge=1, le=limits.MAX_TOKENS, description="The mean.")
    output_lean: Lean = 0
    reuse_lean: Lean = 0


class StandIn(_Part):
    """Arrivals as a sequence of phases, and the joint distribution of lengths as bands."""

    format: Literal["traffic-stand-in"]
    version: Literal[1]
    phases: list[Phase] = Field(min_length=1, max_length=1000, fail_fast=True)
    rhythms: list[Curve] = Field(
        default=[],
        max_length=100,
        fail_fast=True,
        description="Gaps between arrivals, over their mean.",
    )
    congestion: list[Annotated[float, Field(ge=0, le=100)]] | None = Field(
        default=None,
        min_length=SIZE,
        max_length=SIZE,
        description="Draws are chosen to match this.",
    )
    bands: list[Band] = Field(min_length=1, max_length=100, fail_fast=True)
    prefixes: list[Prefixes] = Field(default=[], max_length=100, fail_fast=True)
    block_tokens: limits.Tokens = Field(16, description="The grain of prefix reuse.")

    @model_validator(mode="after")
    def _check_totals(self) -> Self:
        if self.num_requests > limits.MAX_REQUESTS:
            raise ValueError(f"The phases hold more than {limits.MAX_REQUESTS:,} requests.")
        if self.duration_s > limits.MAX_SECONDS:
            raise ValueError(f"The phases last more than {limits.MAX_SECONDS:g} s.")
        if self.rhythms and any(phase.rhythm >= len(self.rhythms) for phase in self.phases):
            raise ValueError("A phase names a rhythm that there is not.")
        return self

    @property
    def has_times(self) -> bool:
        return bool(self.rhythms)

    @property
    def num_requests(self) -> int:
        return sum(phase.requests for phase in self.phases)

    @property
    def duration_s(self) -> float:
        return sum(phase.pause_s + phase.duration_s for phase in self.phases)

    @property
    def mean_output_tokens(self) -> float:
        groups = [group for band in self.bands for group in band.output_tokens]
        return sum(weight * mean for weight, mean in groups) / sum(weight for weight, _ in groups)
