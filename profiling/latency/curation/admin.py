"""The curator's pages. Nothing here edits a row: each change goes through `changes`."""

import re
from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.core.exceptions import PermissionDenied
from django.db.models import Count, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html

from profiling.costs import snapshot
from profiling.costs.errors import BadData
from profiling.latency.curation import changes, review, suspects
from profiling.latency.curation.models import Change
from profiling.latency.dimensions import dimensions, swept
from profiling.latency.models import Measurement, Run, Signature

admin.site.site_header = admin.site.site_title = "Dooly"
admin.site.enable_nav_sidebar = False  # The lists need the width.


class ReadOnlyAdmin(admin.ModelAdmin):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class ReasonForm(ActionForm):
    why = forms.CharField(label="Why:", required=False)  # `changes` asks for it, in better words.


def curate(request: HttpRequest, change: Callable[..., Change | None], *arguments: Any) -> None:
    """Make a change in the user's name, and tell them how it went."""
    try:
        made = change(*arguments, who=request.user.get_username(), why=request.POST.get("why", ""))
    except BadData as error:
        messages.error(request, str(error))
    else:
        if made:
            messages.success(request, f"{made}.")
        else:
            messages.warning(request, "There was nothing to change.")


def all_flags(signature: str | None = None) -> dict[int, list[str]]:
    known = snapshot.current()
    pools = [p for p in suspects.pools(known) if signature in (None, p.sweeps[0].signature_id)]
    return {key: flags for pool in pools for key, flags in suspects.flags(known, pool).items()}


class SuspectFilter(admin.SimpleListFilter):
    title = parameter_name = "suspect"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("any", "for any reason"), *((flag, flag) for flag in suspects.FLAGS)]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (wanted := self.value()):
            return queryset
        ids = [key for key, flags in all_flags().items() if wanted == "any" or wanted in flags]
        if queryset.model is Measurement:
            return queryset.filter(id__in=ids)
        points = Measurement.objects.filter(id__in=ids)
        return queryset.filter(id__in=points.values("sweep__signature"))


@admin.register(Signature)
class SignatureAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "axis", "points", "suspect_points"]
    list_filter = [SuspectFilter, "sweeps__run__gpu", "axis", "op"]
    search_fields = ["id", "op", "dims", "attrs", "traces__model__name"]
    search_help_text = "An operation, a size, a backend, a model that runs it, or its id."
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER

    @admin.display(description="points")
    def points(self, signature: Signature) -> int:
        return Measurement.objects.filter(sweep__signature=signature).count()

    @admin.display(description="suspect")
    def suspect_points(self, signature: Signature) -> int | None:
        return len(all_flags(signature.id)) or None

    def change_view(self, request: HttpRequest, object_id: str, *_: Any, **__: Any) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if (signature := self.get_object(request, object_id)) is None:
            raise Http404
        if request.method == "POST":
            if not request.user.has_perm("latency.change_measurement"):
                raise PermissionDenied
            ids = [key for key in request.POST.getlist("point") if re.fullmatch(r"\d{1,18}", key)]
            points = Measurement.objects.filter(sweep__signature=signature, id__in=ids)
            curate(request, changes.set_excluded, points, "restore" not in request.POST)
            return redirect(request.path)
        context = {
            **self.admin_site.each_context(request),
            "title": signature.op,
            "opts": self.opts,
            "signature": signature,
            "dims": dimensions(signature.subject.signature),
            "swept": swept(signature.subject.signature),
            "sections": review.sections(signature),
            "history": signature.changes.all()[:100],
        }
        return TemplateResponse(request, "curation/signature.html", context)


@admin.register(Measurement)
class MeasurementAdmin(ReadOnlyAdmin):
    list_display = ["signature", "gpu", "position", "median_ms", "spread_ms", "flags", "state"]
    list_display_links = None
    list_filter = [SuspectFilter, "excluded", "sweep__run__gpu", "sweep__run"]
    list_select_related = ["sweep__signature", "sweep__run__gpu"]
    search_fields = ["sweep__signature__id", "sweep__signature__op", "sweep__signature__dims"]
    show_facets = admin.ShowFacets.NEVER
    action_form = ReasonForm
    actions = ["exclude_points", "restore_points"]

    def has_curate_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("latency.change_measurement")

    def signature(self, point: Measurement) -> str:
        signature = point.sweep.signature
        url = reverse("admin:latency_signature_change", args=[signature.id])
        return format_html('<a href="{}" title="{}">{}</a>', url, signature, signature.op)

    @admin.display(description="GPU")
    def gpu(self, point: Measurement) -> str:
        return point.sweep.run.gpu.name

    def position(self, point: Measurement) -> str:
        return changes.position(point)

    def flags(self, point: Measurement) -> str:
        return ", ".join(all_flags(point.sweep.signature_id).get(point.id, []))

    def state(self, point: Measurement) -> str:
        return "excluded" if point.excluded else "retired" if point.sweep.run.retired else "in use"

    @admin.action(description="Exclude these points", permissions=["curate"])
    def exclude_points(self, request: HttpRequest, points: QuerySet[Measurement]) -> None:
        curate(request, changes.set_excluded, points, True)

    @admin.action(description="Restore these points", permissions=["curate"])
    def restore_points(self, request: HttpRequest, points: QuerySet[Measurement]) -> None:
        curate(request, changes.set_excluded, points, False)


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin):
    list_display = ["date", "gpu", "engine", "engine_version", "host_cpu", "sweeps", "state"]
    list_filter = ["retired", "gpu", "engine", "engine_version"]
    search_fields = ["id", "host_cpu", "driver"]
    action_form = ReasonForm
    actions = ["retire", "reinstate", "retire_version", "reinstate_version"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return super().get_queryset(request).annotate(num_sweeps=Count("sweeps"))

    def has_curate_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("latency.change_run")

    def sweeps(self, run: Any) -> int:
        return int(run.num_sweeps)

    def state(self, run: Run) -> str:
        return "retired" if run.retired else "in use"

    @admin.action(description="Retire these runs", permissions=["curate"])
    def retire(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        curate(request, changes.set_retired, runs, True)

    @admin.action(description="Reinstate these runs", permissions=["curate"])
    def reinstate(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        curate(request, changes.set_retired, runs, False)

    @admin.action(description="Retire every run of their engine versions", permissions=["curate"])
    def retire_version(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        self.retire(request, changes.of_same_engine_version(runs))

    @admin.action(description="Reinstate every run of their versions", permissions=["curate"])
    def reinstate_version(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        self.reinstate(request, changes.of_same_engine_version(runs))


@admin.register(Change)
class ChangeAdmin(ReadOnlyAdmin):
    list_display = ["when", "who", "action", "what", "why"]
    list_filter = ["action", "who"]
    exclude = ["targets"]
    search_fields = ["what", "why", "signatures__id"]
