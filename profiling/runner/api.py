"""The routes of hosts and jobs. simulation.api.jobs adds the one that starts a job."""

from typing import Any

import django_filters
from django.db.models import Prefetch, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ReadOnlyModelViewSet

from dooly_web.errors import Conflict
from profiling.runner import jobs, progress
from profiling.runner.models import Host, HostQuerySet, Job, Task

TASKS = Prefetch("tasks", Task.objects.defer("spec").select_related("assignment__host"))


class DeviceSerializer(serializers.Serializer):
    uuid = serializers.CharField()
    name = serializers.CharField(help_text="As its driver reports it.")
    memory_bytes = serializers.IntegerField()
    busy = serializers.SerializerMethodField()
    warning = serializers.CharField(allow_null=True)

    def get_busy(self, device: dict[str, Any]) -> bool:
        return bool(device["assignment"])


class HostSerializer(serializers.ModelSerializer):
    online = serializers.BooleanField()
    gpus = DeviceSerializer(many=True)

    class Meta:
        model = Host
        fields = ["id", "name", "online", "last_seen", "cpu", "engines", "backends", "gpus"]


class TaskSerializer(serializers.ModelSerializer):
    host = serializers.CharField(source="assignment.host_name", allow_null=True)

    class Meta:
        model = Task
        fields = ["signature", "name", "status", "host", "expected_seconds", "points", "error"]


class JobSerializer(serializers.ModelSerializer):
    url = serializers.CharField(source="get_absolute_url")
    progress = serializers.SerializerMethodField()
    time_left_s = serializers.SerializerMethodField()
    waiting_for = serializers.SerializerMethodField()

    class Meta:
        model = Job
        fields = [
            "id", "url", "config", "limits", "only", "skip", "fresh", "status", "progress",
            "time_left_s", "waiting_for", "created", "started", "finished", "error", "warnings",
        ]  # fmt: skip

    def get_progress(self, job: Job) -> float:
        return progress.fraction_done(job)

    def get_time_left_s(self, job: Job) -> float | None:
        return progress.time_left_s(job)

    def get_waiting_for(self, job: Job) -> str | None:
        return progress.waiting_for(job)


class JobDetailSerializer(JobSerializer):
    plan = TaskSerializer(source="tasks", many=True)

    class Meta(JobSerializer.Meta):
        fields = [*JobSerializer.Meta.fields, "plan", "log"]


class HostFilter(django_filters.FilterSet):
    online = django_filters.BooleanFilter(method="is_online")

    class Meta:
        model = Host
        fields = ["name"]

    def is_online(self, hosts: HostQuerySet, _: str, wanted: bool) -> QuerySet[Host]:
        return hosts.online() if wanted else hosts.exclude(id__in=hosts.online())


class HostViewSet(ReadOnlyModelViewSet):
    """The machines that run `dooly worker`, or once did."""

    queryset = Host.objects.all()
    serializer_class = HostSerializer
    filterset_class = HostFilter


class JobFilter(django_filters.FilterSet):
    model = django_filters.CharFilter("config__model")
    gpu = django_filters.CharFilter("config__gpu")

    class Meta:
        model = Job
        fields = ["status"]


class MayChangeJobs(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        return request.user.has_perm("runner.change_job")


class JobViewSet(ReadOnlyModelViewSet):
    """Profiling jobs. One job comes with its plan and its log."""

    queryset = Job.objects.prefetch_related(TASKS)
    filterset_class = JobFilter
    lookup_value_regex = r"\d{1,18}"

    def get_queryset(self) -> QuerySet[Job]:
        rows = super().get_queryset()
        return rows.defer("log") if self.action == "list" else rows

    def get_serializer_class(self) -> Any:
        return JobSerializer if self.action == "list" else JobDetailSerializer

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], permission_classes=[MayChangeJobs])
    def cancel(self, request: Request, pk: str) -> Response:
        """Stop it, unless it has ended. What it has stored stays."""
        jobs.cancel(self.get_object())
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], permission_classes=[MayChangeJobs])
    def retry(self, request: Request, pk: str) -> Response:
        """Queue again what a failed or cancelled job still lacks."""
        if not jobs.retry(self.get_object()):
            raise Conflict("Only a failed or cancelled job can be retried.")
        return self.retrieve(request)
