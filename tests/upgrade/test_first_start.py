"""A start that is killed is finished by the next, which leaves an administrator's edits alone."""

import json
import subprocess
import sys

import pytest
from django.contrib.auth.models import Group, Permission, User

from dooly_web.migrating import migrate
from simulation.management.commands.serve import Command
from tests.serving import environment

pytestmark = pytest.mark.slow


def test_the_next_start_completes_whatever_a_kill_left(tmp_path):
    command = [sys.executable, "-m", "tests.upgrade.killed_starts", "25"]
    outcome = json.loads(subprocess.check_output(command, env=environment(tmp_path)))
    assert outcome["tried"] >= 10 and outcome["differing"] == []
    assert {"Viewer view_job", "Operator add_job", "Curator change_run"} <= set(outcome["grants"])


def grants():
    return {g.name: {p.codename for p in g.permissions.all()} for g in Group.objects.all()}


def test_groups_that_were_emptied_changed_or_deleted_stay_so(db):
    Group.objects.get(name="Viewer").permissions.clear()
    Group.objects.get(name="Operator").permissions.remove(
        Permission.objects.get(codename="add_job")
    )
    Group.objects.get(name="Curator").delete()
    edited = grants()
    Permission.objects.filter(codename="view_details").delete()  # As a killed upgrade leaves it.
    migrate()
    assert grants() == edited
    assert Permission.objects.filter(codename="view_details").exists()


def test_mending_keeps_a_group_that_was_set_up_by_hand_meanwhile(db):
    whole = grants()
    Permission.objects.exclude(codename="view_job").delete()
    Group.objects.exclude(name="Operator").delete()
    migrate()
    assert grants() == whole | {"Operator": {"view_job"}}


def test_no_admin_is_left_whose_password_was_never_shown(db, monkeypatch):
    monkeypatch.setattr(Command, "say", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        Command().create_first_user()
    assert not User.objects.exists()
