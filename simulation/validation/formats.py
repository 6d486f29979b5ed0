"""The file that `dooly record` writes. Keys that are not named here are ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from simulation.core.costs import PHASES, UPDATE
from simulation.specs import MOST_CONFIGS
from simulation.traffic import limits

STEP_PHASES = PHASES[: UPDATE + 1]

Json = dict[str, Any]
Time = Annotated[float, Field(ge=0, le=1e10)]
Duration = Annotated[float, Field(gt=0, le=1e10)]
Index = Annotated[int, Field(ge=0, le=limits.MAX_TOKENS)]
Tokens = Annotated[int, Field(ge=1, le=limits.MAX_TOKENS)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^\PC*$")]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Request(_Part):
    input_tokens: Tokens
    output_tokens: Tokens
    arrival_s: Time
    prefix_id: Index | None = None
    prefix_tokens: Index = 0
    adapter: Index | None = None
    session_id: Index | None = None
    after: list[Index] | None = None  # requests, by their places
    think_s: limits.ThinkSeconds | None = None  # with it, `arrival_s` is measured
    cached_tokens: Index | None = None  # measured
    ttft_ms: Duration
    e2e_ms: Duration

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.e2e_ms < self.ttft_ms:
            raise ValueError("e2e_ms is less than ttft_ms.")
        if self.prefix_tokens > self.input_tokens:
            raise ValueError("prefix_tokens exceeds input_tokens.")
        return self


class Step(_Part):
    scheduled_s: float = Field(ge=-1e10, le=1e10)
    done_s: Time
    batch: list[tuple[Index, Index, Tokens]]  # request, tokens computed before, tokens scheduled
    preempted: list[Index] = []
    host_ms: dict[str, Time] | None = None  # by phase
    gpu_ms: Time | None = None  # from the step's first work on the GPU to its last

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.done_s <= self.scheduled_s:
            raise ValueError("done_s must be later than scheduled_s.")
        if self.host_ms is not None and not self.host_ms.keys() >= set(STEP_PHASES):
            raise ValueError(f"host_ms must hold {', '.join(STEP_PHASES)}.")
        return self


class Run(_Part):
    concurrency: limits.Count | None = None
    neighbours: Name | None = None  # the load that `dooly contend` was given
    requests: list[Request] = Field(min_length=1, fail_fast=True)
    steps: list[Step] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(max(each.after or [0]) >= len(self.requests) for each in self.requests):
            raise ValueError("A request is `after` an unknown request.")
        steps = [step for step in self.steps if step.batch]
        for before, step in zip(steps, steps[1:], strict=False):
            if step.scheduled_s < before.scheduled_s or step.done_s < before.done_s:
                raise ValueError(f"The step at {step.scheduled_s} s is out of order.")
        for step in steps:
            if max(step.batch)[0] >= len(self.requests):
                raise ValueError(f"The step at {step.scheduled_s} s serves an unknown request.")
        return self


class Observed(_Part):
    num_gpu_blocks: Tokens | None = None


class Host(_Part):
    add_launch_us: PositiveFloat | None = None
    matmul_launch_us: PositiveFloat | None = None


class RecordingFile(_Part):
    format: Literal["dooly-recording"] = "dooly-recording"
    version: Literal[1] = 1
    model: Name
    gpu: Name  # as the driver names it
    engine: Name
    engine_version: Name
    attention_backend: Name
    machine: str | None = None  # A name that recordings from one machine share.
    host_cpu: Name | None = None
    host: Host = Host()
    engine_args: dict[str, Any] = {}
    sampling: Name = "greedy"
    acceptance_length: float | None = None
    observed: Observed = Observed()
    runs: dict[Name, Run] = Field(min_length=1)
    shares_gpu_with: list[Self] = Field([], max_length=MOST_CONFIGS - 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for other in self.shares_gpu_with:
            is_alike = (other.gpu, other.engine) == (self.gpu, self.engine)
            if other.shares_gpu_with or other.runs.keys() != self.runs.keys() or not is_alike:
                raise ValueError("Each of shares_gpu_with needs the same gpu, engine and runs.")
        return self
