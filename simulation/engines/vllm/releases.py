"""How each release of vLLM differs from the one whose rules are simulated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Release:
    version: str
    validated: bool = False  # Predictions have been scored against runs of it.
    # Its own, where they are not those of EngineArgs. A launch command spells these settings out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    unmodelled: str = ""  # The greatest of its changes that the simulator does not follow.


MODELLED = Release("0.26.0", validated=True)
RELEASES = (
    MODELLED,
    Release(
        "0.35.0",
        defaults={"block_size": 64, "gpu_memory_utilization": None},
        unmodelled="how sliding-window layers share a prefix",
    ),
)


def release_of(version: str) -> Release:
    """One with no record is taken to be like the newest that was not validated."""
    unknown = next(each for each in reversed(RELEASES) if not each.validated)
    return next((each for each in RELEASES if each.version == version), unknown)
