"""A process group in which this process is rank 0 and the other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def making_fake_groups(world_size: int) -> Iterator[None]:
    """Start that group. Those made inside are fake too, and the engine destroys them all."""
    new_group = dist.new_group

    def fake_group(ranks: list[int], **_: Any) -> Any:
        return new_group(ranks, backend="fake")

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    with patch.object(dist, "new_group", fake_group):
        yield
