"""The broker between the server and its hosts: Redis, or else a folder in DOOLY_HOME."""

import os
import time
import uuid
from pathlib import Path
from typing import Any

from celery import Celery
from django.conf import settings
from django.core.management import CommandError
from kombu import Exchange, Queue
from kombu.exceptions import OperationalError
from kombu.transport import filesystem
from kombu.utils.json import dumps

# With no exchange there is no binding for a broker to lose when it restarts.
REPORTS = Queue("dooly.reports", Exchange(""), routing_key="dooly.reports")


class _FolderChannel(filesystem.Channel):
    supports_fanout = False  # So no table of bindings is kept in a file.

    # Kombu's two base classes give the message different names.
    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Kombu writes in place, so a reader in another process can take half a message."""
        draft = Path(self.data_folder_out, f"{time.time_ns():020}_{uuid.uuid4().hex}")
        draft.write_text(dumps(message))
        os.replace(draft, f"{draft}.{queue}.msg")


class FolderTransport(filesystem.Transport):
    Channel = _FolderChannel


def orders_queue(host_id: str) -> str:
    return f"dooly.host.{host_id}"


def celery_app() -> Celery:
    """Not the app that runs simulations, which stay in the server's process."""
    app = Celery("dooly.hosts", set_as_current=False, fixups=[])
    app.conf.update(
        accept_content=["json"],
        broker_connection_max_retries=None,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
    )
    if settings.HOST_BROKER_URL:
        app.conf.broker_url = settings.HOST_BROKER_URL
        if settings.HOST_BROKER_URL.startswith("rediss://"):
            # With no options Kombu verifies nothing. Any in the URL replace these, and leave
            # redis-py's defaults, which from version 6 are the same.
            app.conf.broker_use_ssl = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
        app.conf.broker_transport_options = {
            "max_retries": 0,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
            "socket_timeout": 30,
        }
        return app
    folder = settings.DOOLY_HOME / "broker"
    folder.mkdir(mode=0o700, exist_ok=True)
    places = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(folder))
    app.conf.broker_url = "localhost"  # Unused, but Kombu warns without it.
    app.conf.broker_transport = f"{__name__}:FolderTransport"
    app.conf.broker_transport_options = {**places, "polling_interval": 0.2}
    return app


def check(app: Celery) -> str:
    """Returns where the broker is, without its password, if it answers."""
    with app.connection_for_write() as connection:
        where = connection.as_uri() if settings.HOST_BROKER_URL else settings.DOOLY_HOME / "broker"
        try:
            connection.ensure_connection(max_retries=0)
        except OperationalError as error:
            raise CommandError(f"Cannot reach the broker at {where}: {error}") from None
    return str(where)


def consume(app: Celery, queue: str) -> None:
    """Run its tasks one at a time, until it is interrupted."""
    app.set_current()
    alone = dict.fromkeys(("without_gossip", "without_heartbeat", "without_mingle"), True)
    app.WorkController(pool="solo", concurrency=1, queues=[queue], **alone).start()
