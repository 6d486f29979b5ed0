"""Measures what an engine's HTTP server and a tokenizer add to its front end."""

import asyncio
import json
import random
import socket
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import uvicorn
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from profiling.probe import Json
from profiling.probe.configs import SMALL_VOCABULARY
from profiling.probe.serving.host_points import Sample, delivery_samples, request_samples
from profiling.probe.serving.session import Served, Session

_ENGLISH = " ".join(" ".join(topics.values()).split())  # Python's own help text
_STEP_MS = 15.0  # long enough for the server to send one step's tokens before the next's come


def write_tokenizer(folder: str) -> None:
    """A byte-level BPE tokenizer, the kind that most models use, trained on the spot."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([_ENGLISH], SMALL_VOCABULARY, 1, False, ["<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(folder)


class HttpBench(ABC):
    parts_at = "received"  # the last mark of a delivery that text and token ids both pass

    def __init__(self, session: Session, tokenizer: Any) -> None:
        self.session, self.tokenizer = session, tokenizer
        self.text_tokens = tokenizer.encode(_ENGLISH)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        session.run(self._start(listener))

    @abstractmethod
    async def _app(self) -> Any:
        """The engine's own ASGI application, serving the session's engine as `model`."""

    def _naming(self, index: int) -> Json:
        """What names a request in its body, for a server that ignores X-Request-Id."""
        return {}

    async def _start(self, listener: socket.socket) -> None:
        config = uvicorn.Config(await self._app(), log_level="warning", lifespan="off")
        server = uvicorn.Server(config)
        config.load()
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])  # `serve` would also take over the signals

    async def _run_client(self, requests: list[Json], concurrency: int) -> list[Json]:
        """The client has a process of its own, so that its work is not counted as the server's."""
        rng = random.Random(0)

        def body(request: Json) -> Json:
            start = rng.randrange(len(self.text_tokens) - request["input_tokens"])
            text = self.tokenizer.decode(self.text_tokens[start:][: request["input_tokens"]])
            fixed = {"model": "model", "stream": True, "temperature": 0, "ignore_eos": True}
            return {"prompt": text, "max_tokens": request["output_tokens"], **fixed}

        bodies = json.dumps([body(each) | self._naming(n) for n, each in enumerate(requests)])
        client = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "profiling.probe.serving.http_client"),
            *(str(self.port), str(concurrency)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        return json.loads((await client.communicate(bodies.encode()))[0])

    def _serve(self, requests: list[Json], concurrency: int, stall_ms: float = 0.0) -> Served:
        with self.session.watching(requests, bool(stall_ms), stall_ms) as served:
            times = self.session.run(self._run_client(requests, concurrency))
        for request, own in zip(served.requests, times, strict=True):
            request.update(own)
        return served

    def warm_up(self) -> None:
        self._serve([{"input_tokens": 100, "output_tokens": 4}] * 8, 4)

    def incoming(self) -> Iterator[Sample]:
        """From the client's call until the request is submitted, less the submitting itself."""
        longest = self.session.context * 3 // 4
        sizes = [longest // 200, longest // 24, longest // 6, longest // 2, longest]
        requests = [{"input_tokens": size, "output_tokens": 1} for size in sizes * 5]
        runs = self._serve(requests, 1), self.session.serve(requests, 1)
        over_http, direct = (request_samples("sent", "submitted", [run]) for run in runs)
        for (at, ms), (_, own_ms) in zip(over_http, direct, strict=True):
            yield at, ms - own_ms

    def outgoing(self) -> Iterator[Sample]:
        """Until the last client has read a step's token, less the time that takes without HTTP."""
        mark = self.parts_at
        for n in (1, 8, 32, 64):
            requests = [{"input_tokens": 16, "output_tokens": 20}] * n
            direct = self.session.serve(requests, n, True, _STEP_MS)
            own = [ms for _, ms in delivery_samples(mark, "last", [direct])]
            served = self._serve(requests, n, _STEP_MS)
            reads = sorted(time for request in served.requests for time in request["reads"])
            starts = [delivery for delivery in served.deliveries if delivery["outputs"]]
            for delivery, following in pairwise(starts):
                inside = [t for t in reads if delivery[mark] < t < following[mark]]
                if own and inside and delivery["outputs"] == n:
                    ms = (inside[-1] - delivery[mark]) * 1e3
                    yield {"requests": n}, ms - statistics.median(own)
