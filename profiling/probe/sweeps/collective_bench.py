"""Measures a collective, on one rank. Every rank must make the same calls in the same order.

So each time that decides what to do next is first agreed between them.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Protocol

import torch
import torch.distributed as dist

from profiling.probe import Json
from profiling.probe.errors import ProbeError
from profiling.probe.results import Sweep
from profiling.probe.sweeps import curves, timing
from profiling.probe.sweeps.bench import Bench

Run = Callable[[], torch.Tensor]

_SAMPLES = 5
_SAMPLE_MS = 0.7
_MOST_IN_GRAPH = 32
_MOST_IN_STREAM = 8  # all samples' kernels must fit in the GPU's queue at once
_HEAD_START_MS = 2.0  # more than the ranks differ by when they leave a barrier


class Communicator(Protocol):
    """An engine's tensor-parallel group, as one rank sees it."""

    rank: int
    world_size: int
    device: torch.device
    cpu_group: dist.ProcessGroup
    graphed_tokens: int  # the engine runs a step of up to this many in CUDA graphs

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Along the last dimension."""

    def capturing(self) -> AbstractContextManager[torch.cuda.Stream]:
        """Surrounds the capture of a graph, and gives the stream for it."""


class CollectiveBench(Bench):
    """Keep it until the ranks end: the others map a buffer that a graph has used."""

    def __init__(self, task: Json, group: Communicator) -> None:
        super().__init__(task)
        signature, self.group = task["signature"], group
        self.op, self.axis = signature["op"], signature["axis"]
        if self.op not in ("all_reduce", "all_gather"):
            raise ProbeError(f"the probe cannot measure a {self.op}")
        self.exchange = getattr(group, self.op)
        self.limit = task["limits"][self.axis]
        self.on_gpu = group.device.type == "cuda"
        shape, dtype = (self.limit, signature["dims"]["width"]), signature["attrs"]["dtype"]
        self.buffer = torch.zeros(shape, dtype=getattr(torch, dtype), device=group.device)

    def warm_up(self) -> list[str]:
        def names(size: int) -> list[str]:
            return timing.kernel_names(lambda _: self.exchange(self.buffer[:size]))

        return names(1) + names(self.limit)

    def sweep(self) -> Sweep:
        points = curves.sweep(self.measure, self.limit, self.covered.get(self.axis, 0))
        listed = [{"at": {self.axis: size}, **point} for size, point in points.items()]
        return Sweep(listed, {self.axis: self.limit})

    def measure(self, size: int) -> Json:
        sent = self.buffer[:size]
        run, repeats = self.in_stream(sent, 1), 1
        self.check(run, sent)  # A first call may also set up connections, which no graph can.
        if self.on_gpu:
            # The head runs outside the graphs, and so does a large step.
            graphed = self.axis == "tokens" and size <= self.group.graphed_tokens
            most = _MOST_IN_GRAPH if graphed else _MOST_IN_STREAM
            repeats = max(1, min(most, round(_SAMPLE_MS / self.samples_ms(run, 1)[0])))
            run = (self.in_graph if graphed else self.in_stream)(sent, repeats)
            self.check(run, sent)
        return timing.summarize([ms / repeats for ms in self.samples_ms(run, _SAMPLES)])

    def in_stream(self, sent: torch.Tensor, repeats: int) -> Run:
        def run() -> torch.Tensor:
            for _ in range(repeats):
                received: torch.Tensor = self.exchange(sent)
            return received

        return run

    def in_graph(self, sent: torch.Tensor, repeats: int) -> Run:
        graph = torch.cuda.CUDAGraph()
        with self.group.capturing() as stream, torch.cuda.graph(graph, stream=stream):
            received = self.in_stream(sent, repeats)()

        def run() -> torch.Tensor:
            graph.replay()
            return received

        return run

    def check(self, run: Run, sent: torch.Tensor) -> None:
        """An exchange that did nothing would seem very fast."""
        sent.fill_(self.group.rank + 1)
        received = run()
        everyones = torch.arange(1, self.group.world_size + 1, device=sent.device)
        gathers = self.op == "all_gather"
        row = everyones.repeat_interleave(sent.shape[1]) if gathers else everyones.sum()
        columns = sent.shape[1] * (self.group.world_size if gathers else 1)
        if received.shape != (len(sent), columns) or not (received == row.to(sent.dtype)).all():
            raise ProbeError(f"{self.op} gave a wrong result for {len(sent)} {self.axis}")

    def samples_ms(self, run: Run, count: int) -> list[float]:
        """The slowest rank's times. An untimed run goes first, to bring the ranks into step."""
        times = self.gpu_ms(run, count) if self.on_gpu else self.cpu_ms(run, count)
        slowest = torch.tensor(times, dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group=self.group.cpu_group)
        return list(slowest.tolist())

    def gpu_ms(self, run: Run, count: int) -> list[float]:
        start = time.perf_counter()
        run()
        launch_ms = (time.perf_counter() - start) * 1e3
        torch.cuda.synchronize()
        dist.barrier(self.group.cpu_group)
        timing.stall(_HEAD_START_MS + 2 * (count + 1) * launch_ms)
        marks = []
        for _ in range(count + 1):
            run()
            marks.append(timing.now_on_gpu())
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(marks)]

    def cpu_ms(self, run: Run, count: int) -> list[float]:
        marks = []
        for _ in range(count + 1):
            run()
            marks.append(time.perf_counter())
        return [(end - start) * 1e3 for start, end in pairwise(marks)]
