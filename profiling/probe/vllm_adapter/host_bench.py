"""Measures the host's work in a real engine that serves a narrow copy of the model.

The copy has all the layers and launches the same kernels, but keeps the GPU nearly idle, so the
host never waits for it. A GPU that is held up on purpose shows the rest: the engine's own small
kernels, and whether planning attention waits for the GPU.
"""

from __future__ import annotations

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate

from profiling.probe import timing
from profiling.probe.bench import Json, Sweep
from profiling.probe.vllm_adapter import configs, host_points, http_bench
from profiling.probe.vllm_adapter.host_points import delivery_samples, points
from profiling.probe.vllm_adapter.session import Served, Session

_CONTEXT = 8192
_CACHE_TOKENS = 56_000
_GRAPH_SIZES = [1, 8, 32, 64, 128, 256, 512]  # fewer than vLLM's own, to start sooner
_STALL_MS = 12.0
_HTTP_PHASES = {"http_in", "http_out"}


def _traffic(seed: int, n: int, rate: float, prompt: int, reply: int, context: int) -> list[Json]:
    rng = random.Random(seed)
    return [
        {
            "arrival_s": arrival,
            "input_tokens": max(8, min(int(prompt * rng.lognormvariate(0, 1)), context * 3 // 4)),
            "output_tokens": rng.randint(reply // 2, reply * 3 // 2),
        }
        for arrival in accumulate(rng.expovariate(rate) for _ in range(n))
    ]


class HostBench:
    def __init__(self, tasks: list[Json], session: Session) -> None:
        self.tasks, self.session = tasks, session
        self.phases = {task["recipe"]["phase"] for task in tasks}
        self.context = session.settings.model_config.max_model_len
        self.largest_graph = session.settings.compilation_config.max_cudagraph_capture_size or 0
        self.http = http_bench.HttpBench(session) if self.phases & _HTTP_PHASES else None

    def _serve(self, seed: int, share: float) -> list[Served]:
        """Light, steady and bursty traffic, so that steps of every kind and size occur."""
        kinds = [(14, 10, 400, 70), (70, 40, 160, 50), (40, 35, 1600, 12), (280, 1e4, 90, 30)]
        return [
            self.session.serve(_traffic(seed, int(n * share), rate, prompt, reply, self.context))
            for n, rate, prompt, reply in kinds
        ]

    def _serve_bursts(self) -> list[Served]:
        """Prompts of every length, sent at once."""
        bursts = (_traffic(seed, 40, math.inf, 700, 2, self.context) for seed in range(4))
        return [self.session.serve(requests) for requests in bursts]

    def _serve_stalled(self) -> list[Served]:
        def together(n: int) -> Served:
            # The first requests must still be running when the last have been submitted.
            request = {"arrival_s": 0.0, "input_tokens": 8, "output_tokens": 10 + n // 40}
            return self.session.serve([request] * n, None, True, _STALL_MS + n / 40)

        most = self.session.settings.scheduler_config.max_num_seqs
        return [together(n) for n in (1, 8, 32, 128) if n < most] + [together(most)]

    def warm_up(self) -> None:
        self._serve(0, 0.4)
        if self.http:
            self.http.warm_up()

    def _waits_for_gpu(self, stalled: list[Served]) -> bool:
        plans = host_points.step_samples("plan", stalled[:2], self.largest_graph)
        return statistics.median(ms for _, ms in plans) > _STALL_MS / 2

    def _bookkeeping(self, stalled: list[Served]) -> Sweep:
        """The GPU's work before the model and after the sampler."""
        ready = "plan" if self._waits_for_gpu(stalled) else "launch"
        times = defaultdict(list)
        for step in (step for run in stalled for step in run.steps if step["batch"]):
            if (gpu := step["gpu_ms"]) and not step["new_requests"]:
                times[len(step["batch"])].append(gpu[ready] + gpu["sampled"] - gpu["picked"])
        usual = {n: ms for n, ms in sorted(times.items()) if len(ms) >= 4}
        listed = [{"at": {"requests": n}, **timing.summarize(ms)} for n, ms in usual.items()]
        return Sweep(listed)

    def sweeps(self) -> list[Sweep]:
        """One for each task."""
        runs = self._serve(1, 1.0) if self.phases != {"bookkeeping"} else []
        stalled = self._serve_stalled() if self.phases & {"plan", "bookkeeping", "emit"} else []
        layers = self.session.settings.model_config.get_total_num_hidden_layers()
        found = {
            phase: Sweep(
                points(
                    host_points.step_samples(phase, runs, self.largest_graph),
                    per=layers if phase == "launch" else 1,
                )
            )
            for phase in host_points.STEP_PHASES
        }
        if stalled:
            found["plan"].facts["waits_for_gpu"] = self._waits_for_gpu(stalled)
            found["bookkeeping"] = self._bookkeeping(stalled)
        if self.phases & {"submit", "admit"}:
            submit = points(host_points.submit_samples(self._serve_bursts()))
            # The last run is a burst, in which requests queue on their way to the engine.
            admit = points(host_points.admit_samples(runs[:-1], submit))
            found |= {"submit": Sweep(submit), "admit": Sweep(admit)}
        found["deliver"] = Sweep(points(delivery_samples("made", "received", runs)))
        found["emit"] = Sweep(points(delivery_samples("received", "last", runs + stalled)))
        if self.http:
            found["http_in"] = Sweep(points(self.http.incoming()))
            found["http_out"] = Sweep(points(self.http.outgoing()))
        return [found[task["recipe"]["phase"]] for task in self.tasks]


@contextmanager
def running(tasks: list[Json], config: Json, **overrides: object) -> Iterator[HostBench]:
    attrs = {name: v for task in tasks for name, v in task["signature"]["attrs"].items()}
    limits, needs_text = (
        tasks[0]["limits"],
        any(t["recipe"]["phase"] in _HTTP_PHASES for t in tasks),
    )
    config = configs.narrow(config)
    chosen = tasks[0]["recipe"]["engine_args"]
    engine_args = {
        **chosen,
        "tensor_parallel_size": 1,
        "attention_backend": attrs.get("attention_backend"),
        "language_model_only": True,
        "skip_tokenizer_init": not needs_text,
        "max_num_seqs": limits["requests"],
        "max_model_len": min(_CONTEXT, limits["context"]),
        # A fixed cache lets several engines start on one GPU at once.
        "kv_cache_memory_bytes": configs.narrow_cache_bytes(config, _CACHE_TOKENS),
        "gpu_memory_utilization": 0.05,
        **({} if chosen["enforce_eager"] else {"cudagraph_capture_sizes": _GRAPH_SIZES}),
        **overrides,
    }
    with ExitStack() as stack:
        folder = stack.enter_context(configs.model_folder(config))
        if needs_text:
            http_bench.write_tokenizer(folder)
        yield HostBench(tasks, stack.enter_context(closing(Session(folder, engine_args))))
