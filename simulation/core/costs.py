"""What a step costs, as tables that the compiled loop can read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MODES = ("full", "piecewise", "none")
FULL, PIECEWISE, NO_GRAPH = range(len(MODES))

PHASES = (
    *("schedule", "prepare", "plan", "launch", "sample", "update"),  # engine core, per step
    *("submit", "admit", "http_in"),  # front end, per request; read from the row of mode "none"
    *("deliver", "emit", "http_out"),  # front end, per step that sampled a token
)
SCHEDULE, PREPARE, PLAN, LAUNCH, SAMPLE, UPDATE = range(6)
SUBMIT, ADMIT, HTTP_IN, DELIVER, EMIT, HTTP_OUT = range(6, len(PHASES))

FEATURES = ("constant", "requests", "tokens", "new_requests", "new_tokens")
CONSTANT, REQUESTS, TOKENS, NEW_REQUESTS, NEW_TOKENS = range(len(FEATURES))

HOST_SHAPE = (len(PHASES), len(MODES), len(FEATURES))


@dataclass(frozen=True, kw_only=True, eq=False)
class SustainedLoad:
    """How a GPU slows down while steps that are bound by arithmetic follow one another."""

    arithmetic_ms_per_token: float  # the body's FLOPs at the GPU's peak rate
    stages_ms: tuple[float, ...]  # how long the load has lasted when each stage begins
    ratios: NDArray[np.float64]  # on the body's time; [padded tokens, stage]
    recovery_ms: float  # the rest after which the last stage has become the first again

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratios", np.array(self.ratios, np.float64, order="C"))
        stages = self.stages_ms
        if len(stages) < 2 or stages[0] != 0 or not (np.diff(stages) > 0).all():
            raise ValueError("stages_ms must rise from 0.")
        if self.ratios.shape[1:] != (len(stages),) or not np.isfinite(self.ratios).all():
            raise ValueError("ratios needs a finite column for each of stages_ms.")
        if not self.recovery_ms > 0:
            raise ValueError("recovery_ms must be above 0.")


@dataclass(frozen=True, kw_only=True, eq=False)
class StepCosts:
    """The costs of one configuration, each already multiplied by its number of calls.

    Attention is the exception: row i of `attention_params` describes one layer, and
    `attention_calls[i]` layers share it.
    """

    body_ms: NDArray[np.float64]  # by padded tokens, from 0 to max_num_batched_tokens
    head_ms: NDArray[np.float64]  # by requests plus draft tokens, from 0 to max_num_seqs or more
    attention_params: NDArray[np.float64]  # [signature, PARAMS_SIZE]
    attention_calls: NDArray[np.float64]  # [signature]
    host_ms: NDArray[np.float64]  # [phase, mode, feature]; the HTTP phases are 0 without HTTP
    waits_for_gpu: bool = False  # planning attention blocks until the GPU is idle
    sustained_load: SustainedLoad | None = None  # None: the GPU keeps the pace of its sweeps
    prefill_waits_for_gpu: bool = False  # it does so in every step but those of a full graph

    def __post_init__(self) -> None:
        for name in ("body_ms", "head_ms", "attention_params", "attention_calls", "host_ms"):
            table = np.array(getattr(self, name), np.float64, order="C")
            object.__setattr__(self, name, table)
            if name != "attention_params" and not (np.isfinite(table) & (table >= 0)).all():
                raise ValueError(f"{name} must be finite and not negative.")
        if self.host_ms.shape != HOST_SHAPE:
            raise ValueError(f"host_ms must have shape {HOST_SHAPE}, not {self.host_ms.shape}.")
        if self.attention_params.shape[:-1] != self.attention_calls.shape:
            raise ValueError("attention_params needs one row for each of attention_calls.")
        if self.sustained_load and len(self.sustained_load.ratios) != len(self.body_ms):
            raise ValueError("sustained_load.ratios needs a row for each of body_ms.")

    def check_covers(self, max_tokens: int, max_requests: int) -> None:
        """Refuse tables that end before the largest step."""
        if len(self.body_ms) <= max_tokens:
            raise ValueError(f"body_ms must reach {max_tokens} tokens.")
        if len(self.head_ms) <= max_requests:
            raise ValueError(f"head_ms must reach {max_requests} requests.")
