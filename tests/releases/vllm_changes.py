"""Where later releases of vLLM differ from the one that the simulator models.

The comparison undoes each change of policy and then requires the same batches, which shows that
the list is whole. `test_vllm_changes.py` shows that each entry is real.
"""

import importlib.metadata
import json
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
    windows: dict = field(default_factory=dict)  # by model: the old window, and the new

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
NO_STATE_MODES = Change(
    "0.35.0", "recurrent layers cache their states by a new policy, which is not compared"
)
CHANGES = (
    LONE_PROMPT,
    FEWER_WINDOWS,
    NO_STATE_MODES,
    Change("0.35.0", "block_size is 64 by default", defaults={"block_size": 64}),
    Change(
        "0.35.0",
        "by default the KV cache takes all the memory that is left, and not 92% of the GPU's",
        defaults={"gpu_memory_utilization": None},
    ),
    Change(
        "0.35.0",
        "the sliding window of Command R7B is one token longer",
        windows={"CohereLabs/c4ai-command-r7b-12-2024": (4096, 4097)},
    ),
)


def as_expected(model, trace):
    """A model's shipped trace, with the windows that the installed release should give it."""
    text = json.dumps(trace)
    for change in CHANGES:
        if model in change.windows and change.applies():
            old, new = change.windows[model]
            text = text.replace(f'"window": {old}', f'"window": {new}')
    return json.loads(text)


@contextmanager
def undone():
    """Inside, the installed release should schedule as the modelled one does."""
    with ExitStack() as stack:
        for change in CHANGES:
            if change.applies():
                stack.enter_context(change.undone())
        yield
