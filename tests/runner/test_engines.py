"""Jobs go to a host that has their engine and version."""

import json
from dataclasses import replace

import pytest

from profiling.costs.coverage import availability
from profiling.costs.engines import SGLANG
from profiling.runner import dispatch, jobs, progress
from profiling.runner.host import machine
from profiling.runner.host.execution import Execution
from profiling.runner.messages import Device
from tests.latency import made_up
from tests.runner.hosts import ON_H200, FakeHost, end, member, work_until_idle
from tests.sglang_environment import PYTHON

pytestmark = pytest.mark.usefixtures("tiny", "without_vllm")


def test_an_sglang_job_waits_for_a_host_with_sglang_which_traces_and_measures():
    FakeHost("vllm only")
    config = {"model": ON_H200.model, "gpu": ON_H200.gpu, "engine": "sglang"}
    client = member("Operator")
    made = client.post("/api/v1/jobs/", {"config": config}).json()
    assert "A host with sglang, to trace" in made["waiting_for"] and not dispatch.assign()
    FakeHost("both", backends=list(SGLANG.backends), sglang="0.5.17")
    [(host, order)] = dispatch.assign()
    assert (host.name, order.trace.engine) == ("both", "sglang")
    end(order, trace=json.dumps(made_up.trace(**made_up.SGLANG)))
    work_until_idle()
    job = client.get(f"/api/v1/jobs/{made['id']}/").json()
    assert job["status"] == "done" and {task["host"] for task in job["plan"]} == {"both"}
    assert client.post("/api/v1/checks/", config).json()["status"] == "measured"
    assert availability(ON_H200).status == "estimated"


def test_a_newer_worker_traces_and_measures_only_the_jobs_of_its_version():
    FakeHost("newer", version="0.35.0")
    usual = jobs.create(ON_H200)
    assert "engine_version chooses" in progress.waiting_for(usual) and not dispatch.assign()
    newer = replace(ON_H200, engine_version="0.35.0")
    jobs.create(newer)
    [(_, order)] = dispatch.assign()
    end(order, trace=json.dumps(made_up.trace(engine_version="0.35.0")))
    work_until_idle()
    assert availability(newer).status == "measured"
    assert availability(replace(ON_H200, engine_version="0.26.0")).status == "estimated"


def test_a_host_offers_each_engine_from_its_own_environment(monkeypatch):
    assert list(machine.engines()) == ["vllm"]
    monkeypatch.setenv("DOOLY_SGLANG_PYTHON", str(PYTHON))
    assert machine.engines()["sglang"] == "0.5.17"
    assert set(SGLANG.backends) < set(machine.backends())


def test_an_order_runs_in_the_python_of_its_engine(monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$@"')
    python.chmod(0o755)
    monkeypatch.setenv("DOOLY_SGLANG_PYTHON", str(python))
    FakeHost("a", sglang="0.5.17")
    jobs.create(replace(ON_H200, engine="sglang", attention_backend="fa3", block_size=1))
    [(_, order)] = dispatch.assign()
    ended = Execution(order, Device(uuid="CPU", name="CPU"), tmp_path / "lock", print).run()
    assert ended.status == 0 and "--engine=sglang" in ended.trace.split()
