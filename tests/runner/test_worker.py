"""A worker and the coordinator in this process, joined by the broker that needs no services."""

import os
import sys
import threading
import uuid

import pytest
from django.core.management import CommandError, call_command

from profiling.costs.configuration import Configuration
from profiling.costs.coverage import availability
from profiling.latency.models import Run, ServedModel
from profiling.runner import broker, dispatch, jobs, messages, progress
from profiling.runner.coordinator import Coordinator
from profiling.runner.host import machine
from profiling.runner.host.worker import Worker
from profiling.runner.models import Host
from tests.runner.hosts import ON_H200
from tests.services import free_port, until

SMI = """#!/bin/sh
case $1 in
  --query-gpu=index*) echo "0, GPU-$ID-a, NVIDIA H200, 143771"
    echo "1, GPU-$ID-b, NVIDIA L4, [N/A]";;
  --query-gpu=uuid*) echo "GPU-$ID-a, ${USED:-1}";;
  *) [ -z "$PID" ] || echo "GPU-$ID-a, $PID";;
esac
"""

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def gpus(tmp_path, monkeypatch, settings):
    """A stand-in nvidia-smi, which shows an H200 and an L4."""
    script = tmp_path / "nvidia-smi"
    script.write_text(SMI)
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ID", uuid.uuid4().hex)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings.DOOLY_HOME = tmp_path
    return script


class Pair:
    """Each turn does once what the coordinator and the Celery worker do for ever."""

    def __init__(self, connection, coordinator):
        self.connection, self.coordinator = connection, coordinator
        self.worker = Worker("here", lambda message: None)
        self.inbox = connection.SimpleQueue(broker.REPORTS, no_ack=True, accept=["json"])
        self.orders = connection.SimpleQueue(broker.orders_queue(self.worker.id), no_ack=True)
        self.worker.outbox.thread.start()

    def turn(self):
        self.coordinator.read(self.inbox, self.connection)
        for host, order in dispatch.assign():
            for _ in range(2):  # A broker may deliver twice.
                text = order.model_dump_json()
                self.coordinator.send(self.connection, host.id, messages.START_TASK, text)
        while self.orders.qsize():
            message = self.orders.get_nowait()
            starts = message.headers["task"] == messages.START_TASK
            (self.worker.start if starts else self.worker.stop)(*message.payload[0])

    def until(self, condition):
        return until(lambda: self.turn() or condition())

    def finish(self, job):
        self.until(lambda: job.refresh_from_db() or job.is_finished and not self.is_busy())
        self.turn()

    def is_busy(self):
        return any(gpu["assignment"] for gpu in Host.objects.get().gpus)


@pytest.fixture
def pair(tiny, fake_probe):
    coordinator = Coordinator()
    with coordinator.app.connection_for_write() as connection:
        joined = Pair(connection, coordinator)
        yield joined
        joined.worker.stop_all()
        joined.worker.outbox.close()


def test_a_worker_traces_and_measures_a_new_model(pair):
    ServedModel.objects.create(name="acme/new", config={"model_type": "tiny", "hidden_size": 2048})
    job = jobs.create(Configuration("acme/new", "H200-SXM"))
    pair.finish(job)
    assert (job.status, job.warnings) == ("done", [])
    assert availability(job.configuration).status == "measured"
    assert job.assignments.count() == len(pair.worker.seen)


def test_a_probe_that_crashes_loses_only_what_it_had_not_written(pair, monkeypatch):
    monkeypatch.setenv("FAKE_PROBE", "crash")
    job = jobs.create(ON_H200, skip=["host_*"])
    pair.finish(job)
    assert job.status == "done"
    assert "ended with status 139" in job.log and "Not a result" in job.log


def test_cancelling_ends_the_probe(pair, monkeypatch):
    says_its_gpu = (
        "import os, sys, time; print('On', os.environ['CUDA_VISIBLE_DEVICES'], file=sys.stderr)"
    )
    command = [sys.executable, "-c", f"{says_its_gpu}; time.sleep(600)"]
    monkeypatch.setattr("profiling.probe.engines.probe_command", lambda _: command)
    job = jobs.create(Configuration("acme/tiny", "L4"))
    pair.until(lambda: job.refresh_from_db() or "here: On 1" in job.log)
    jobs.cancel(job)
    [(execution, thread)] = pair.worker.executions.values()
    pair.until(lambda: not thread.is_alive())
    assert execution.process.returncode < 0


def test_a_job_waits_while_another_process_is_on_its_gpu(pair, monkeypatch):
    monkeypatch.setattr("profiling.runner.host.execution.LEAVING_S", 0)
    monkeypatch.setenv("PID", "4242")
    job = jobs.create(ON_H200, only=["linear"])
    pair.until(lambda: job.refresh_from_db() or "pid 4242" in (progress.waiting_for(job) or ""))
    assert not dispatch.assign() and not job.tasks.exclude(status="queued", attempts=0).exists()
    monkeypatch.delenv("PID")
    for device in pair.worker.devices.values():
        device.warning = machine.other_use(device)  # As the worker's watch does.
    pair.finish(job)
    assert (job.status, job.warnings) == ("done", [])


def test_a_process_that_comes_during_a_probe_retires_its_run(pair, monkeypatch):
    monkeypatch.setattr("profiling.runner.host.execution.LEAVING_S", 0)
    looks = iter([None])
    monkeypatch.setattr(machine, "other_use", lambda _: next(looks, "Another process is there."))
    job = jobs.create(ON_H200, only=["linear"])
    pair.until(lambda: job.refresh_from_db() or job.warnings)
    assert job.status == "queued"
    assert Run.objects.get(gpu__name="H200-SXM").retired


def test_the_profile_command_refuses_a_gpu_in_use(tiny, dooly, fake_probe, monkeypatch):
    monkeypatch.setenv("PID", "4242")
    with pytest.raises(CommandError, match="pid 4242.*CUDA_VISIBLE_DEVICES"):
        dooly("profile", "acme/tiny", "--gpu", "H200-SXM")
    assert not Run.objects.filter(gpu__name="H200-SXM").exists()


def test_messages_that_make_no_sense_are_dropped(pair):
    for junk in ("text", {"kind": "heartbeat"}, {"kind": "log", "version": 2}):
        pair.inbox.put(junk)
    pair.inbox.put("{", content_type="application/json")
    pair.inbox.put({"kind": "log"}, serializer="pickle")
    pair.worker.start("{}")
    pair.until(lambda: Host.objects.exists() and not pair.inbox.qsize())
    assert not pair.worker.executions


def test_memory_in_use_betrays_a_process_that_a_container_hides(monkeypatch):
    h200, l4 = machine.devices()
    assert machine.other_use(h200) is None
    monkeypatch.setenv("USED", "9000")
    assert machine.other_use(h200) == "Another process is using the GPU (9,000 MiB)."
    assert machine.other_use(l4) is None


@pytest.mark.parametrize(
    ("visible", "names"),
    [("1", ["NVIDIA L4"]), ("GPU-", ["NVIDIA H200", "NVIDIA L4"]), ("", ["CPU"])],
)
def test_a_worker_offers_only_the_visible_gpus(monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [device.name for device in machine.devices()] == names


def test_a_gpu_has_one_worker(monkeypatch):
    first, refusals = Worker("first", print), []

    def start_second(**_):
        with pytest.raises(CommandError, match="already has the NVIDIA H200") as refusal:
            Worker("second", print).run()
        refusals.append(refusal)
        return threading.Thread()

    monkeypatch.setattr(first, "watch", lambda: None)
    monkeypatch.setattr(first.app, "set_current", lambda: None)
    monkeypatch.setattr(first.app, "WorkController", start_second)
    first.run()
    assert refusals


def test_a_broken_driver_is_named(gpus):
    gpus.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    with pytest.raises(CommandError, match="nvidia-smi failed: Driver/library version mismatch"):
        call_command("worker")


def test_a_broker_that_is_not_there_is_named_without_its_password(settings):
    settings.HOST_BROKER_URL = f"redis://:secret@127.0.0.1:{free_port()}/0"
    with pytest.raises(CommandError, match="Cannot reach the broker at redis://") as refusal:
        call_command("worker")
    assert "secret" not in str(refusal.value)
