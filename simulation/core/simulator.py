"""Serve a workload on simulated engines."""

from collections.abc import Callable

import numpy as np

from simulation.core.capacity import longest_request
from simulation.core.cluster import Cluster
from simulation.core.costs import HOST_SHAPE, StepCosts
from simulation.core.engine import PAUSE_S, Engine
from simulation.core.ledger import Ledger
from simulation.core.loop import Loop
from simulation.core.occupancy import Occupancy
from simulation.core.prefixes import Prefixes
from simulation.core.result import Result
from simulation.core.router import ROUTERS, Router
from simulation.core.scheduler import new_schedulers
from simulation.core.settings import SchedulerSettings, Settings
from simulation.core.sglang import loop as sglang_loop
from simulation.core.sglang.settings import SglangSettings
from simulation.core.step_recorder import StepRecorder
from simulation.core.step_timer import StepTimer
from simulation.core.workload import Workload

__all__ = ["ROUTERS", "simulate", "warm_up"]

Progress = Callable[[float], object]

ROWS_BETWEEN_REPORTS = 10_000_000  # about a fifth of a second
EVERY_REQUEST = slice(None)


def simulate(
    workload: Workload,
    settings: Settings,
    costs: StepCosts,
    *,
    replicas: int = 1,
    router: str = "round_robin",
    log_steps: bool = False,
    progress: Progress | None = None,
    window: slice = EVERY_REQUEST,
) -> Result:
    """Run every request to its end, or reject it as too long. `settings` decides the engine.

    `progress` is called a few times a second with the share of the output produced; an
    exception from it cancels the run. Threads can simulate at the same time.

    `itl_counts` holds the gaps of the requests in `window`, for `Result.of_window`.
    """
    run = Run(workload, settings, costs, replicas, router, log_steps, window)
    if isinstance(settings, SglangSettings):
        own = sglang_loop.new_schedulers(workload, settings, run.prefixes, run.num_engines)
        passes = sglang_loop.SglangLoop(run.cluster, own)
        return run.finish(lambda: passes.advance(ROWS_BETWEEN_REPORTS), progress)
    schedulers = new_schedulers(workload, settings, run.order, run.prefixes, run.num_engines)
    loop = Loop(run.cluster, schedulers)
    return run.finish(lambda: loop.run(ROWS_BETWEEN_REPORTS), progress)


def warm_up(sglang: bool = False) -> None:
    """Load the compiled simulator from Numba's cache, or compile it if it is not there.

    SGLang's loop is left until it is first needed, unless it is asked for.
    """
    settings = SchedulerSettings(
        max_model_len=2, num_gpu_blocks=2, max_num_batched_tokens=1, max_num_seqs=1
    )
    costs = StepCosts(
        body_ms=np.ones(9),
        head_ms=np.ones(9),
        attention_params=np.empty((0, 0)),
        attention_calls=np.empty(0),
        host_ms=np.zeros(HOST_SHAPE),
    )
    workload = Workload(input_tokens=[1], output_tokens=[1], arrival_s=[0])
    simulate(workload, settings, costs)
    if sglang:
        tiny = SglangSettings(context_length=8, max_total_tokens=8, max_running_requests=1)
        simulate(workload, tiny, costs)


class Run:
    """Everything in a simulation but the schedulers."""

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        costs: StepCosts,
        replicas: int,
        router: str,
        log_steps: bool,
        window: slice = EVERY_REQUEST,
    ) -> None:
        if replicas < 1:
            raise ValueError(f"replicas must be at least 1, not {replicas}.")
        self.replicas = replicas
        if isinstance(settings, SglangSettings):
            self.rejected, pause_s = settings.rejects(workload), 0.0
        else:
            lengths = workload.input_tokens + workload.output_tokens
            self.rejected, pause_s = lengths > longest_request(settings), PAUSE_S
        accepted = np.flatnonzero(~self.rejected)
        self.order = accepted[np.argsort(workload.arrival_s[accepted], kind="stable")]
        self.num_engines = min(replicas, max(len(accepted), 1))  # no router would reach the rest
        self.prefixes, self.ledger = Prefixes(workload), Ledger(workload, window)
        self.timer = StepTimer(settings, costs)
        self.recorder = StepRecorder(log_steps, min(settings.max_num_seqs, len(workload)))
        self.occupancy = Occupancy(workload.arrival_s.min())
        depth = 2 if settings.async_scheduling else 1
        shared = self.ledger, self.timer, self.occupancy, self.recorder
        self.cluster = Cluster(
            Router(router, self.num_engines, self.prefixes, workload.input_tokens),
            [Engine(replica, depth, *shared, pause_s) for replica in range(self.num_engines)],
            self.order,
            workload.concurrency,
        )

    def finish(self, advance: Callable[[], bool], progress: Progress | None) -> Result:
        """Call `advance` until it says that all is done."""
        ledger = self.ledger
        all_tokens = int(ledger.output_tokens[self.order].sum())
        while not advance():
            self.recorder.make_room()
            if progress:
                progress(ledger.tokens_out / all_tokens)
        if ledger.tokens_out != all_tokens:
            raise ValueError("The costs are so large that the simulated clock overflowed.")
        if progress:
            progress(1.0)
        return Result(
            arrival_s=ledger.arrival_s,
            sent_s=ledger.sent_s,
            queued_s=ledger.queued_s,
            first_token_s=ledger.first_token_s,
            finish_s=ledger.finish_s,
            input_tokens=ledger.input_tokens,
            output_tokens=ledger.output_tokens,
            cached_tokens=ledger.cached_tokens,
            rejected=self.rejected,
            replica=ledger.replica,
            preemptions=ledger.preemptions,
            window=slice(ledger.window_start, ledger.window_stop),
            itl_counts=ledger.gaps.counts,
            usage=self.timer.usage(),
            timeline=self.occupancy.timeline(),
            peak_running=self.occupancy.peak_running,
            peak_used_blocks=self.occupancy.peak_used_blocks,
            step_logs=self.recorder.logs(self.replicas),
        )
