"""The event loop: clients, and groups of replicas behind their routers, on one clock.

Disaggregated, a request visits two groups, in one of two orders.

    prefill pool -> decode pool reserves blocks -> transfer -> decode pool samples the first token
    decode pool reserves blocks -> prefill pool samples the first token, sending chunk by chunk

Either way the prefill pool holds its blocks until the transfer has ended.
"""

import numpy as np

from simulation.core.balancer import Balancer
from simulation.core.clients import Clients
from simulation.core.decode_runs import DecodeRuns
from simulation.core.engine_core import EngineCore
from simulation.core.event_queue import ARRIVAL, FINISH, SCHEDULE, SUBMIT, UPDATE, EventQueue
from simulation.core.layout import DECODE_ONLY, PREFILL_ONLY
from simulation.core.ledger import Ledger
from simulation.core.rank import Rank
from simulation.core.router import Router
from simulation.core.settings import SchedulerInterface
from simulation.core.structs import Ints, Listed, Struct, inlined
from simulation.core.transfers import Transfers

ROWS_PER_STEP = 16  # a step's fixed cost, in rows of a batch


class Cluster(Struct):
    """A place is a rank's number: replica after replica, and group after group."""

    ledger: Ledger
    prefill_ledger: Ledger  # the same one, if there is no prefill pool
    clients: Clients
    events: EventQueue  # by place; a core's turns are its first rank's
    ranks: list[Rank]  # by place
    cores: list[EngineCore]  # by place
    replicas: Ints  # by place
    balancers: list[Balancer]  # by replica
    routers: list[Router]  # by group
    first_replicas: Ints  # by group
    transfers: Transfers
    runs: DecodeRuns
    starts_in_prefill: bool
    reserves_first: bool
    until_s: float  # `run` stops short of what happens from then on

    def __init__(
        self,
        clients: Clients,
        routers: list[Router],
        balancers: list[Balancer],
        cores: list[EngineCore],
        transfers: Transfers,
    ) -> None:
        """A prefill pool is the last group."""
        self.ledger, self.clients, self.routers = clients.ledger, clients, routers
        self.ranks = [rank for core in cores for rank in core.ranks]
        self.cores = [core for core in cores for _ in core.ranks]
        self.balancers, self.events = balancers, EventQueue(len(self.ranks))
        self.replicas = np.repeat(np.arange(len(balancers)), [len(b.ranks) for b in balancers])
        self.first_replicas = np.cumsum([0, *(len(router.loads) for router in routers)])
        self.transfers, self.prefill_ledger = transfers, self.ranks[-1].ledger
        self.reserves_first = cores[0].gets_first_tokens
        self.starts_in_prefill = cores[-1].role == PREFILL_ONLY and not self.reserves_first
        self.runs, self.until_s = DecodeRuns(cores), np.inf

    def run(self, schedulers: Listed[SchedulerInterface], rows: int) -> bool:
        """Simulate about this many rows, or until a table is full. Returns whether all is done.

        It is compiled once for each class of scheduler, and runs as Python for one that is not.
        """
        while rows > 0:
            now_s, kind, place = self.events.first()
            if self.clients.next_s <= now_s:
                now_s, kind = self.clients.next_s, ARRIVAL
            if now_s >= self.until_s:
                return now_s == np.inf
            core = self.cores[place]
            if kind == ARRIVAL:
                ledger = self.prefill_ledger if self.starts_in_prefill else self.ledger
                index = self.clients.send()
                if self.clients.is_rejected(index):
                    self.clients.on_finish(index)
                else:
                    self._route(ledger, index, now_s)
            elif kind in (FINISH, SUBMIT):
                self._serve_front_end(kind, place, now_s)
            elif not schedulers.items[place].has_room():
                return False
            elif kind == SCHEDULE:
                core.begin_turn(now_s)
                for own in range(place, place + len(core.ranks)):
                    rank, scheduler = self.ranks[own], schedulers.items[own]
                    while rank.mail_s() <= now_s:
                        scheduler.add(core.receive(rank))
                    while rank.transfer_s() <= now_s:
                        scheduler.end_transfer(core.end_transfer(rank))
                if core.has_requests():
                    core.begin_step()
                    while True:
                        for own in range(place, place + len(core.ranks)):
                            schedulers.items[own].schedule(self.ranks[own].batches[core.newest])
                        if not core.releases_decodes():
                            break
                    if core.role == DECODE_ONLY:
                        self._announce_reservations(core)
                    core.launch_step()
                else:
                    core.drain()
                self._queue_events(core)
            else:
                for own in range(place, place + len(core.ranks)):
                    schedulers.items[own].update(self.ranks[own].batches[core.oldest])
                if core.role == PREFILL_ONLY and self.reserves_first:
                    self._send_chunks(core)
                rows -= core.complete_step() + ROWS_PER_STEP * len(core.ranks)
                if core.has_runs and self.runs.could_repeat(core, core.last_step()):
                    rows -= self._advance_run(core, schedulers.items[place])
                self._queue_events(core)
                if core.ranks[0].recorder.is_full():
                    return False
        return False

    def _advance_run(self, core: EngineCore, scheduler: SchedulerInterface) -> int:
        """Returns its steps. Nothing else depends on them, so they may go ahead of other events."""
        batch, until_s = core.last_step(), self._undisturbed_until_s(core)
        if until_s <= core.now_s + batch.gpu_ms * 1e-3:
            return 0
        most, used = scheduler.steady_steps(batch), scheduler.used_blocks()
        steps = self.runs.advance(core, batch, used, most, until_s) if most > 0 else 0
        if steps:
            scheduler.skip(steps, batch.used_blocks - used)
        return steps

    @inlined
    def _undisturbed_until_s(self, core: EngineCore) -> float:
        """No request can reach its front end, or go further in that, before then."""
        place, clients, front_end = core.first, self.clients, core.ranks[0].front_end
        until_s = min(self.until_s, front_end.due_s(front_end.to_submit), core.ranks[0].mail_s())
        if clients.is_open_loop() and len(self.routers) == 1:
            others = self.routers[0].sent_before(self.replicas[place])
            return min(until_s, clients.arrival_after(others))
        self.events.put(front_end.due_s(front_end.to_finish), FINISH, place)  # Its own turn aside.
        return min(until_s, clients.next_s, self.events.first()[0])

    def _route(self, ledger: Ledger, index: int, now_s: float) -> int:
        """Send a request to the pool that keeps this ledger. Returns its place."""
        group = ledger.group[index]
        balancer = self.balancers[self.first_replicas[group] + self.routers[group].route(index)]
        ledger.place[index] = place = balancer.choose(index, now_s)
        ledger.replica[index], ledger.core[index] = balancer.replica, self.cores[place].first
        self.ranks[place].front_end.accept(index, now_s)
        self._queue_event(place)
        return place

    @inlined
    def _serve_front_end(self, kind: int, place: int, now_s: float) -> None:
        rank, core = self.ranks[place], self.cores[place]
        if kind == SUBMIT:
            rank.front_end.submit()
        else:
            index = rank.front_end.to_finish.pop()
            group = rank.ledger.group[index]
            self.routers[group].loads[self.replicas[place] - self.first_replicas[group]] -= 1
            if core.role != PREFILL_ONLY:
                self.clients.on_finish(index)
            elif self.starts_in_prefill:
                self._route(self.ledger, index, now_s)
        self._queue_event(place)
        if place != core.first:
            self._queue_event(core.first)

    def _announce_reservations(self, core: EngineCore) -> None:
        ledger, now_s = self.ledger, core.now_s
        for rank in core.ranks:
            batch = rank.batches[core.newest]
            for row in range(batch.num_reserved):
                index = batch.reserved[row]
                ledger.reserved_s[index] = now_s
                if self.reserves_first:
                    # It went to both pools on arrival, and the prefill pool held it until now.
                    place = self._route(self.prefill_ledger, index, ledger.arrival_s[index])
                    front_end = self.ranks[place].front_end
                    front_end.last_admit_s = max(front_end.last_admit_s, now_s)
                else:
                    self._transfer(index, batch.missing[row], True, now_s)

    def _send_chunks(self, core: EngineCore) -> None:
        """A prefix that the prefill pool had cached goes with the first."""
        for rank in core.ranks:
            batch = rank.batches[core.oldest]
            for row in range(batch.size):
                is_first = row >= batch.size - batch.num_admitted
                tokens = batch.scheduled[row] + is_first * batch.computed[row]
                self._transfer(batch.request[row], tokens, batch.yields[row] > 0, core.now_s)

    def _transfer(self, index: int, tokens: int, is_last: bool, now_s: float) -> None:
        sender, receiver = self.prefill_ledger.place[index], self.ledger.place[index]
        self.transfers.send(index, tokens, is_last, self.ranks[sender], self.ranks[receiver], now_s)
        self._queue_event(self.cores[sender].first)
        self._queue_event(self.cores[receiver].first)

    def _queue_events(self, core: EngineCore) -> None:
        for place in range(core.first, core.first + len(core.ranks)):
            self._queue_event(place)

    @inlined
    def _queue_event(self, place: int) -> None:
        core, front_end = self.cores[place], self.ranks[place].front_end
        time_s = core.next_turn_s() if place == core.first else np.inf
        kind = UPDATE if core.is_blocked else SCHEDULE
        submit_s = front_end.due_s(front_end.to_submit)
        finish_s = front_end.due_s(front_end.to_finish)
        if submit_s <= time_s:
            time_s, kind = submit_s, SUBMIT
        if finish_s <= time_s:
            time_s, kind = finish_s, FINISH
        self.events.put(time_s, kind, place)
