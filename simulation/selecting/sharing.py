"""Spreads a search over Celery workers that use the server's database.

The server works through a search's shares from the first, and the workers from the last. The server
never waits: it uses a worker's result if that is there, and else does the share itself. So a worker
that is slow, dead or absent costs time and nothing else.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from celery import Celery
from django.conf import settings
from django.db import close_old_connections
from kombu.exceptions import OperationalError

from profiling.runner import broker
from simulation.config import Config
from simulation.deployment import resolve
from simulation.predict import Progress
from simulation.selecting.models import Selection, Share
from simulation.selecting.search import Search, Sharing, Task
from simulation.selecting.trials import Bench, Entry, Trial
from simulation.tasks import Cancelled
from simulation.threads import run_all, thread_count

QUEUE, TASK = "dooly.searches", "dooly.join_search"

logger = logging.getLogger(__name__)


@contextmanager
def shared(selection: Selection) -> Iterator[Sharing]:
    def tasks(bench: Bench, entries: Sequence[Entry]) -> Iterator[Task[list[Trial]]]:
        shares = Share.objects.bulk_create(
            Share(selection=selection, config=entry.given.as_json()) for entry in entries
        )
        invite(selection)
        for share, entry in zip(shares, entries, strict=True):
            row = Share.objects.filter(id=share.id)
            row.update(is_taken=True)
            trials = row.values_list("trials", flat=True).first()
            yield partial(_found, trials) if trials else bench.task(entry.deployment)

    selection.shares.all().delete()  # Left by a server that stopped.
    try:
        yield tasks
    finally:
        selection.shares.all().delete()


def _found(trials: list[Trial], _: Progress) -> list[Trial]:
    return trials


def invite(selection: Selection) -> None:
    try:
        with broker.celery_app() as app:
            for _ in range(settings.SEARCH_WORKERS):
                app.send_task(TASK, [str(selection.id)], queue=QUEUE)
    except (OperationalError, OSError) as error:
        logger.warning("The broker cannot be reached, so the server searches alone: %s", error)


def join(selection_id: str) -> int:
    """Take shares until none is left. Returns how many were done."""
    shares = Share.objects.filter(selection_id=selection_id)
    selection = Selection.objects.filter(id=selection_id).first()
    if not (selection and shares.exists()):
        return 0
    search, done = Search(selection.parsed_spec()), 0
    finished: list[tuple[int, list[Trial]]] = []

    def run(share: Share, task: Task[list[Trial]], progress: Progress) -> None:
        finished.append((share.id, task(progress)))

    def tasks() -> Iterator[Task[None]]:
        while share := shares.filter(is_taken=False).order_by("id").last():
            if shares.filter(id=share.id, is_taken=False).update(is_taken=True):
                deployment = resolve(Config.model_validate(share.config))
                yield partial(run, share, search.bench.task(deployment))

    def hand_in(_: float) -> None:
        nonlocal done
        while finished:
            share_id, trials = finished.pop()
            done += shares.filter(id=share_id).update(trials=trials)
        if not shares.exists():
            raise Cancelled

    with suppress(Cancelled):
        run_all(tasks(), thread_count(search.num_requests), hand_in)
    return done


def worker_app() -> Celery:
    def join_search(selection_id: str) -> None:
        close_old_connections()
        if done := join(selection_id):
            print(f"Did {done:,} shares of selection {selection_id}.", flush=True)

    app = broker.celery_app()
    app.task(join_search, name=TASK, shared=False)
    # An invitation that this worker holds in reserve is one that an idle worker cannot have.
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=1)
    return app
