"""`dooly search-worker`"""

import signal
from typing import Any

from dooly_web.command import DatabaseCommand
from profiling.runner import broker
from simulation.core.simulator import warm_up
from simulation.selecting.sharing import QUEUE
from simulation.selecting.worker import worker_app


class Command(DatabaseCommand):
    help = (
        "Lend this machine's cores to a server's large searches.\n"
        "It needs the server's DATABASE_URL and CELERY_BROKER_URL, or else its DOOLY_HOME."
    )

    def handle(self, **options: Any) -> None:
        app = worker_app()
        where = broker.check(app)
        warm_up()
        self.say(f"Waiting for searches on {where}.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        broker.consume(app, QUEUE)
