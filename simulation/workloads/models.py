"""A stored trace: token counts, times and prefix hashes, and never any text of a request."""

from typing import Any, Self

import numpy as np
from django.conf import settings
from django.db import models

from simulation.inputs import BadInput
from simulation.traffic.readers.outcome import Reading, printable
from simulation.traffic.sharing import reuse
from simulation.traffic.traffic import Traffic

PREVIEW_ROWS = 10
NAME_LENGTH = 200


class WithoutArrays(models.Manager["Upload"]):
    def get_queryset(self) -> models.QuerySet["Upload"]:
        return super().get_queryset().defer("arrays")


class Upload(models.Model):
    name = models.CharField(max_length=NAME_LENGTH)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)
    format = models.CharField(max_length=40)
    read_as = models.JSONField(help_text="The columns, units and options that it was read with.")
    num_requests = models.BigIntegerField(help_text="Those kept.")
    input_tokens = models.BigIntegerField(help_text="The total.")
    output_tokens = models.BigIntegerField(help_text="The total.")
    repeated_tokens = models.BigIntegerField(help_text="Input that repeats an earlier prefix.")
    cached_tokens = models.BigIntegerField(default=0, help_text="The total that the file reports.")
    num_sessions = models.BigIntegerField(default=0, help_text="Distinct session ids.")
    duration_s = models.FloatField(null=True, help_text="Last arrival minus first; null if none.")
    concurrency = models.IntegerField(null=True, help_text="Clients, if recorded in a closed loop.")
    skipped = models.BigIntegerField(help_text="Rows that could not be used.")
    skipped_rows = models.JSONField(help_text="For each reason, its count and first line numbers.")
    warnings = models.JSONField()
    measured = models.JSONField(null=True, help_text="The figures of a benchmark result.")
    preview = models.JSONField(help_text="The first requests.")
    arrays = models.BinaryField()  # Last, because SQLite walks a row to reach a column.

    objects = WithoutArrays()

    class Meta:
        ordering = ["-id"]
        verbose_name = "workload"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def store(cls, reading: Reading, name: str, owner: Any = None) -> Self:
        traffic = reading.traffic
        upload = cls(
            name=printable(name, NAME_LENGTH) or "workload",
            owner=owner,
            format=reading.format,
            read_as=reading.read_as,
            num_requests=len(traffic),
            input_tokens=int(traffic.input_tokens.sum()),
            output_tokens=int(traffic.output_tokens.sum()),
            repeated_tokens=int(reuse(traffic).tokens.sum()),
            cached_tokens=reading.cached_tokens,
            num_sessions=reading.num_sessions,
            duration_s=traffic.duration_s,
            concurrency=reading.concurrency,
            skipped=reading.skipped.count,
            skipped_rows=reading.skipped.as_json(),
            warnings=reading.skipped.warnings() + reading.warnings,
            measured=reading.measured,
            preview=_preview(traffic.take(np.arange(min(PREVIEW_ROWS, len(traffic))))),
            arrays=traffic.to_bytes(),
        )
        upload.save()
        return upload

    @property
    def rate(self) -> float | None:
        return (self.num_requests - 1) / self.duration_s if self.duration_s else None

    def traffic(self) -> Traffic:
        arrays = Upload.objects.filter(pk=self.pk).values_list("arrays", flat=True).first()
        if arrays is None:
            raise BadInput(f"Workload {self.pk} has been deleted.", "workload.id")
        return Traffic.from_bytes(arrays)


def _preview(traffic: Traffic) -> list[dict[str, Any]]:
    times = traffic.arrival_us
    return [
        {
            "arrival_s": None if times is None else int(times[index]) / 1e6,
            "input_tokens": int(traffic.input_tokens[index]),
            "output_tokens": int(traffic.output_tokens[index]),
        }
        for index in range(len(traffic))
    ]
