"""`dooly worker`"""

import os
import signal
import socket
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from pydantic import ValidationError

from dooly_web.command import DatabaseCommand
from profiling.costs.engines import ENGINES, release
from profiling.probe.engines import python_variable
from profiling.runner import broker
from profiling.runner.host.machine import DriverError
from profiling.runner.host.worker import Worker


class Command(DatabaseCommand):
    help = (
        "Attach this machine's GPUs to a server, and run its profiling jobs.\n"
        "Set CELERY_BROKER_URL to the server's, unless both run here with one DOOLY_HOME."
    )

    def needs_database(self, options: dict[str, Any]) -> bool:
        return False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--name", default=socket.gethostname(), help="default: %(default)s")

    def handle(self, *, name: str, **options: Any) -> None:
        try:
            worker = Worker(name, self.say)
        except DriverError as error:
            raise CommandError(error) from None
        except ValidationError:
            raise CommandError("--name must be one line of 1 to 200 characters.") from None
        engines = worker.about.engines
        for variable in (python_variable(each) for each in ENGINES if each not in engines):
            if python := os.environ.get(variable):
                raise CommandError(f"{variable} names {python}, which fails or lacks that engine.")
        if not engines:
            ways = "\n".join(f"{each.title}: {each.install}" for each in ENGINES.values())
            raise CommandError(f"A worker needs vLLM or SGLang.\n{ways}")
        where = broker.check(worker.app)

        names = ", ".join(device.name for device in worker.devices.values())
        self.say(f"{name} offers {names} through {where}.")
        self.say(f"It has {' and '.join(release(*each) for each in engines.items())}.")
        if names == "CPU":
            self.say("No GPU was found. This host can trace models, but measures for no GPU.")
        if not settings.HOST_BROKER_URL:
            self.say("CELERY_BROKER_URL is not set, so only a server on this machine will see it.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        worker.run()
