"""Lets one process play rank 0 of a tensor-parallel group whose other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from vllm.distributed import parallel_state

from profiling.probe.tracing.fake_groups import making_fake_groups


@contextmanager
def rank_zero(world_size: int) -> Iterator[None]:
    def unconnected(ranks: Any, local_rank: int, backend: str, **options: Any) -> Any:
        name = options.get("group_name")
        return parallel_state.GroupCoordinator(ranks, local_rank, backend, False, group_name=name)

    try:
        with (
            making_fake_groups(world_size),
            patch.object(parallel_state, "_node_count", lambda _: 1),
            patch.object(parallel_state, "init_model_parallel_group", unconnected),
        ):
            parallel_state.init_distributed_environment(world_size, 0, "unused", 0, "fake")
            parallel_state.initialize_model_parallel(world_size, backend="fake")
        # Collectives are signatures of their own, so inside a timed module they cost nothing.
        with patch.object(parallel_state.GroupCoordinator, "_all_reduce_out_place", lambda _, x: x):
            yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
