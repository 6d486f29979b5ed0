import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from rest_framework.test import APIClient

from profiling.costs.coverage import availability
from profiling.costs.errors import CannotAnswer, TraceNeeded
from profiling.latency import checkpoints, tasks, tracing
from profiling.latency.models import ServedModel
from simulation.costing import costing_for

URL = "/api/v1/models/"
CONFIG = {"model_type": "tiny", "hidden_size": 2048}


class Hub(BaseHTTPRequestHandler):
    """acme/open has the server's `files`: JSON, or a status to fail with."""

    def do_GET(self):
        file = self.path.rpartition("/")[2]
        held = self.server.files.get(file, 404)
        self.server.tokens.append(self.headers["Authorization"])
        status, headers, body = {
            "open": (held, {}, "") if isinstance(held, int) else (200, {}, json.dumps(held)),
            "moved": (307, {"Location": f"/acme/open/resolve/main/{file}"}, ""),
            "gated": (401, {"X-Error-Code": "GatedRepo"}, ""),
            "bare": (404, {"X-Error-Code": "EntryNotFound"}, ""),
            "busy": (503, {}, ""),
            "garbled": (200, {}, "<html>"),
        }.get(self.path.split("/")[2], (401, {"X-Error-Code": "RepoNotFound"}, ""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def point_hub_at(monkeypatch, port):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.tokens = {"config.json": CONFIG}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(monkeypatch, server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def add(tiny, admin_user, monkeypatch, django_capture_on_commit_callbacks):
    """Posts a model and lets the worker finish. Returns the refusal, or the model as it then is."""
    monkeypatch.setattr(tasks.trace_model, "delay", tasks.trace_model)
    client = APIClient()
    client.force_authenticate(admin_user)

    def post(**body):
        with django_capture_on_commit_callbacks(execute=True):
            answer = client.post(URL, json.dumps(body), content_type="application/json")
        if answer.status_code == 400:
            return answer.json()["errors"][0] | {"question": answer.json().get("question")}
        assert answer.status_code == 201
        return client.get(f"{URL}{answer.json()['id']}/").json()

    return post


def test_a_config_is_traced_and_can_then_be_estimated(add, tiny, fake_probe):
    model = add(name="acme/new", config=CONFIG)
    assert (model["status"], model["traces"][0]["num_layers"]) == ("traced", 4)
    assert availability(replace(tiny, model="acme/new")).status == "estimated"


@pytest.mark.parametrize("name", ["acme/open", "acme/moved"])
def test_a_name_alone_is_fetched_from_the_hub(add, fake_probe, name):
    model = add(name=name)
    assert (model["status"], model["config"]) == ("traced", CONFIG)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/gated", "is gated"),
        ("acme/missing", "The Hub has no model acme/missing"),
        ("acme/bare", "has no config.json"),
        ("acme/busy", "answered 503"),
        ("acme/garbled", "not valid JSON"),
        ("../acme/open", "NAME or ORG/NAME"),
    ],
)
def test_each_failure_of_the_hub_has_its_own_message(add, name, message):
    assert message in add(name=name)["message"]
    assert not ServedModel.objects.filter(name=name).exists()


def test_the_hub_gets_the_token_that_the_user_logged_in_with(add, hub, fake_probe, tmp_path):
    (tmp_path / "token").write_text("hf_made_up\n")
    add(name="acme/open")
    assert set(hub.tokens) == {"Bearer hf_made_up"}


def test_an_unreachable_hub_has_its_own_message(add, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_hub_at(monkeypatch, deaf.getsockname()[1])
        assert "cannot be reached" in add(name="acme/open")["message"]


@pytest.mark.parametrize(
    "config",
    [
        [],
        "config.json",
        {"hidden_size": 1},
        {**CONFIG, "num_hidden_layers": 10**9},
        {**CONFIG, "text_config": {"num_hidden_layers": -1}},
        {**CONFIG, "rope_theta": float("nan")},
        {**CONFIG, "hidden_act": "\0"},
        {**CONFIG, "padding": "x" * 2**20},
    ],
)
def test_what_is_no_config_is_refused(add, config):
    assert add(name="acme/new", config=config)["field"] == "config"


def test_a_config_may_hold_infinity(add, fake_probe):
    model = add(name="acme/new", config={**CONFIG, "time_step_limit": [0, float("inf")]})
    assert model["config"]["time_step_limit"][1] > 1e38


def test_a_model_that_the_engine_refuses_fails_with_the_reason_and_can_be_corrected(
    add, fake_probe
):
    model = add(name="acme/new", config={"model_type": "odd"})
    assert (model["status"], model["error"]) == ("failed", "The engine cannot build this")
    assert add(name="acme/new", config=CONFIG)["status"] == "traced"


def test_a_traced_model_is_not_overwritten(add, tiny):
    assert "another config" in add(name=tiny.model, config=CONFIG)["message"]
    assert add(name=tiny.model)["status"] == "traced"


def test_without_vllm_a_model_says_what_to_install_and_is_traced_once_it_is(
    add, fake_probe, monkeypatch, django_capture_on_commit_callbacks
):
    monkeypatch.setattr("profiling.probe.engines.is_offered", lambda _: False)
    assert "pip install vllm==0.26.0" in add(name="acme/new", config=CONFIG)["error"]
    monkeypatch.setattr("profiling.probe.engines.is_offered", lambda engine: engine == "vllm")
    with django_capture_on_commit_callbacks(execute=True):
        tasks.queue_untraced()
    assert ServedModel.named("acme/new").status == "traced"


def test_a_fine_tune_of_a_known_model_needs_no_vllm(add, tiny, without_vllm):
    config = {**ServedModel.named(tiny.model).config, "eos_token_id": 7}
    assert add(name="acme/tuned", config=config)["status"] == "traced"
    assert availability(replace(tiny, model="acme/tuned")).status == "measured"


def test_adding_a_model_takes_a_login_and_the_permission(db, django_user_model):
    client, body = APIClient(), {"name": "acme/new", "config": CONFIG}
    assert client.post(URL, body).status_code == 401
    client.force_authenticate(django_user_model.objects.create_user("viewer"))
    assert client.post(URL, body).status_code == 403


def test_other_settings_are_traced_on_demand(tiny, fake_probe):
    eager = replace(tiny, tensor_parallel_size=2, enforce_eager=True)
    assert availability(eager).status == "untraced"
    with pytest.raises(TraceNeeded):
        costing_for(eager)
    tracing.ensure_trace(eager)
    assert costing_for(eager).trace.settings["enforce_eager"]


def test_the_engines_refusal_is_remembered_but_a_killed_trace_is_not(tiny, fake_probe, monkeypatch):
    wide = replace(tiny, tensor_parallel_size=8)
    monkeypatch.setenv("FAKE_PROBE", "killed")
    with pytest.raises(CannotAnswer, match="status 137"):
        tracing.ensure_trace(wide)
    assert availability(wide).status == "untraced"
    monkeypatch.delenv("FAKE_PROBE")
    with pytest.raises(CannotAnswer, match="tensor_parallel_size=8: The engine cannot build"):
        tracing.ensure_trace(wide)
    assert (availability(wide).status, availability(tiny).status) == ("impossible", "measured")


def test_every_real_config_passes_the_first_check(shared):
    paths = list((shared / "models").glob("*.json"))
    assert paths
    assert all(checkpoints.read_file("config", path)["model_type"] for path in paths)


@pytest.mark.slow
def test_a_trace_ends_with_the_process_that_started_it_and_is_not_called_failed():
    script = """
import atexit, sys, threading, time
atexit.register(time.sleep, 0.5)  # Runs last, and gives the thread time to carry on.
import django; django.setup()
from profiling.latency import checkpoints, tracing
from profiling.costs.configuration import Configuration
from profiling.latency.models import ServedModel
import subprocess

class Announced(subprocess.Popen):
    def communicate(self, *args, **options):
        print(self.pid, flush=True)
        started.set()
        return super().communicate(*args, **options)

def trace():
    tracing._run_probe(ServedModel(config={}), Configuration("acme/tiny", "H100-SXM"))
    print("carried on", flush=True)

started, subprocess.Popen = threading.Event(), Announced
tracing.installed.probe_command = lambda _: [sys.executable, "-c", "import time; time.sleep(60)"]
threading.Thread(target=trace, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    pid, *rest = done.stdout.splitlines()
    assert rest == []
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
