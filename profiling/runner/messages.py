"""What a host and the server say to each other. Each side checks what it receives.

Any message may be lost or come twice. A heartbeat states all that its host is doing, so the server
can always put right what a lost message left.
"""

from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import Field, TypeAdapter

from profiling.costs.configuration import SETTINGS
from profiling.costs.engines import ENGINES, VLLM
from profiling.costs.formats import Count, Record

HEARTBEAT_S = 2.0
START_TASK, STOP_TASK = "dooly.start", "dooly.stop"

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Line = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]


class Message(Record):
    version: Literal[1] = 1


class Device(Record):
    """A GPU. A machine with none has one device, named CPU."""

    uuid: Line
    name: Line
    index: Annotated[int, Field(ge=0, lt=2**16)] | None = None  # As nvidia-smi counts.
    memory_bytes: Annotated[int, Field(ge=0, lt=2**62)] = 0
    warning: Line | None = None
    assignment: UUID | None = None


class Heartbeat(Message):
    kind: Literal["heartbeat"] = "heartbeat"
    host: Key
    session: Key  # New each time that the worker starts.
    name: Line
    cpu: Line
    engines: dict[Line, Line] = Field(max_length=16)
    backends: list[Line] = Field(max_length=16)
    gpus: list[Device] = Field(max_length=64)
    leaving: bool = False


class Result(Message):
    """One line of the probe's results, which the latency app checks."""

    kind: Literal["result"] = "result"
    assignment: UUID
    header: dict[str, Any]
    line: dict[str, Any]


class Log(Message):
    kind: Literal["log"] = "log"
    assignment: UUID
    number: Count
    text: str


class Ended(Message):
    kind: Literal["ended"] = "ended"
    assignment: UUID
    status: int  # The probe's exit status.
    reason: str = ""
    trace: str | None = None
    warning: Line | None = None  # Something else was using its GPU.
    run: str | None = Field(default=None, max_length=200)  # The id in its results' header.


Report = Heartbeat | Result | Log | Ended
REPORT: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="kind")])


class TraceOrder(Record, extra="allow"):
    """With the rest of a Configuration's `settings`."""

    config: dict[str, Any]
    tensor_parallel_size: Count
    dtype: str = Field(pattern=f"^({'|'.join(SETTINGS['dtype'].choices)})$")
    enforce_eager: bool
    engine: str = Field(VLLM.name, pattern=f"^({'|'.join(ENGINES)})$")


class Order(Message):
    """Work for one GPU: a plan to run, or a model to trace."""

    assignment: UUID
    session: Key
    gpu: Line
    plan: dict[str, Any] | None = None
    trace: TraceOrder | None = None
