"""The routes of models, GPUs and signatures, under /api/v1/."""

from typing import Any

import django_filters
from django.db.models import Prefetch, QuerySet
from rest_framework import mixins, routers
from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ReadOnlyModelViewSet

from dooly_web.errors import describe
from profiling.costs.errors import Question
from profiling.latency import serializers, tasks
from profiling.latency.models import Gpu, ServedModel, Signature, Sweep, Trace


class ModelViewSet(mixins.CreateModelMixin, mixins.DestroyModelMixin, ReadOnlyModelViewSet):
    """A new model is traced on a worker; its `status` then becomes `traced` or `failed`."""

    queryset = ServedModel.objects.prefetch_related(
        Prefetch("traces", Trace.objects.defer("operations"))
    )
    filterset_fields = ["name", "status", "shipped"]

    def get_serializer_class(self) -> Any:
        whole = self.action == "retrieve"
        return serializers.ModelDetailSerializer if whole else serializers.ModelSerializer

    def create(self, request: Request, *args: Any, **options: Any) -> Response:
        """Where only the name says that the weights are quantized, the 400 has a `question`."""
        try:
            return super().create(request, *args, **options)
        except Question as error:
            question = {"field": error.field, "text": error.text, "choices": error.choices}
            return Response({**describe(error), "question": question}, 400)

    def perform_create(self, serializer: Any) -> None:
        tasks.queue_trace(serializer.save())

    def perform_destroy(self, instance: ServedModel) -> None:
        if instance.shipped:
            raise PermissionDenied("A model that comes with Dooly cannot be deleted.")
        instance.delete()


class GpuViewSet(mixins.CreateModelMixin, mixins.UpdateModelMixin, ReadOnlyModelViewSet):
    """The catalog. A GPU with no measurements is estimated from these figures."""

    queryset = Gpu.objects.all()
    serializer_class = serializers.GpuSerializer
    filterset_fields = ["name", "compute_capability", "nvlink"]
    lookup_field = "name"
    lookup_value_regex = r"[\w.\- ]+"


class SignatureFilter(django_filters.FilterSet):
    model = django_filters.CharFilter(
        "traces__model__name", distinct=True, label="Run by the model of this name."
    )
    gpu = django_filters.CharFilter(method="measured_on", label="Measured on this GPU.")

    class Meta:
        model = Signature
        fields = ["op", "axis"]

    def measured_on(self, signatures: QuerySet[Signature], _: str, gpu: str) -> QuerySet[Signature]:
        sweeps = Sweep.objects.usable().filter(run__gpu__name=gpu)
        return signatures.filter(id__in=sweeps.values("signature"))


class SignatureViewSet(ReadOnlyModelViewSet):
    """Whatever is traced or measured. One signature comes with all its points."""

    queryset = Signature.objects.all()
    filterset_class = SignatureFilter
    lookup_value_regex = r"[\w\-]+"

    def get_queryset(self) -> QuerySet[Signature]:
        related = ["sweeps__run__gpu", "sweeps__measurements"] if self.action == "retrieve" else []
        return super().get_queryset().prefetch_related(*related)

    def get_serializer_class(self) -> Any:
        whole = self.action == "retrieve"
        return serializers.SignatureDetailSerializer if whole else serializers.SignatureSerializer


router = routers.SimpleRouter()
router.register("models", ModelViewSet, basename="api-model")
router.register("gpus", GpuViewSet, basename="api-gpu")
router.register("signatures", SignatureViewSet, basename="api-signature")
