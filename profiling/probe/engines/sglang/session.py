"""A running SGLang engine, served through its tokenizer manager."""

import asyncio
import dataclasses
import json
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from time import monotonic
from typing import Any
from unittest.mock import patch

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import GenerateReqInput, RpcReqInput, sock_recv, sock_send
from sglang.srt.server_args import ServerArgs

from profiling.probe import Json
from profiling.probe.engines.sglang.environment import VERSIONS
from profiling.probe.engines.sglang.stopwatch import run_scheduler
from profiling.probe.errors import ProbeError
from profiling.probe.serving import session
from profiling.probe.serving.marks import nothing, wrap

_DIED = "SGLang's scheduler failed; its traceback is above"
_LOOK_EVERY_S = 0.25
_PATIENCE_S = 300.0  # with no word from the engine; compiling may take minutes


def _fail_to_start(*_: Any) -> None:
    raise ProbeError(_DIED)


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)

    @staticmethod
    def init_tokenizer_manager_func(*args: Any) -> Any:
        # A child that fails sends this. SGLang's own handler kills this process too, in silence.
        signal.signal(signal.SIGQUIT, _fail_to_start)
        return Engine.init_tokenizer_manager_func(*args)

    @classmethod
    def _launch_detokenizer_subprocesses(cls, server_args: Any, **rest: Any) -> Any:
        """With no tokenizer nothing is sent to that process, whose imports slow the start."""
        if server_args.skip_tokenizer_init:
            return [], []
        return super()._launch_detokenizer_subprocesses(server_args, **rest)


def server_args(folder: str, engine_args: Json) -> Any:
    if unknown := engine_args.keys() - {field.name for field in dataclasses.fields(ServerArgs)}:
        raise ProbeError(f"SGLang has no setting {min(unknown)}")
    defaults: Json = {"load_format": "dummy", "log_level": "warning", "host": "127.0.0.1"}
    defaults["enable_multimodal"] = False  # Its processor would want the checkpoint's other files.
    if engine_args.get("max_total_tokens") and "DOOLY_GPU_LOCK" in os.environ:
        # The fraction only limits the pool, by arithmetic that a neighbour's memory upsets.
        engine_args = {**engine_args, "mem_fraction_static": 0.99}
    return ServerArgs(model_path=folder, **{**defaults, **engine_args})


class Session(session.Session):
    as_text = False  # whether replies pass through the detokenizer's process
    runs = 0

    def __init__(self, folder: str, engine_args: Json) -> None:
        super().__init__()
        self.scratch, self.has_died = tempfile.TemporaryDirectory(), False
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # or it looks for its public address
        # SGLang would choose a port now and bind it much later, so that two engines could clash.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.scratch.name}/store"}
        with patch.dict(os.environ, meeting):
            self.engine = _Engine(server_args=server_args(folder, engine_args))
        self.engine.loop.close()
        asyncio.set_event_loop(self.loop)
        self.front_end = self.engine.tokenizer_manager
        self.loop.run_until_complete(self._start_front_end())
        self.observed = self._ask("observe")
        self.vocab_size = self.front_end.model_config.vocab_size
        self.context = min(self.observed[key] for key in ("context_length", "max_total_num_tokens"))
        self._check_memory(engine_args.get("max_total_tokens"))

    async def _start_front_end(self) -> None:
        front_end, stop = self.front_end, signal.getsignal(signal.SIGTERM)
        front_end.auto_create_handle_loop()
        for number in (signal.SIGTERM, signal.SIGQUIT):
            self.loop.remove_signal_handler(number)
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGQUIT, lambda *_: setattr(self, "has_died", True))

        def submit(result: None, request: Any) -> None:
            self.submitted[request.rid] = request.rid, monotonic()

        def receive(outputs: Any) -> None:
            delivery = {"received": monotonic(), "outputs": len(outputs.rids), "seen": 0}
            self.served.deliveries.append(delivery)

        wrap(front_end, "_send_one_request", nothing, submit)
        wrap(front_end, "_handle_batch_output", receive, nothing)

    def _check_memory(self, wanted_tokens: int | None) -> None:
        """SGLang makes do with less than it was asked for, and would then be another engine."""
        tokens, page = self.observed["max_total_num_tokens"], self.observed["page_size"]
        if wanted_tokens and tokens <= wanted_tokens - page:
            raise ProbeError(f"the GPU has room for {tokens} of {wanted_tokens} max_total_tokens")
        if self.observed.pop("prefill_graphs_dropped"):
            raise ProbeError("the GPU has too little memory left for SGLang's prefill graphs")

    def _check_alive(self, last_word: float) -> None:
        if self.has_died:
            raise ProbeError(_DIED)
        if monotonic() - last_word > _PATIENCE_S:
            raise ProbeError(f"SGLang has not answered for {_PATIENCE_S:.0f} s")

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        async def while_alive() -> Any:
            task, last_word = asyncio.ensure_future(work), monotonic()
            try:
                while not (await asyncio.wait([task], timeout=_LOOK_EVERY_S))[0]:
                    if not self.front_end.rid_to_state:  # Nothing is owed between requests.
                        last_word = monotonic()
                    latest = [delivery["received"] for delivery in self.served.deliveries[-1:]]
                    self._check_alive(max([last_word, *latest]))
                return task.result()
            finally:
                task.cancel()

        return super().run(while_alive())

    def _ask(self, question: str, *arguments: Any) -> Any:
        answer = Path(self.scratch.name, "answer")
        socket, asked = self.engine.send_to_rpc, monotonic()
        given = {"question": question, "arguments": list(arguments), "answer_path": str(answer)}
        sock_send(socket, RpcReqInput(method="ask_stopwatch", parameters=given))
        while not socket.poll(_LOOK_EVERY_S * 1e3):
            self._check_alive(asked)
        if not (reply := sock_recv(socket)).success:
            raise ProbeError(f"in SGLang's scheduler: {reply.message}")
        return json.loads(answer.read_text())

    def fill_fp8_weights(self) -> None:
        self._ask("fill_fp8_weights")

    def name(self, index: int) -> str:
        """Long after a reply, the HTTP server aborts every request that begins with its name."""
        return f"{self.runs}-{index}-0"

    async def _stream(
        self, index: int, prompt: list[int], output_tokens: int
    ) -> AsyncIterator[Any]:
        name = self.name(index)
        params = {**self.sampling, "max_new_tokens": output_tokens, "ignore_eos": True}
        request = GenerateReqInput(rid=name, input_ids=prompt, sampling_params=params, stream=True)
        async for output in self.front_end.generate_request(request):
            about = output["meta_info"]
            if (end := about["finish_reason"]) and about["completion_tokens"] != output_tokens:
                why = end.get("message") or "raise context_length or the size of its pool"
                raise ProbeError(f"SGLang cut short a request of {len(prompt)} tokens: {why}")
            yield output

    def _add_tokens(self, reply: list[int], output: Any) -> None:
        reply[:] = output["output_ids"]  # All of them so far.

    def _start_stopwatch(self, time_gpu: bool, stall_ms: float) -> None:
        self._ask("start", time_gpu, stall_ms, self.as_text)
        self.runs += 1

    def _read_stopwatch(self) -> Json:
        while (log := self._ask("read")) is None:
            self.run(asyncio.sleep(0.01))
        for delivery, made in zip(self.served.deliveries, log["sends"], strict=True):
            delivery["made"] = made
        return log

    def warm_up(self) -> None:
        """Also let a batch grow and shrink, as kernels differ with its size and its alignment."""
        super().warm_up()
        shared = {"prefix_id": 0, "prefix_tokens": 16}
        sizes = [(min(17 + 5 * n, self.context // 2), 1 + n % 24) for n in range(72)]
        requests = [{"input_tokens": n, "output_tokens": m, **shared} for n, m in sizes]
        self.serve(requests[::9], 3)
        self.serve(requests, len(requests))
        # Beyond the graphs, experts have a kernel for each tiling, and for odd and even sizes.
        longer = [min(n, self.context - 16) for n in (2304, 2305, 3072, 3073, 4001)]
        self.serve([{"input_tokens": n, "output_tokens": 1} for n in longer], 1)

    def describe(self) -> Json:
        version = VERSIONS.installed()
        return {"engine": "sglang", "engine_version": version, "observed": self.observed}

    def close(self) -> None:
        self.engine.shutdown()
        self.scratch.cleanup()
