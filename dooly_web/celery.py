"""The Celery app, and the worker that runs inside `dooly serve`."""

import threading

from celery import Celery

app = Celery("dooly")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()  # For every thread.


def start_embedded_worker() -> None:
    """Run tasks in a daemon thread, which shares the compiled simulator and ends with the process.

    A task that is cut short stays unfinished in the database and is queued at the next start.
    """
    app.loader.import_default_modules()
    worker = app.WorkController(
        pool="solo", without_gossip=True, without_heartbeat=True, without_mingle=True
    )
    threading.Thread(target=worker.start, name="worker", daemon=True).start()
