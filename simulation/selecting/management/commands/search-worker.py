"""`dooly search-worker`"""

import signal
from typing import Any

from django.core.management import CommandError
from kombu.exceptions import OperationalError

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
        with app.connection_for_read() as connection:
            where = broker.describe(connection)
            try:
                connection.ensure_connection(max_retries=0)
            except OperationalError as error:
                raise CommandError(f"Cannot reach the broker at {where}: {error}") from None
        warm_up()
        self.stdout.write(f"Waiting for searches on {where}.")
        self.stdout.flush()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        app.set_current()
        app.WorkController(
            pool="solo",
            concurrency=1,
            queues=[QUEUE],
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        ).start()
