"""The event loop: clients, and groups of replicas behind their routers, on one clock."""

import numpy as np

from simulation.core.clients import Clients
from simulation.core.engine_core import EngineCore
from simulation.core.event_queue import ARRIVAL, FINISH, SCHEDULE, SUBMIT, UPDATE, EventQueue
from simulation.core.ledger import Ledger
from simulation.core.router import Router
from simulation.core.settings import SchedulerInterface
from simulation.core.structs import Ints, Listed, Struct

ROWS_PER_STEP = 16  # a step's fixed cost, in rows of a batch


class Cluster(Struct):
    ledger: Ledger
    clients: Clients
    events: EventQueue
    cores: list[EngineCore]  # by replica, group after group
    routers: list[Router]  # by group
    first_replicas: Ints  # by group

    def __init__(self, clients: Clients, routers: list[Router], cores: list[EngineCore]) -> None:
        self.ledger, self.clients, self.routers = clients.ledger, clients, routers
        self.cores, self.events = cores, EventQueue(len(cores))
        self.first_replicas = np.cumsum([0, *(len(router.loads) for router in routers)])

    def run(self, schedulers: Listed[SchedulerInterface], rows: int) -> bool:
        """Simulate about this many rows, or until a table is full. Returns whether all is done.

        It is compiled once for each class of scheduler, and runs as Python for one that is not.
        """
        while rows > 0:
            now_s, kind, replica = self.events.first()
            if self.clients.next_s <= now_s:
                now_s, kind = self.clients.next_s, ARRIVAL
            if now_s == np.inf:
                return True
            core, scheduler = self.cores[replica], schedulers.items[replica]
            if kind == ARRIVAL:
                replica = self._route(self.clients.send(), now_s)
            elif kind == FINISH:
                self._finish(core.front_end.to_finish.pop(), replica)
            elif kind == SUBMIT:
                core.front_end.submit()
            elif not scheduler.has_room():
                return False
            elif kind == SCHEDULE:
                core.now_s = now_s
                while core.has_mail():
                    scheduler.add(core.receive())
                if core.has_requests():
                    core.begin_step()
                    scheduler.schedule(core.batches[core.newest])
                    core.launch_step()
                else:
                    core.drain()
            else:
                batch = core.batches[core.oldest]
                scheduler.update(batch)
                core.complete_step()
                rows = 0 if core.recorder.is_full() else rows - batch.size - ROWS_PER_STEP
            self._queue_next_event(replica)
        return False

    def _route(self, index: int, now_s: float) -> int:
        group = self.ledger.group[index]
        replica = self.first_replicas[group] + self.routers[group].route(index)
        core = self.cores[replica]
        self.ledger.replica[index] = core.number
        core.front_end.accept(index, now_s)
        return replica

    def _finish(self, index: int, replica: int) -> None:
        group = self.ledger.group[index]
        self.routers[group].loads[replica - self.first_replicas[group]] -= 1
        self.clients.on_finish(index)

    def _queue_next_event(self, replica: int) -> None:
        core = self.cores[replica]
        front_end = core.front_end
        time_s = core.next_turn_s()
        kind = UPDATE if core.is_blocked else SCHEDULE
        submit_s = front_end.due_s(front_end.to_submit)
        finish_s = front_end.due_s(front_end.to_finish)
        if submit_s <= time_s:
            time_s, kind = submit_s, SUBMIT
        if finish_s <= time_s:
            time_s, kind = finish_s, FINISH
        self.events.put(time_s, kind, replica)
