"""Builds the engines that serve a workload, or its prompts alone, and reads their result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from simulation.core.balancer import Balancer
from simulation.core.costs import StepCosts
from simulation.core.engine_core import EngineCore
from simulation.core.ledger import Ledger
from simulation.core.lockstep import Lockstep
from simulation.core.occupancy import Occupancy
from simulation.core.prefixes import Prefixes
from simulation.core.rank import Rank
from simulation.core.result import BY_REQUEST, Result
from simulation.core.router import Router
from simulation.core.settings import SchedulerInterface, Settings
from simulation.core.shared_keys import SharedKeys
from simulation.core.step_recorder import StepRecorder
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Ints
from simulation.core.transfers import Link
from simulation.core.workload import Workload


class ReplicaGroup(NamedTuple):
    """Replicas that are alike, behind one router."""

    settings: Settings
    costs: StepCosts
    replicas: int = 1
    router: str = "round_robin"


class PrefillPool(NamedTuple):
    """The replicas that run every prompt, and the links over which its cache then goes."""

    group: ReplicaGroup
    sending: Link
    receiving: Link

    def with_group(self, **changes: Any) -> "PrefillPool":
        return self._replace(group=self.group._replace(**changes))

    def slowed(self, factor: float) -> "PrefillPool":
        group = self.group._replace(costs=self.group.costs.slowed(factor))
        return PrefillPool(group, self.sending.slowed(factor), self.receiving.slowed(factor))


class Pool:
    """Replica groups with one ledger. Group n serves the requests `served[n]`, in that order."""

    def __init__(
        self,
        workload: Workload,
        groups: Sequence[ReplicaGroup],
        served: Sequence[Ints],
        prefixes: Prefixes,
        ledger: Ledger,
        log_steps: bool,
        first_place: int = 0,
    ) -> None:
        self.workload, self.groups, self.served = workload, groups, served
        self.prefixes, self.ledger, self.next_place = prefixes, ledger, first_place
        most_rows = min(max(each.settings.max_num_seqs for each in groups), len(workload))
        most_ranks = max(each.settings.layout.ranks_per_core for each in groups)
        self.recorder = StepRecorder(log_steps, most_rows, most_ranks)
        self.occupancy = Occupancy(workload.arrival_s.min())
        self.timers = [StepTimer(each.settings, each.costs) for each in groups]
        self.routers: list[Router] = []
        self.balancers: list[Balancer] = []
        self.cores: list[EngineCore] = []
        self.num_replicas = self.num_ranks = 0
        for group, requests, timer in zip(groups, served, self.timers, strict=True):
            self._add_group(group, len(requests), timer)

    def _add_group(self, group: ReplicaGroup, requests: int, timer: StepTimer) -> None:
        settings, layout = group.settings, group.settings.layout
        count = min(group.replicas, max(requests, 1))  # no router would reach the rest
        self.routers.append(Router(group.router, count, self.prefixes, self.workload.input_tokens))
        # Of ranks in lockstep, the work of one is counted.
        together = layout.ranks_per_core
        uncounted = StepTimer(settings, group.costs) if together > 1 else timer
        l2_keys = group.costs.l2_keys * settings.enable_prefix_caching
        shared_keys = SharedKeys(self.prefixes, self.ledger.cached_tokens, l2_keys)
        for replica in range(count):
            ranks = [
                Rank(
                    self.num_ranks + replica * layout.ranks + n,
                    settings,
                    self.ledger,
                    uncounted if n % together else timer,
                    self.recorder,
                )
                for n in range(layout.ranks)
            ]
            place, number = self.next_place, self.num_replicas + replica
            self.balancers.append(Balancer(number, settings.balancing, ranks, place))
            for n in range(0, layout.ranks, together):
                lockstep = Lockstep(ranks[n : n + together], uncounted)
                self.cores.append(
                    EngineCore(place + n, settings, lockstep, timer, self.occupancy, shared_keys)
                )
            self.next_place += layout.ranks
        self.num_replicas += group.replicas
        self.num_ranks += group.replicas * layout.ranks

    def new_schedulers(self) -> list[SchedulerInterface]:
        """The engine's compiled scheduler, for each rank."""
        schedulers: list[SchedulerInterface] = []
        for group, served, router in zip(self.groups, self.served, self.routers, strict=True):
            count = len(router.loads) * group.settings.layout.ranks
            schedulers += group.settings.new_schedulers(self.workload, served, self.prefixes, count)
        return schedulers

    def result(self) -> Result:
        ledger, occupancy, sessions = self.ledger, self.occupancy, self.workload.sessions
        return Result(
            **{name: getattr(ledger, name) for name in BY_REQUEST},
            session=sessions.session if sessions else None,
            turn=sessions.turn if sessions else None,
            window=slice(ledger.window_start, ledger.window_stop),
            itl_counts=ledger.gaps.counts,
            usage_by_group=tuple(timer.usage() for timer in self.timers),
            timeline=occupancy.timeline(),
            peak_running=occupancy.peak_running,
            peak_used_blocks=occupancy.peak_used_blocks,
            step_logs=self.recorder.logs(self.num_ranks),
            stages=max(each.settings.layout.stages for each in self.groups),
            stalled_s=occupancy.stalled_s,
            link_busy_s=max(rank.link_busy_s for core in self.cores for rank in core.ranks),
        )
