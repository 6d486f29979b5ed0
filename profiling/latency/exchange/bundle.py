"""The format of a bundle: one JSON document, packed with xz. Reading one needs no Django."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AwareDatetime, Field

from profiling.latency import formats
from profiling.latency.errors import BadData
from profiling.latency.files import read_text
from profiling.latency.formats import Amount, Length, Milliseconds, Name, Record

FORMAT = "dooly-bundle"


class Model(Record):
    name: Name
    config: dict[str, Any]
    generation_config: dict[str, Any] = {}
    weight_format: Annotated[str, Field(max_length=20)] = ""
    default_dtype: formats.Text
    other_default_dtypes: dict[Name, Name] = {}
    traces: list[formats.TraceRecord] = Field(min_length=1)


class Sweep(formats.Measured):
    excluded: list[Length] = []  # Places in `points`.


class Run(formats.Header):
    retired: bool = False
    sweeps: list[Sweep]


class Change(Record):
    id: UUID
    when: AwareDatetime
    who: Name
    action: Literal["exclude", "restore", "retire", "reinstate", "measure"]
    what: str
    why: str
    targets: list[str]
    signatures: list[str]


class CostPoint(Record):
    at: dict[str, Any]
    median_ms: Milliseconds
    mean_ms: Amount | None = None
    samples: Length | None = None


class Cost(formats.Subject):
    """The points that stand for a signature on a GPU, whether measured there or not."""

    source: Literal["measured", "imported", "estimated"]
    points: list[CostPoint] = Field(min_length=1)
    limits: dict[str, Length]
    facts: dict[str, Any]


class Call(Record):
    cost: Length  # A place in `costs`.
    stage: str
    calls: formats.Count


class Configuration(Record):
    settings: dict[str, Any]  # The fields of a Configuration.
    operations: list[Call]
    engine_version: formats.Text = ""
    host_cpu: str = ""  # Whose host costs it has.


class Bundle(Record):
    format: str = FORMAT
    version: int = formats.FORMAT_VERSION
    created: datetime
    gpus: list[dict[str, Any]]
    models: list[Model]
    runs: list[Run]
    history: list[Change]
    # Worked out from the above, for readers that have no database. An import leaves them.
    costs: list[Cost]
    configurations: list[Configuration]


def read(path: Path) -> Bundle:
    text = read_text(path)
    try:
        return formats.parse_versioned(Bundle, FORMAT, json.loads(text))
    except BadData as error:
        raise BadData(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BadData(f"{path}: not valid JSON ({error})") from None
