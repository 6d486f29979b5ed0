"""One rank of vLLM's tensor-parallel group, with the communicator that serving would have."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from profiling.probe.engines.vllm import environment


class Communicator:
    """On GPUs vLLM picks its own all-reduce or NCCL by the size. Without any, it uses Gloo."""

    graphed_tokens = 512

    def __init__(self, rank: int, world_size: int, init_method: str) -> None:
        environment.set_variables()  # Not `prepare`: a rank with no GPU must not claim one.
        from vllm.distributed import parallel_state

        on_gpu = torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(rank)
        backend = "nccl" if on_gpu else "gloo"
        parallel_state.init_distributed_environment(world_size, rank, init_method, rank, backend)
        # Only a group of this name gets the custom all-reduce.
        self.group = parallel_state.init_model_parallel_group(
            [list(range(world_size))], rank, backend, group_name="tp"
        )
        self.rank, self.world_size = rank, world_size
        self.device, self.cpu_group = self.group.device, self.group.cpu_group

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.group.all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.group.all_gather(tensor, dim=-1)

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.Stream]:
        """On leaving, the custom all-reduce tells the other ranks of the graph's inputs."""
        with self.group.graph_capture() as capture:
            yield capture.stream
