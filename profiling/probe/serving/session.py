"""A real engine with random weights, which serves workloads and notes what happened when."""

import asyncio
import gc
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from time import monotonic
from typing import Any

from profiling.probe import Json
from profiling.probe.samplers import GREEDY, SAMPLERS

_SMALLEST_TOKEN = 300  # above the usual special tokens


@dataclass
class Served:
    """One workload's times. A request has the ones that it reached."""

    requests: list[Json]
    start: float = 0.0
    steps: list[Json] = field(default_factory=list)
    # The front end's work on each step's tokens: when they were `made` and `received`, how many
    # `outputs` there were, and how many of those were `seen` by their clients, the `last` when.
    deliveries: list[Json] = field(default_factory=list)
    compiled: int = 0  # kernels that the engine is known to have compiled meanwhile


class Session(ABC):
    """The engine's front end runs in this process, and its scheduler in another."""

    vocab_size: int
    context: int  # the most tokens in a request and its reply
    sampling = SAMPLERS[GREEDY]  # of the requests that are sent from now on

    def __init__(self) -> None:
        import uvloop  # as in the engines' own servers

        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.served = Served([])
        self.rng = random.Random(0)
        # By the client's name for a request: the scheduler's name, and when it was sent there.
        self.submitted: dict[str, tuple[str, float]] = {}

    @abstractmethod
    def _stream(self, index: int, prompt: list[int], output_tokens: int) -> AsyncIterator[Any]:
        """A request that ignores the end of text. It is sent when the iteration begins."""

    def _add_tokens(self, reply: list[int], output: Any) -> None:
        """Bring a reply up to date with what its stream has just given."""
        raise NotImplementedError

    @abstractmethod
    def _start_stopwatch(self, time_gpu: bool, stall_ms: float) -> None:
        """Empty the prefix cache, and begin a new log in the scheduler's process."""

    @abstractmethod
    def _read_stopwatch(self) -> Json:
        """The `steps`, and by the scheduler's names when requests were `received` and `queued`."""

    @abstractmethod
    def describe(self) -> Json:
        """A recording's `engine` and `engine_version`, and what the engine chose as `observed`."""

    @abstractmethod
    def close(self) -> None: ...

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self.loop.run_until_complete(work)

    def _prompts(self, requests: list[Json]) -> list[list[int]]:
        """Of a later turn, only what follows the reply before it."""
        tokens, said = range(_SMALLEST_TOKEN, self.vocab_size), dict[Any, int]()
        prefixes: dict[Any, list[int]] = {}
        prompts = []
        for index, request in enumerate(requests):
            history = said.get(request.get("session_id"), 0)
            if "session_id" in request:
                said[request["session_id"]] = request["input_tokens"] + request["output_tokens"]
            shared = 0 if history else request.get("prefix_tokens", 0)
            prefix = prefixes.setdefault(request.get("prefix_id"), [])
            prefix += self.rng.choices(tokens, k=max(shared - len(prefix), 0))
            own = self.rng.choices(tokens, k=request["input_tokens"] - shared - history)
            if own:  # A cache that matches single tokens would find a few alike by chance.
                own[0] = tokens[index % len(tokens)]
            prompts.append(prefix[:shared] + own)
        return prompts

    async def _send(self, index: int, prompt: list[int], reply: list[int] | None = None) -> None:
        request = self.served.requests[index]
        stream = self._stream(index, prompt, request["output_tokens"])
        request["sent"] = monotonic()
        async for output in stream:
            delivery = self.served.deliveries[-1]
            request["finished"] = delivery["last"] = monotonic()
            request.setdefault("first_token", delivery["last"])
            delivery["seen"] += 1
            if reply is not None:
                self._add_tokens(reply, output)

    async def _send_graph(self, indices: list[int], prompts: list[list[int]], timed: bool) -> None:
        """A session's turns, or calls that wait for each other."""
        requests = self.served.requests
        if "graph" not in requests[indices[0]]:
            return await self._send(indices[0], prompts[indices[0]])
        calls: dict[int, asyncio.Task[list[int]]] = {}

        async def call(index: int, before: int | None) -> list[int]:
            """Returns its prompt and reply."""
            request, reply = requests[index], list[int]()
            prompt = ([] if before is None else await calls[before]) + prompts[index]
            for other in request.get("after", ()):
                await calls[other]
            early_s = self.served.start + request["arrival_s"] - monotonic() if timed else 0
            await asyncio.sleep(max(early_s, request.get("think_s", 0)))
            await self._send(index, prompt, reply)
            return prompt + reply

        latest: dict[Any, int] = {}
        for index in indices:
            session = requests[index].get("session_id", -1 - index)
            calls[index] = asyncio.create_task(call(index, latest.get(session)))
            latest[session] = index
        await asyncio.gather(*calls.values())

    async def _send_all(self, prompts: list[list[int]], concurrency: int | None) -> None:
        requests = self.served.requests
        graphs = groupby(range(len(prompts)), lambda n: requests[n].get("graph", -1 - n))
        waiting = iter([list(indices) for _, indices in graphs])

        async def client() -> None:
            for indices in waiting:
                await self._send_graph(indices, prompts, timed=False)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(concurrency or 0):
                    tasks.create_task(client())
                for indices in () if concurrency else waiting:
                    arrival_s = min(requests[index]["arrival_s"] for index in indices)
                    if (wait := self.served.start + arrival_s - monotonic()) > 0:
                        await asyncio.sleep(wait)
                    tasks.create_task(self._send_graph(indices, prompts, timed=True))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @contextmanager
    def watching(self, requests: list[Json], time_gpu: bool, stall_ms: float) -> Iterator[Served]:
        """Note what happens inside the block, which starts with an empty prefix cache."""
        self._start_stopwatch(time_gpu, stall_ms)
        gc.freeze()  # As a server does, or a full collection stops the clients for half a second.
        self.submitted.clear()
        served = self.served = Served([dict(request) for request in requests], monotonic())
        yield served
        self.run(asyncio.sleep(0.02 + stall_ms / 500))  # the last step's end
        log = self._read_stopwatch()
        served.steps, served.compiled = log["steps"], log.get("compiled", 0)
        indices = {}
        for name, (inner, submitted) in self.submitted.items():
            # A request's name is its index, or has that in the middle: cmpl-7-0.
            index = indices[inner] = int(name.split("-")[1] if "-" in name else name)
            times = {key: log[key][inner] for key in ("received", "queued") if inner in log[key]}
            served.requests[index].update(times, submitted=submitted)
        for step in served.steps:
            step["batch"] = [[indices[name], *rest] for name, *rest in step["batch"]]
            for key in step.keys() & {"preempted", "received"}:
                step[key] = [indices[name] for name in step[key]]

    def serve(
        self,
        requests: list[Json],
        concurrency: int | None = None,
        time_gpu: bool = False,
        stall_ms: float = 0.0,
        ready: Callable[[], None] = lambda: None,
    ) -> Served:
        """Serve requests as the API describes them, in order of arrival, once `ready` returns."""
        prompts = self._prompts(requests)
        with self.watching(requests, time_gpu, stall_ms) as served:
            ready()
            served.start = monotonic()
            self.run(self._send_all(prompts, concurrency))
        return served

    def warm_up(self) -> None:
        """Run each kind of step once, so that no kernel compiles during a recorded run."""
        longest = min(self.context - 8, 4000)
        alone = ([size] for size in (longest, 40, 800, 1100, 1504, 1701, 2304, 2701))
        for sizes in (*alone, [300, 700, 33], [17] * 40, [longest] * 5):
            sizes = [min(size, longest) for size in sizes]
            self.serve([{"arrival_s": 0, "input_tokens": n, "output_tokens": 4} for n in sizes])
