"""Notes when each phase of each step begins and ends, inside vLLM's engine-core process.

vLLM adds `Stopwatch` to its worker's base classes, and the front end calls its methods by name.
"""

from pathlib import Path
from time import monotonic
from typing import Any

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from profiling.probe import Json
from profiling.probe.serving.marks import StepLog, gpu_ms, nothing, wrap
from profiling.probe.sweeps.weights import fill_fp8


class _Log(StepLog):
    def __init__(self, worker: Any) -> None:
        self.reset(False, 0.0)
        self.count_compiles()
        runner = worker.model_runner
        wrap(Scheduler, "schedule", self.begin_step, self.end_schedule)
        wrap(Scheduler, "update_from_output", self.begin_update, self.end_update)
        wrap(Scheduler, "add_request", self.queue, nothing)
        wrap(EngineCore, "preprocess_add_request", nothing, self.receive)
        wrap(worker, "execute_model", self.begin_execute, nothing)
        wrap(worker, "sample_tokens", nothing, self.mark("sampled"))
        if worker.use_v2_model_runner:
            wrap(runner.model_state, "prepare_attn", self.mark("plan"), self.mark("launch"))
            wrap(worker, "execute_model", nothing, self.mark("launched"))
            wrap(runner, "sample", nothing, self.mark("picked"))
        else:
            wrap(runner, "_build_attention_metadata", self.mark("plan"), nothing)
            wrap(runner, "_model_forward", self.mark("launch"), self.mark("launched"))
            wrap(runner, "_sample", nothing, self.mark("picked"))
        self.speculates = worker.vllm_config.speculative_config is not None
        if self.speculates and worker.use_v2_model_runner:
            self.count_as_speculating(type(runner.rejection_sampler), "__call__")
            self.count_as_speculating(runner.speculator, "propose")
        elif self.speculates:
            self.count_as_speculating(runner.rejection_sampler, "forward")
            self.count_as_speculating(runner, "propose_draft_token_ids")
        if worker.vllm_config.lora_config:
            from profiling.probe.engines.vllm import lora

            lora.watch(self, runner)

    def reset(self, time_gpu: bool, stall_ms: float) -> None:
        super().reset(time_gpu, stall_ms)
        self.in_flight: dict[int, Json] = {}
        self.busy_since: float | None = None

    def begin_step(self, *_: Any) -> None:
        now = monotonic()
        self.step = {"schedule": now, "loop": self.busy_since or now, "events": {}}
        self.busy_since = None

    def end_schedule(self, output: Any, *_: Any) -> None:
        self.step["output"] = output
        self.steps.append(self.step)
        self.in_flight[id(output)] = self.step

    def begin_execute(self, output: Any) -> None:
        if output.total_num_scheduled_tokens:
            self.hold_up_gpu()
        self.note("prepare")

    def begin_update(self, scheduler: Any, output: Any, result: Any) -> None:
        step = self.in_flight.get(id(output), {})
        step["update"] = monotonic()
        if self.speculates:
            step["result"] = result

    def end_update(self, result: Any, scheduler: Any, output: Any, *_: Any) -> None:
        now = self.in_flight.pop(id(output), {})["updated"] = monotonic()
        self.busy_since = now if scheduler.has_unfinished_requests() else None

    def receive(self, result: Any, core: Any, request: Any) -> None:
        self.received[request.request_id] = monotonic()

    def queue(self, scheduler: Any, request: Any) -> None:
        self.queued[request.request_id] = monotonic()


def _describe(step: Json) -> Json:
    """A step as plain data. Its batch is read here, so that reading it slows no step."""
    output, events = step.pop("output"), step.pop("events")
    cached, new = output.scheduled_cached_reqs, output.scheduled_new_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    computed.update((request.req_id, request.num_computed_tokens) for request in new)
    if result := step.pop("result", None):
        rows = (result.req_id_to_index[name] for name in output.num_scheduled_tokens)
        step["yields"] = [len(result.sampled_token_ids[row]) for row in rows]
        step["drafts"] = sum(map(len, output.scheduled_spec_decode_tokens.values()))
    return {
        **step,
        "batch": [[name, computed[name], n] for name, n in output.num_scheduled_tokens.items()],
        "preempted": sorted(output.preempted_req_ids or ()),
        "new_requests": len(new),
        "new_tokens": sum(len(request.prompt_token_ids) for request in new),
        "gpu_ms": gpu_ms(events),
    }


class Stopwatch:
    def start_stopwatch(self, time_gpu: bool, stall_ms: float) -> None:
        if not hasattr(self, "_log"):
            self._log = _Log(self)
        self._log.reset(time_gpu, stall_ms)

    def read_stopwatch(self) -> Json:
        log = self._log
        if log.time_gpu:
            torch.cuda.synchronize()
        steps = [_describe(dict(step)) for step in log.steps if "updated" in step]
        return {"steps": steps, **log.noted()}

    def fill_fp8_weights(self: Any) -> None:
        fill_fp8(self.get_model())

    def write_adapter(self: Any, folder: str) -> None:
        from profiling.probe.engines.vllm import lora

        lora.write_adapter(self.model_runner.lora_manager._adapter_manager, Path(folder))

    def describe_graphs(self: Any) -> Json:
        graphs = self.vllm_config.compilation_config
        sizes = graphs.cudagraph_capture_sizes
        return {"cudagraph_mode": graphs.cudagraph_mode.name, "cudagraph_capture_sizes": sizes}
