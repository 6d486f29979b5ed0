"""A job has a task for each signature. An assignment hands some of them to one GPU of a host."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import models, transaction
from django.urls import reverse
from django.utils import timezone

from profiling.costs.configuration import Configuration
from profiling.latency.models import Stamp

LOG_CHARACTERS = 100_000


@contextmanager
def locked() -> Iterator[None]:
    """A transaction in which nothing else changes a job. Writing one row holds the others back."""
    with transaction.atomic():
        Stamp.write("jobs", uuid.uuid4().hex)
        yield


def silence_limit() -> datetime:
    """What has not been heard of since then is taken for lost."""
    return timezone.now() - timedelta(seconds=settings.HOST_TIMEOUT_S)


def printable(text: str) -> str:
    """Text from a host, without what a database cannot store."""
    return text.encode(errors="replace").decode().replace("\0", "")


class HostQuerySet(models.QuerySet["Host"]):
    def online(self) -> "HostQuerySet":
        return self.filter(has_left=False, last_seen__gte=silence_limit())


class Host(models.Model):
    """A machine that runs `dooly worker`, as its last heartbeat described it."""

    id = models.CharField(primary_key=True, max_length=32)
    name = models.CharField(max_length=200)
    session = models.CharField(max_length=32)
    cpu = models.CharField("CPU", max_length=200)
    engines = models.JSONField(help_text="Each engine's version.")
    backends = models.JSONField()
    gpus = models.JSONField("GPUs")
    last_seen = models.DateTimeField()
    has_left = models.BooleanField(default=False)

    objects = HostQuerySet.as_manager()

    class Meta:
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name

    @property
    def online(self) -> bool:
        return not self.has_left and self.last_seen >= silence_limit()


class Job(models.Model):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.QUEUED, Status.RUNNING)

    owner = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True, related_name="+"
    )
    config = models.JSONField(help_text="The settings that decide which signatures run.")
    limits = models.JSONField(help_text="How far to sweep.")
    only = models.JSONField(default=list, blank=True)
    skip = models.JSONField(default=list, blank=True)
    fresh = models.BooleanField(default=False, help_text="Measure again what is stored.")
    after_sweep = models.BigIntegerField(default=0, help_text="Older sweeps do not count for it.")
    engine_version = models.CharField(max_length=200, blank=True, help_text="Known once traced.")
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED, db_index=True)
    created = models.DateTimeField(default=timezone.now)
    started = models.DateTimeField(null=True, blank=True)
    finished = models.DateTimeField(null=True, blank=True)
    error = models.TextField(blank=True)
    warnings = models.JSONField(default=list, blank=True)
    log = models.TextField(blank=True)

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return str(self.configuration)

    def get_absolute_url(self) -> str:
        return reverse("runner:job", args=[self.pk])

    @property
    def configuration(self) -> Configuration:
        return Configuration(**self.config)

    @property
    def is_finished(self) -> bool:
        return self.status not in self.UNFINISHED

    @property
    def can_retry(self) -> bool:
        return self.status in (self.Status.FAILED, self.Status.CANCELLED)

    def write(self, text: str, source: str = "server") -> None:
        """Add to the log, which keeps its end, and save the job."""
        start = f"{timezone.now():%H:%M:%S} {source}: "
        lines = "".join(f"{start}{line}\n" for line in printable(text).splitlines())
        self.log = (self.log + lines)[-LOG_CHARACTERS:]
        self.save()


class Assignment(models.Model):
    """One process of the probe. Whatever it reports after `ended` is set is dropped."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    job = models.ForeignKey(Job, models.CASCADE, related_name="assignments")
    host = models.ForeignKey(Host, models.SET_NULL, null=True, related_name="assignments")
    gpu_uuid = models.CharField(max_length=200)
    whole_host = models.BooleanField(default=False, help_text="It times the host's CPU too.")
    last_heard = models.DateTimeField(default=timezone.now)
    last_log = models.PositiveIntegerField(default=0)
    ended = models.DateTimeField(null=True, blank=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.id)

    @property
    def host_name(self) -> str:
        return self.host.name if self.host else "a deleted host"


class Task(models.Model):
    """A signature to measure or, with none, the job's trace."""

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        REUSED = "reused"  # Another job measured it first.
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.QUEUED, Status.RUNNING)

    job = models.ForeignKey(Job, models.CASCADE, related_name="tasks")
    signature = models.CharField(max_length=40, blank=True)
    name = models.TextField()
    spec = models.JSONField(help_text="Its entry in the probe's plan, or what to trace.")
    backend = models.CharField(max_length=40, blank=True, help_text="That its host must have.")
    expected_seconds = models.FloatField(null=True)
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED, db_index=True)
    assignment = models.ForeignKey(Assignment, models.SET_NULL, null=True, related_name="tasks")
    attempts = models.PositiveIntegerField(default=0, help_text="That measured nothing.")
    points = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True)

    class Meta:
        ordering = ["id"]
        default_permissions = ()

    def __str__(self) -> str:
        return self.name

    def set_status(self, status: str, **changes: Any) -> None:
        for name, value in {"status": status, **changes}.items():
            setattr(self, name, value)
        self.save(update_fields=["status", *changes])
