"""Hosts that exist only as the reports that they send, and users who belong to a group."""

import uuid
from dataclasses import replace
from datetime import timedelta

from django.contrib.auth.models import Group, User
from django.db.models import F
from rest_framework.test import APIClient

from profiling.costs.engines import VLLM
from profiling.costs.formats import digest
from profiling.runner import dispatch, messages, reports
from profiling.runner.models import Assignment, Host
from tests.latency.fixtures import TINY
from tests.latency.made_up import results

ON_H200 = replace(TINY, gpu="H200-SXM")


def send(**report):
    return reports.apply(messages.REPORT.validate_python(report))


class FakeHost:
    def __init__(
        self, name, device="NVIDIA H200", count=1, version="0.26.0", backends=None, **engines
    ):
        self.name, self.device, self.count = name, device, count
        self.engines = ({"vllm": version} if version else {}) | engines
        self.backends = backends or list(VLLM.backends)
        self.restart()

    def restart(self):
        self.session = uuid.uuid4().hex
        self.beat()

    def beat(self, holding=None, **more):
        """Returns the assignments that it is told to stop."""
        gpus = [{"uuid": f"GPU-{n}", "name": self.device} for n in range(self.count)]
        gpus[0]["assignment"] = holding and holding.assignment
        about = {"host": digest(self.name)[:32], "session": self.session, "name": self.name}
        has = {"engines": self.engines, "backends": self.backends, "gpus": gpus}
        return send(kind="heartbeat", cpu="A CPU", **about, **has, **more)


def orders():
    """What the server sends now."""
    return [order for _, order in dispatch.assign()]


def report_results(order, count=None, change=lambda header, line: None):
    header, *lines = results(order.plan, run=str(order.assignment))
    for line in lines[:count]:
        change(header, line)
        send(kind="result", assignment=order.assignment, header=header, line=line)


def end(order, status=0, **more):
    send(kind="ended", assignment=order.assignment, status=status, **more)


def work_until_idle():
    while sent := orders():
        for order in sent:
            report_results(order)
            end(order)


def let_a_minute_pass():
    Host.objects.update(last_seen=F("last_seen") - timedelta(minutes=1))
    Assignment.objects.update(last_heard=F("last_heard") - timedelta(minutes=1))
    dispatch.release_silent()


def member(group):
    """A client that is logged in as a member of staff in that group."""
    user, _ = User.objects.get_or_create(username=group.lower(), is_staff=True)
    user.groups.add(Group.objects.get(name=group))
    client = APIClient()
    client.force_login(user)
    return client
