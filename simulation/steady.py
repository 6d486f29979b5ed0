"""The steady state of sustained traffic. docs/how-it-works.md gives the method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from simulation.core.costs import StepCosts
from simulation.core.pool import PrefillPool, ReplicaGroup
from simulation.core.result import Result
from simulation.core.settings import Settings
from simulation.core.workload import Workload
from simulation.diagnosis import link_share
from simulation.progress import Progress
from simulation.reuse import NO_REUSE, Runs
from simulation.slo import Slo, band
from simulation.steady_sizes import (
    FEWEST_TURNOVERS,
    REQUEST_WORK,
    STEP_WORK,
    TURNOVERS,
    cell,
    first_size,
    follows_prefixes,
    most_size,
    stand_ins,
)
from simulation.stretches import LEAST_GROWTH, STABLE, Stretch, draw_error
from simulation.traffic.sustained import Sustained
from simulation.traffic.synthetic import mean_length

MOST_WORK = 20_000_000  # Of a run that is made longer only to be more precise.
PRECISE = 0.07  # The draw error that is good enough for a bound that is close.
CALM_LOAD = 0.85  # Of the capacity.
CHANCE_GROWTH = 0.02  # A short run's backlog may gain this. Its capacity then gives the verdict.
ROOMY = 1 / 3  # A batch and a cache that are never fuller than this are far from capacity.
MOST_LORA_TURNS = 8  # A queue of more batches than this is not worth waiting in.

# By step costs, and then by settings and traffic. A search and a load curve ask many times.
_capacities: WeakKeyDictionary[StepCosts, dict[Any, float]] = WeakKeyDictionary()
MOST_CAPACITIES = 1000
PACE = ("rate", "rate_curve", "concurrency", "num_requests")


@dataclass(frozen=True, eq=False)
class SteadyState:
    fleet: "Fleet"
    last: Stretch  # The figures are of its window.
    shortest: Stretch  # The first that was long enough to warm up.
    metrics: dict[str, Any]

    @property
    def draw_error(self) -> dict[str, float]:
        """A queue that grows has no steady percentiles to be unsure of."""
        errors, window = self.last.draw_error, self.last.window
        if window.session is not None:
            errors = errors | {"session_ms": draw_error(window.session_ms)}
        return dict.fromkeys(errors, 0.0) if self.metrics["overloaded"] else errors

    @property
    def wide_error(self) -> dict[str, float]:
        """So wide that a longer run would not leave it."""
        return {name: 2 * error + 0.1 for name, error in self.draw_error.items()}

    def excess(self, slo: Slo) -> float:
        """The draw error over the one that is wanted, which is less where the SLO hangs on it."""
        is_close = self.metrics["completed"] and (
            slo.ratio(self.metrics, self.wide_error, -1)
            <= 1
            < slo.ratio(self.metrics, self.wide_error, 1)
        )
        bounded = [band(self.draw_error, metric) for metric, _, _ in slo.bounds() if is_close]
        return max(max(self.last.draw_error.values()) / STABLE, max(bounded, default=0) / PRECISE)

    def surely_meets(self, slo: Slo) -> bool:
        """If the load is calm, too."""
        return not self.metrics["rejected"] and slo.ratio(self.metrics, self.wide_error, 1) <= 1

    def surely_misses(self, slo: Slo) -> bool:
        return self.metrics["rejected"] > 0 or slo.ratio(self.metrics, self.wide_error, -1) > 1


IsEnough = Callable[[SteadyState, bool], bool]  # It is also told whether the load is calm.


@dataclass(frozen=True, eq=False)
class Fleet:
    """Replicas under sustained traffic. `progress` is that of each simulation."""

    MOST_LENGTHENING: ClassVar[int] = 8  # From one run to the next.
    STRETCH: ClassVar[type[Stretch]] = Stretch

    traffic: Sustained
    settings: Settings
    costs: StepCosts
    replicas: int
    router: str
    progress: Progress | None = None
    prefill: PrefillPool | None = None  # With it, the replicas only decode.
    is_exact: bool = False  # No replica stands for another.
    runs: Runs = NO_REUSE

    @property
    def simulated(self) -> int:
        """The replicas that stand for all."""
        return stand_ins(self.traffic, self.replicas, self.router, self._fewest)

    @property
    def cell(self) -> int:
        return cell(self.replicas, self.prefill.group.replicas if self.prefill else 0)

    @property
    def _fewest(self) -> int:
        return self.replicas if self.is_exact else self.cell

    @property
    def _most_size(self) -> int:
        return most_size(self.traffic)

    def _first_size(self) -> int:
        return first_size(self.traffic, self.replicas, self.router, self._fewest)

    def with_replicas(self, replicas: int) -> "Fleet":
        """With a prefill pool in proportion. `replicas` is a multiple of the cell."""
        pool = self.prefill
        if pool:
            pool = pool.with_group(replicas=pool.group.replicas * replicas // self.replicas)
        return replace(self, replicas=replicas, prefill=pool)

    def _peak(self, result: Result) -> int:
        """The most that ran at once on a replica, and on its share of a prefill pool.

        Where adapters take turns, a batch is only as large as the queue for its own. So those who
        wait for the other turns count too.
        """
        turns = self.traffic.synthetic.adapters / max(self.settings.lora_slots, 1)
        peak = round(result.peak_running * min(max(turns, 1), MOST_LORA_TURNS))
        peak *= self.settings.layout.ranks
        if self.prefill and result.prefill:
            group = self.prefill.group
            ranks = group.settings.layout.ranks * group.replicas / self.replicas
            peak += math.ceil(result.prefill.peak_running * ranks)
        return peak

    def settle(self, slo: Slo, is_enough: IsEnough | None = None) -> SteadyState:
        """Run ever longer stretches, until the percentiles are stable or the queue surely grows.

        `is_enough` may stop it sooner. Raises BadInput if the traffic is too heavy to simulate.
        """
        size, shortest = self._first_size(), None
        while True:
            run = self._run(size)
            state = SteadyState(self, run, shortest or run, self._metrics(run, self.traffic.rate))
            if run.has_growing_queue and not run.is_stable:
                state = self._judged(state)
            if is_enough and state.metrics["overloaded"]:
                return state
            if size < (needed := self._warm_size(run)):
                size = min(round(1.2 * needed), self.MOST_LENGTHENING * size, self._most_size)
                continue
            if state.metrics["overloaded"]:
                return state
            is_calm = self._is_calm(run)
            longer = self._affordable(run, is_calm)
            if is_calm and run.is_stable and state.excess(slo) <= 1:
                return state
            most_growth = CHANCE_GROWTH if state.surely_misses(slo) else LEAST_GROWTH
            is_told = is_enough and run.growth < most_growth and is_enough(state, is_calm)
            if is_told or longer < 1.5 * size:
                return state if is_calm and run.is_stable else self._judged(state)
            if is_calm:  # The error is itself uncertain, so it is approached in steps.
                factor = min(max(state.excess(slo) ** 2, 2), 4)
                longer = longer if 1.5 * factor * size > longer else round(factor * size)
            size, shortest = longer, state.shortest

    def sample(self, size: int, running: float) -> SteadyState:
        """One run, of `size` requests or enough to warm up with so many running on a replica."""
        run = self._run(max(size, self._size_for(running)))
        return SteadyState(self, run, run, self._metrics(run, self.traffic.rate))

    def _is_calm(self, run: Stretch) -> bool:
        """Whether it is so far from capacity that a short run can be trusted.

        Nearer, the batch fills up now and then, and a short run may miss every time that it does.
        """
        fullest = _fullest(run.result, self.settings)
        if self.prefill and (prompts := run.result.prefill) and not prompts.rejected.all():
            # A prefill pool is bound by its steps' tokens, which shows only in its queue.
            queue = prompts.timeline.waiting.sum() / prompts.timeline.running.sum()
            pool = _fullest(prompts, self.prefill.group.settings)
            fullest = max(fullest, pool, queue, link_share(run.result))
        if self.traffic.concurrency or (fullest < ROOMY and run.growth < LEAST_GROWTH):
            return True
        return self._is_well_within_capacity()

    def _is_well_within_capacity(self) -> bool:
        return self.traffic.rate < CALM_LOAD * self.capacity()

    def _affordable(self, run: Stretch, is_calm: bool) -> int:
        is_mild = is_calm and max(run.draw_error.values()) < 2 * STABLE
        work = MOST_WORK // 3 if is_mild else MOST_WORK
        return min(len(run.workload) * work // _work(run.result), self._most_size)

    def again(self, run: Stretch, factor: float) -> Stretch:
        """The same requests, at costs so many times as high."""
        prefill = self.prefill.slowed(factor) if self.prefill else None
        slower = replace(self, costs=self.costs.slowed(factor), prefill=prefill)
        return slower._serve(run.workload, run.result.window)

    def is_near_capacity(
        self, state: SteadyState, slower: Stretch, error: float, slowdown: float
    ) -> bool:
        """Whether a capacity that is off by `error` could decide if it keeps up.

        `slower` ran with costs `slowdown` times as high. If that keeps up too, it is not near.
        """
        has_room = state.last.is_stable and slower.growth < LEAST_GROWTH and 1 + error <= slowdown
        if self.traffic.concurrency or has_room:
            return False
        load = self.traffic.rate / self.capacity()
        return 1 - error < load < 1 + error if state.metrics["overloaded"] else load > 1 - error

    def capacity(self) -> float:
        """The requests a second that the fleet takes when its queues are never empty."""
        replicas = self.replicas if follows_prefixes(self.traffic, self.router) else self.cell
        # Neither the arrivals nor the seed matter to a mean.
        lengths = self.traffic.synthetic.model_copy(
            update={"seed": 0, "burstiness": 1} | dict.fromkeys(PACE)
        )
        known, few = _capacities.setdefault(self.costs, {}), self.with_replicas(replicas)
        key = self.settings, lengths, replicas, few.prefill and (few.prefill, self.router)
        if (found := known.get(key)) is None:
            traffic = Sustained(lengths, self.traffic.rate)
            found = replace(few, traffic=traffic)._saturated_rate()
            if len(known) >= MOST_CAPACITIES:
                known.clear()
            known[key] = found
        return found * self.replicas / replicas

    def _saturated_rate(self) -> float:
        """Of a closed loop with more clients than the engines will run at once."""

        def with_clients(each: int, replicas: int) -> Fleet:
            traffic = replace(self.traffic, concurrency=each * replicas)
            return replace(self.with_replicas(replicas), traffic=traffic)

        clients, few = 64, self.cell
        while (
            peak := self._peak(with_clients(clients, few)._run(2 * clients * few).result)
        ) > clients / 2:
            clients *= 4
        full = with_clients(round(1.5 * peak) + 8, self.replicas)
        size = max(
            first_size(full.traffic, self.replicas, self.router, few, FEWEST_TURNOVERS),
            full._size_for(peak),
        )
        traffic, at_once = full.traffic, peak * self.replicas

        def draw() -> tuple[Workload, slice]:
            workload, window = traffic.stretch(size)
            # Replies of one length that start together would stay in step, as arrivals never do.
            first = workload.output_tokens[:at_once]
            first[:] = np.ceil(first * (1 - np.random.default_rng(0).random(len(first))))
            return workload, window

        key = traffic.synthetic, traffic.concurrency, size, at_once
        return full._serve(*self.runs.drawn(key, draw)).closed_loop_rate

    def _judged(self, state: SteadyState) -> SteadyState:
        """With the verdict on a run that leaves doubt, and the rate that is then served.

        Above the capacity an engine may keep up for a time, but never clears a queue that forms.
        """
        run, traffic = state.last, self.traffic
        if traffic.concurrency or run.window.rejected.all():  # No queue can grow.
            return state
        served = self.capacity()
        if traffic.rate < served:
            # What an engine serves can depend on how its queue came about, so this run counts too.
            served = run.saturated_rate * self.replicas / self.simulated
            if served > (1 - LEAST_GROWTH - run.chance) * traffic.rate:
                return state
        return replace(state, metrics=self._metrics(run, served) | {"overloaded": True})

    def _metrics(self, run: Stretch, rate: float) -> dict[str, Any]:
        """Of the window, with the whole fleet's throughput when it takes `rate` requests."""
        window, metrics = run.window, {**run.summary}
        if run.workload.concurrency and self.traffic.concurrency:
            rate = run.closed_loop_rate * self.traffic.concurrency / run.workload.concurrency
        if completed := metrics["completed"]:
            duration_s = len(window.rejected) / rate
            tokens = int(window.output_tokens[~window.rejected].sum())
            metrics |= {
                "requests_per_s": completed / duration_s,
                "output_tokens_per_s": tokens / duration_s,
                "duration_s": duration_s,
            }
        return metrics | {"overloaded": False}

    def _run(self, size: int) -> Stretch:
        traffic, share = self.traffic, self.simulated / self.replicas
        prompt = self.prefill.group.settings.longest_request - 1 if self.prefill else math.inf
        lengths = traffic.too_long(self.settings.longest_request, prompt)

        def draw() -> tuple[Workload, slice]:
            workload, window = traffic.stretch(size, share)
            if lengths:  # Sooner or later one comes, so that must not be left to the seed.
                workload.input_tokens[window.start], workload.output_tokens[window.start] = lengths
            return workload, window

        key = traffic.synthetic, traffic.concurrency, traffic.rate, size, share, lengths
        return self._serve(*self.runs.drawn(key, draw))

    def _serve(self, workload: Workload, window: slice) -> Stretch:
        group = ReplicaGroup(self.settings, self.costs, self.simulated, self.router)
        prefill = self.with_replicas(self.simulated).prefill
        return self.runs.serve(workload, group, prefill, self.progress, window, self.STRETCH)

    def _warm_size(self, run: Stretch) -> int:
        clients = run.workload.concurrency or math.inf
        return self._size_for(min(self._peak(run.result), clients / self.simulated))

    def _size_for(self, running: float) -> int:
        """Enough requests to fill the batch and the prefix cache several times in the warm-up."""
        synthetic, settings = self.traffic.synthetic, self.settings
        turnover = running * self.traffic.reply_skew
        if synthetic.prefix_tokens:
            tokens = max(settings.num_gpu_blocks * settings.block_size, settings.cpu_cache_tokens)
            held = tokens * settings.layout.ranks / mean_length(synthetic.input_tokens)
            turnover = max(turnover, min(synthetic.num_prefixes, held) * synthetic.mean_turns)
        return min(math.ceil(TURNOVERS * turnover * self.simulated), self._most_size)


def _fullest(result: Result, settings: Settings) -> float:
    """The share of its batch or of its cache that a rank used at the most."""
    running = result.peak_running / settings.max_num_seqs
    return max(running, result.peak_used_blocks / settings.num_gpu_blocks)


def _work(result: Result) -> int:
    steps = result.usage.steps_by_requests.sum()
    tokens = result.output_tokens[~result.rejected].sum()
    return int(tokens + STEP_WORK * steps + REQUEST_WORK * len(result.rejected))
