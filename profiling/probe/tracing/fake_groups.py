"""Lets one process play rank 0 of a tensor-parallel group whose other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def rank_zero(parallel_state: Any, world_size: int, **stand_ins: Any) -> Iterator[None]:
    """`stand_ins` replace parts of the engine's `parallel_state` while it makes its groups."""
    new_group = dist.new_group

    def fake_group(ranks: list[int], **_: Any) -> Any:
        return new_group(ranks, backend="fake")

    try:
        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
        with (
            patch.object(dist, "new_group", fake_group),
            patch.multiple(parallel_state, **stand_ins),
        ):
            parallel_state.init_distributed_environment(world_size, 0, "unused", 0, "fake")
            parallel_state.initialize_model_parallel(world_size, backend="fake")
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
