"""Notes when each phase of each step begins and ends, inside SGLang's scheduler process.

SGLang spawns `run_scheduler` in place of its own entry point. The front end reaches the stopwatch
by SGLang's remote calls, which return nothing, so the answer is left in a file.
"""

import gc
import json
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper

from profiling.probe import Json
from profiling.probe.engines.sglang.observed import observe
from profiling.probe.serving.marks import StepLog, gpu_ms, nothing, wrap
from profiling.probe.sweeps.weights import fill_fp8


class _Log(StepLog):
    """`sample` and `update` last until the next phase begins, so no time is left uncounted."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.reset(False, 0.0)
        runner, results = scheduler.tp_worker.model_runner, type(scheduler.batch_result_processor)
        wrap(type(scheduler.request_receiver), "recv_requests", self.begin_turn, nothing)
        wrap(scheduler, "_add_request_to_queue", nothing, self.queue)
        wrap(scheduler, "get_next_batch_to_run", self.end_receiving, nothing)
        wrap(scheduler, "run_batch", self.begin_step, self.end_launching)
        wrap(runner, "forward", self.mark("forward"), self.mark("launched"))
        for planner in ("init_forward_metadata", "init_forward_metadata_out_graph"):
            wrap(runner.attn_backend, planner, self.begin_plan, self.mark("launch"))
        wrap(runner, "sample", nothing, self.mark("picked"))
        for kind in ("prefill", "decode"):
            wrap(results, f"process_batch_result_{kind}", self.begin_update, nothing)
        wrap(scheduler.ipc_channels.send_to_detokenizer, "send_output", nothing, self.send)
        self.count_compiles()
        self.row = 0  # The tokens of one that verifies.
        if not scheduler.spec_algorithm.is_none():
            self._watch_drafts(scheduler.draft_worker)

    def _watch_drafts(self, worker: Any) -> None:
        from sglang.srt.speculative import eagle_worker_common, ngram_worker

        self.row = self.scheduler.server_args.speculative_num_draft_tokens
        if self.scheduler.spec_algorithm.is_ngram():
            self.count_as_speculating(ngram_worker, "eagle_sample")
            self.count_as_speculating(
                worker, "_prepare_for_speculative_decoding", "_update_ngram_corpus"
            )
        else:
            self.count_as_speculating(eagle_worker_common, "eagle_sample")
            passes = "draft", "_draft_extend_for_prefill", "_draft_extend_for_decode"
            self.count_as_speculating(worker.draft_worker, *passes)

    def reset(self, time_gpu: bool, stall_ms: float) -> None:
        super().reset(time_gpu, stall_ms)
        self.turn, self.was_idle = monotonic(), False
        self.open: tuple[Json, str] | None = None  # a step, and the mark that it waits for
        self.in_flight: deque[Json] = deque()
        self.arrived: list[str] = []  # in this turn
        self.receiving_s = 0.0  # in this turn
        self.since_last_step: Json = {"received": [], "preempted": []}
        self.receipt_s: dict[str, float] = {}
        self.lengths: dict[str, int] = {}
        self.sends: list[float] = []

    def _close_phase(self) -> float:
        now = monotonic()
        if self.open:
            step, name = self.open
            step[name], self.open = now, None
        return now

    def _on_forward_stream(self) -> AbstractContextManager[Any]:
        if self.time_gpu and self.scheduler.enable_overlap:
            return torch.cuda.stream(self.scheduler.forward_stream)
        return nullcontext()

    def begin_turn(self, *_: Any) -> None:
        self.was_idle = self.open is None
        self.turn = self._close_phase()

    def queue(self, result: Any, request: Any, *_: Any) -> None:
        name = request.rid
        if name in self.queued:
            self.since_last_step["preempted"].append(name)
            return
        self.queued[name], self.lengths[name] = monotonic(), len(request.origin_input_ids)
        self.arrived.append(name)
        if self.was_idle:  # A busy scheduler looks only between steps, which is not a delay's part.
            self.received[name] = self.turn

    def end_receiving(self, *_: Any) -> None:
        self.receiving_s = monotonic() - self.turn if self.arrived else 0.0
        if self.arrived:
            self.receipt_s |= dict.fromkeys(self.arrived, self.receiving_s / len(self.arrived))
            self.since_last_step["received"] += self.arrived
            self.arrived = []

    def begin_step(self, batch: Any, *_: Any) -> None:
        step = self.step = self.since_last_step
        self.since_last_step = {"received": [], "preempted": []}
        step.update(schedule=self.turn, receiving_s=self.receiving_s, events={})
        step["prefill"] = batch.forward_mode.is_extend()
        step["names"] = [request.rid for request in batch.reqs]
        if step["prefill"]:
            step["sizes"] = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
        elif self.row:
            step["sizes"] = [(request.kv_committed_len, self.row) for request in batch.reqs]
            step["drafts"] = (self.row - 1) * len(batch.reqs)
        else:
            step["lengths"] = batch.seq_lens_cpu.tolist()
        self.steps.append(step)
        self.in_flight.append(step)
        with self._on_forward_stream():
            self.hold_up_gpu()
            self.note("prepare")

    def begin_plan(self, *_: Any) -> None:
        if "plan" not in self.step:  # One of the planners may call the other.
            self.note("plan")

    def end_launching(self, result: Any, *_: Any) -> None:
        self.step["in_graph"] = result.can_run_cuda_graph
        with self._on_forward_stream():
            self.note("sampled")
        self.open = self.step, "sampled"

    def begin_update(self, processor: Any, batch: Any, result: Any) -> None:
        self._close_phase()
        # SGLang's own first act is this wait. Without overlap, all runs on the one stream.
        done = result.copy_done
        (self.scheduler.schedule_stream if done is None else done).synchronize()
        step = self.in_flight.popleft()
        step["update"], self.open = monotonic(), (step, "updated")
        if "drafts" in step:
            step["yields"] = result.accept_lens.tolist()

    def send(self, *_: Any) -> None:
        self.sends.append(monotonic())

    def read(self) -> Json:
        if self.time_gpu:
            torch.cuda.synchronize()
        admitted: set[str] = set()
        steps = [self._describe(dict(step), admitted) for step in self.steps]
        return {"steps": steps, "sends": self.sends, **self.noted()}

    def _describe(self, step: Json, admitted: set[str]) -> Json:
        """A step as plain data. Receiving a request is charged to the step that admits it."""
        names, events = step.pop("names"), step.pop("events")
        sizes = step.pop("sizes", None) or [(length - 1, 1) for length in step.pop("lengths")]
        admitted.difference_update(step["preempted"])
        new = [name for name in names if name not in admitted] if step["prefill"] else []
        admitted.update(new)
        receipts_s = sum(self.receipt_s.pop(name, 0.0) for name in new)
        for marks in filter(None, (step, events)):
            for name in ("plan", "launch"):  # for a backend that plans in some other method
                marks.setdefault(name, marks["forward"])
        graph = "piecewise" if step["prefill"] else "full"
        return {
            **step,
            "loop": step["schedule"] + step["receiving_s"] - receipts_s,
            "mode": graph if step["in_graph"] else "none",
            "batch": [[name, *size] for name, size in zip(names, sizes, strict=True)],
            "new_requests": len(new),
            "new_tokens": sum(self.lengths[name] for name in new),
            "gpu_ms": gpu_ms(events),
        }


class Stopwatch:
    """What the front end may ask of the scheduler. Between runs, the scheduler sleeps."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.log = scheduler, _Log(scheduler)
        channels = scheduler.ipc_channels
        self.own_sleeper = scheduler.idle_sleeper
        self.to_detokenizer = channels.send_to_detokenizer.socket
        sockets = [channels.recv_from_tokenizer, channels.recv_from_rpc]
        self.sleeper = IdleSleeper(sockets) if self.to_detokenizer else None  # first rank only

    def start(self, time_gpu: bool, stall_ms: float, as_text: bool) -> None:
        # SGLang's usual flush also gives torch's cached memory back, and the next steps would pay.
        if not self.scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the engine is still serving, so its prefix cache cannot be emptied")
        self.scheduler.idle_sleeper = self.own_sleeper
        # Token ids go straight to the front end, as they do in an engine that has no tokenizer.
        channels = self.scheduler.ipc_channels
        direct = channels.send_to_tokenizer.socket
        channels.send_to_detokenizer.socket = self.to_detokenizer if as_text else direct
        self.log.reset(time_gpu, stall_ms)
        gc.freeze()  # or the log's own objects could bring on a collection of the whole heap

    def read(self) -> Json | None:
        """Nothing, until the last step has ended."""
        if not self.scheduler.is_fully_idle():
            return None
        self.scheduler.idle_sleeper = self.sleeper
        return self.log.read()

    def fill_fp8_weights(self) -> None:
        fill_fp8(self.scheduler.tp_worker.model_runner.model)

    def observe(self) -> Json:
        return observe(self.scheduler)


def _ask_stopwatch(scheduler: Any, question: str, arguments: list[Any], answer_path: str) -> None:
    if not hasattr(scheduler, "stopwatch"):
        scheduler.stopwatch = Stopwatch(scheduler)
    answer = getattr(scheduler.stopwatch, question)(*arguments)
    if scheduler.ps.tp_rank == 0:
        Path(answer_path).write_text(json.dumps(answer))


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    Scheduler.ask_stopwatch = _ask_stopwatch
    run_scheduler_process(*args, **kwargs)
