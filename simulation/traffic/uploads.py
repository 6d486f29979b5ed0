"""What a workload's `id` names. Only the database holds uploads."""

from collections.abc import Callable
from typing import Any, Protocol

from simulation.inputs import BadInput
from simulation.traffic.traffic import Traffic


class Upload(Protocol):
    name: Any
    num_requests: Any
    output_tokens: Any
    duration_s: Any  # None if it has no arrival times.
    concurrency: Any
    warnings: Any
    measured: Any

    @property
    def rate(self) -> float | None: ...

    def traffic(self) -> Traffic: ...


_finder: Callable[[int], Upload | None] | None = None


def set_finder(finder: Callable[[int], Upload | None]) -> None:
    """Setting Django up calls this."""
    global _finder
    _finder = finder


def find(key: int) -> Upload:
    if _finder is None:
        advice = "Read its file with simulation.traffic.readers.reading.read instead."
        raise BadInput(f"Uploads are in the database, which is not set up. {advice}", "workload.id")
    if upload := _finder(key):
        return upload
    raise BadInput(f"There is no workload {key}; it may be deleted.", "workload.id")
