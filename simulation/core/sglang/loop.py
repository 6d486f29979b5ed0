"""SGLang's event loop, for every replica.

With overlap, a pass schedules and launches a step, and only then takes in the tokens of the step
before. The thread never sleeps: after its last step it makes passes that find nothing to do.
"""

import numpy as np

from simulation.core.cluster import Cluster
from simulation.core.loop import ROWS_PER_TURN
from simulation.core.prefixes import Prefixes
from simulation.core.request_queue import RequestQueue
from simulation.core.router import NO_REPLICA
from simulation.core.sglang.forest import Forest
from simulation.core.sglang.radix_cache import RadixCache
from simulation.core.sglang.request import new_requests
from simulation.core.sglang.scheduler import SglangScheduler
from simulation.core.sglang.settings import SglangSettings
from simulation.core.structs import Struct, interpreted
from simulation.core.workload import Workload


def new_schedulers(
    workload: Workload, settings: SglangSettings, prefixes: Prefixes, count: int
) -> list[SglangScheduler]:
    """A scheduler for each replica. They share the requests, and the table of tree nodes."""
    requests, behind = new_requests(workload), np.empty(len(workload), np.int64)
    forest = Forest(count, min(settings.max_running_requests, len(workload)))
    caches = (RadixCache(settings, forest, prefixes, replica) for replica in range(count))
    return [SglangScheduler(settings, requests, cache, RequestQueue(behind)) for cache in caches]


class SglangLoop(Struct):
    cluster: Cluster
    schedulers: list[SglangScheduler]
    forest: Forest

    def __init__(self, cluster: Cluster, schedulers: list[SglangScheduler]) -> None:
        self.cluster, self.schedulers, self.forest = cluster, schedulers, schedulers[0].cache.forest

    @interpreted
    def advance(self, rows: int) -> bool:
        self.forest.make_room()
        return self.run(rows)

    def run(self, rows: int) -> bool:
        """Simulate about this many rows, or until a table is full. Returns whether all is done."""
        cluster = self.cluster
        while rows > 0 and self.forest.has_room():
            replica = cluster.next_turn()
            if replica == NO_REPLICA:
                return True
            engine, scheduler = cluster.engines[replica], self.schedulers[replica]
            if engine.is_blocked:
                step = engine.batches[engine.oldest]
                scheduler.update(step)
                engine.complete_step()
                if step.size:
                    engine.has_news = True  # so that another pass follows
                rows = 0 if engine.recorder.is_full() else rows - step.size - ROWS_PER_TURN
            elif engine.has_requests() or engine.has_mail():
                while engine.has_mail():
                    scheduler.add(engine.receive())
                engine.begin_step()
                scheduler.schedule(engine.batches[engine.newest])
                engine.launch_step()
            else:
                engine.drain()
            cluster.plan(replica)
        return False
