"""What a stand-in holds. Users exchange it as JSON."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from simulation.inputs import Input
from simulation.traffic import limits
from simulation.traffic.standin.congestion import SIZE

FORMAT = "traffic-stand-in"
SMALLEST_GROUP = 10
MOST_LEVELS = 8
FEW_SESSIONS = 200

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


Number = Annotated[int, Field(ge=0, le=limits.MAX_REQUESTS)]
Load = Annotated[float, Field(ge=0, le=1e15)]
Factor = Annotated[float, Field(ge=0.1, le=100)]


class Start(_Part):
    """Prompts that do not go on from the call before, where that had at least `tokens`."""

    tokens: limits.PrefixTokens = 0
    input_tokens: Curve
    reused_share: Curve
    later_share: Curve | None = Field(
        default=None, description="In its place, after a session's first sub-agent at this depth."
    )


class Cell(_Part):
    """Calls from this `turn` and this many prompt `tokens` up to the next cell's."""

    turn: limits.Count = 1
    tokens: limits.PrefixTokens = 0
    calls: limits.Count
    ends: Number = Field(default=0, description="Calls with no next turn.")
    restarts: Number = Field(default=0, description="Calls whose next turn drops their history.")
    forks: Number = Field(default=0, description="Calls whose next turn waits for sub-agents.")
    branches: Number = Field(default=0, description="Calls with children that nothing waits for.")
    jumps: Number = Field(default=0, description="Calls whose next turn adds `jump_tokens`.")
    width: Curve | None = Field(default=None, description="In place of the next level's.")
    output_tokens: Curve
    last_output_tokens: Curve | None = Field(default=None, description="Of those that end.")
    new_tokens: Curve = Field(description="What a next turn adds to the history that it reuses.")


class Pause(_Part):
    """Think times of agents that have paused this long: in all, and before their last call."""

    elapsed_ms: float = Field(default=0, ge=0)
    before_ms: float = Field(default=0, ge=0)
    think_s: Curve
    restart_think_s: Curve = Field(description="Before a turn that drops its history.")


class Level(_Part):
    """The agents at one depth of a call graph. An agent is a run of turns."""

    starts: list[Start] = Field(min_length=1, max_length=100, fail_fast=True)
    fork_think_s: Curve = Field(description="Before the first call of an awaited sub-agent.")
    branch_think_s: Curve = Field(description="Before that of one that nothing waits for.")
    pauses: list[Pause] = Field(min_length=1, max_length=100, fail_fast=True)
    width: Curve = Field(description="The agents that one call starts.")
    inherits: bool = Field(
        default=False, description="The first of those reuses that call's prompt, not a peer's."
    )
    cells: list[Cell] = Field(min_length=1, max_length=200, fail_fast=True)
    restarts: list[Start] = Field(default=[], max_length=100, fail_fast=True)
    jump_tokens: Curve = Field(default=[(1, 0)], description="The most that turns add.")
    reply_share: float = Field(default=0, ge=0, le=1, description="Reused by the next turn.")
    lost_tokens: limits.PrefixTokens = Field(
        default=0, description="Of a prompt, not reused by it."
    )
    longest: limits.Tokens = Field(description="No prompt and reply together exceed this.")


class Age(_Part):
    """The calls that sessions make from this age up to the next. The rest are their means."""

    from_s: limits.Seconds = 0
    calls: limits.Count
    new_tokens: Load
    held_token_s: Load = Field(description="Cached tokens times time.")
    running_token_s: Load | None = Field(default=None, description="Of that, during replies.")
    input_tokens: Load | None = None
    attended_pairs: Load | None = Field(default=None, description="New tokens times their context.")


class Steering(_Part):
    """Makes rarer traffic than the trace had."""

    turns: Factor = Field(default=1, description="Multiplies the turns of every agent.")
    depth: int = Field(default=0, ge=0, le=MOST_LEVELS, description="More levels of sub-agents.")
    width: Factor = Field(default=1, description="Multiplies the sub-agents that a call starts.")
    reuse: Factor = Field(default=1, description="Divides the part of each prompt that is new.")


class StandIn(_Part):
    """Arrivals as a sequence of phases, and the joint distribution of lengths as bands.

    With `levels`, those describe only each session's first call.
    """

    format: Literal["traffic-stand-in"]
    version: Literal[1, 2]  # The first had nothing after `block_tokens`.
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
    concurrency: limits.Count | None = Field(default=None, description="A closed loop's clients.")
    levels: list[Level] = Field(default=[], max_length=MOST_LEVELS, fail_fast=True)
    ages: list[Age] = Field(
        default=[],
        max_length=100,
        fail_fast=True,
        description="Sessions are chosen to match these.",
    )
    timed: bool = Field(default=False, description="Think times count from arrivals, not ends.")
    ongoing: bool = Field(default=False, description="The trace ended in the midst of sessions.")
    steering: Steering = Steering()

    @model_validator(mode="after")
    def _check_totals(self) -> Self:
        if max(self.num_requests, self.num_firsts) > limits.MAX_REQUESTS:
            raise ValueError(f"It holds more than {limits.MAX_REQUESTS:,} requests.")
        if self.duration_s > limits.MAX_SECONDS:
            raise ValueError(f"The phases last more than {limits.MAX_SECONDS:g} s.")
        if self.rhythms and any(phase.rhythm >= len(self.rhythms) for phase in self.phases):
            raise ValueError("A phase names a rhythm that there is not.")
        if (self.timed or self.ongoing) and not (self.has_times and self.levels):
            raise ValueError("`timed` and `ongoing` need `rhythms` and `levels`.")
        if not self.levels and self.steering != Steering(reuse=self.steering.reuse):
            raise ValueError("This traffic has no sessions, so only its `reuse` can be steered.")
        if self.steering.width != 1 and len(self.levels) + self.steering.depth == 1:
            raise ValueError("This traffic has no sub-agents for `width`. Give `depth` too.")
        return self

    def warnings(self) -> list[str]:
        if len(self.levels) < 2 or self.num_firsts >= FEW_SESSIONS:
            return []
        return [
            f"This stand-in describes only {self.num_firsts} sessions with sub-agents. It may "
            "understate their bursts, and so the GPUs that they need: check with the original."
        ]

    @property
    def has_times(self) -> bool:
        return bool(self.rhythms)

    @property
    def num_firsts(self) -> int:
        """The requests that wait for nothing."""
        return sum(phase.requests for phase in self.phases)

    @property
    def num_requests(self) -> int:
        return sum(cell.calls for cell in self._cells()) or self.num_firsts

    def _cells(self) -> list[Cell]:
        return [cell for level in self.levels for cell in level.cells]

    @property
    def duration_s(self) -> float:
        return sum(phase.pause_s + phase.duration_s for phase in self.phases)

    @property
    def mean_output_tokens(self) -> float:
        parts: list[Any] = self._cells() or self.bands
        groups = [group for part in parts for group in part.output_tokens]
        groups += [group for cell in self._cells() for group in cell.last_output_tokens or ()]
        return sum(weight * mean for weight, mean in groups) / sum(weight for weight, _ in groups)
