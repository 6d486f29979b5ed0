"""The permission groups. They are made once, and are then the operator's to change."""

from typing import Any

from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

APPS = ("latency", "curation", "runner")
GROUPS = {
    "Viewer": [],  # Every group may view.
    "Operator": [
        "add_servedmodel", "change_servedmodel", "delete_servedmodel", "add_gpu", "change_gpu",
        "add_job", "change_job", "delete_host",
    ],
    "Curator": ["change_measurement", "change_run", "add_job", "change_job"],
}  # fmt: skip


def create_groups(using: str, **_: Any) -> None:
    if Permission.objects.exclude(content_type__app_label__in=APPS).exists():
        return  # Django makes those once this has ended, so a group that is gone was deleted.
    for label in APPS:  # Django makes them too, but only after this runs.
        create_permissions(apps.get_app_config(label), verbosity=0, using=using)
    own = Permission.objects.filter(content_type__app_label__in=APPS)
    for name, more in GROUPS.items():
        group = Group.objects.get_or_create(name=name)[0]
        if not group.permissions.exists():
            viewing = own.filter(codename__startswith="view_")
            group.permissions.set(viewing | own.filter(codename__in=more))
