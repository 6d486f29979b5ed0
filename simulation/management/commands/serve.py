"""`dooly serve`"""

import gc
import logging
import secrets
import signal
import socket
import threading
import time
from argparse import ArgumentParser
from importlib import import_module
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.core.wsgi import get_wsgi_application
from django.db import DatabaseError, connection, transaction
from django.urls import reverse

from dooly_web.access import is_loopback
from dooly_web.celery import start_embedded_worker
from dooly_web.command import DatabaseCommand
from dooly_web.server import create_server
from profiling.latency.tasks import queue_untraced
from profiling.runner import coordinator
from simulation.core.simulator import warm_up
from simulation.example import example
from simulation.tasks import clean_up, queue_unfinished


class Command(DatabaseCommand):
    help = "Start the web server and its worker."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        parser.add_argument("--port", default=8000, type=int, help="default: %(default)s")

    def handle(self, *, host: str, port: int, **options: Any) -> None:
        listener = bind(host, port)  # Fail early; connections are refused until it listens.
        address, port = listener.getsockname()[:2]
        name = f"[{address}]" if ":" in address else address
        set_access(address, name)
        self.create_first_user()

        self.say("Preparing the simulator. The first start compiles it, which can take a minute.")
        warm_up()
        import_module("sklearn.ensemble")  # The first estimate would wait seconds for it.
        example()
        application = get_wsgi_application()
        reverse("home")  # Imports every view.
        start_embedded_worker()
        queue_unfinished()
        threading.Thread(target=housekeeping, name="housekeeping", daemon=True).start()
        queue_untraced()
        coordinator.start()
        gc.freeze()  # The compiler's objects would slow every later collection.

        server = create_server(application, listener)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self.say(f"Dooly is ready at http://{name}:{port}/")
        server.run()  # Returns on SIGINT or SIGTERM, when requests in flight are answered.

    @transaction.atomic
    def create_first_user(self) -> None:
        """The user is committed only once its password has been shown."""
        if not User.objects.exists():
            password = secrets.token_urlsafe(15)
            User.objects.create_superuser("admin", password=password)
            self.say(f"Created the user admin. Its password is shown only now: {password}")


def housekeeping() -> None:
    """Tidy the database every hour."""
    while True:
        try:
            clean_up()
            call_command("clearsessions")
        except DatabaseError:
            logging.getLogger(__name__).exception("Old results could not be cleaned up")
        connection.close()
        time.sleep(3600)


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise CommandError(f"Cannot listen on {host}:{port}: {error}") from None
    return listener


def set_access(address: str, name: str) -> None:
    """Fill in the access settings that follow from the address, where the operator set none."""
    if is_loopback(address):
        settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, name]
        return
    if settings.REQUIRE_LOGIN is None:
        settings.REQUIRE_LOGIN = True
    if not settings.PUBLIC_HOSTS:
        settings.ALLOWED_HOSTS = ["*"]
