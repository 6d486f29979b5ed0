"""Where later releases of vLLM differ from the one that the simulator models.

The comparison undoes each change of policy and then requires the same batches, which shows that
the list is whole. `test_vllm_changes.py` shows that each entry is real.
"""

import importlib.metadata
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from packaging.version import Version


@dataclass(frozen=True)
class Change:
    seen_in: str
    what: str
    undone: Callable = ExitStack
    defaults: dict = field(default_factory=dict)  # of `vllm serve`

    def applies(self, version=None):
        return Version(version or importlib.metadata.version("vllm")) >= Version(self.seen_in)


def _never_alone():
    from simulation.vllm_scheduler import VllmScheduler

    def in_company(self, batch, schedule=VllmScheduler.schedule):
        def once():  # vLLM asks first, and then the driver, which is told the truth
            del self._scheduler.get_request_counts
            return 2, 0

        self._scheduler.get_request_counts = once
        schedule(self, batch)

    return patch.object(VllmScheduler, "schedule", in_company)


def _every_window_cached():
    from simulation import vllm_scheduler

    def dense(*arguments, make=vllm_scheduler._cache_config):
        config = make(*arguments)
        config.prefix_cache_retention_interval = None
        return config

    return patch.object(vllm_scheduler, "_cache_config", dense)


LONE_PROMPT = Change(
    "0.35.0",
    "long_prefill_token_threshold does not cap a request that is alone in the engine",
    _never_alone,
)
FEWER_WINDOWS = Change(
    "0.35.0",
    "sliding-window layers cache a prefix only at some points, so the hits differ",
    _every_window_cached,
)
CHANGES = (
    LONE_PROMPT,
    FEWER_WINDOWS,
    Change("0.35.0", "block_size is 64 by default", defaults={"block_size": 64}),
    Change(
        "0.35.0",
        "by default the KV cache takes all the memory that is left, and not 92% of the GPU's",
        defaults={"gpu_memory_utilization": None},
    ),
)


@contextmanager
def undone():
    """Inside, the installed release should schedule as the modelled one does."""
    with ExitStack() as stack:
        for change in CHANGES:
            if change.applies():
                stack.enter_context(change.undone())
        yield
