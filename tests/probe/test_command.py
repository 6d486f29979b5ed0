"""The probe as a user runs it, on the CPU."""

import json
import lzma
import subprocess
import sys

import pytest

from profiling.costs import formats
from profiling.latency import shipped
from profiling.probe import engines, plans
from tests import sglang_environment
from tests.probe.configs import TINY

WITHOUT_DJANGO = (
    "import runpy, sys; sys.modules['django'] = None; "
    "runpy.run_module('profiling.probe', run_name='__main__')"
)

pytestmark = pytest.mark.slow


def probe(*words):
    command = [sys.executable, "-c", WITHOUT_DJANGO, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def write(path, data):
    path.write_text(json.dumps(data))
    return path


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    done = probe("trace", write(tmp_path_factory.mktemp("trace") / "config.json", TINY))
    assert done.returncode == 0, done.stderr
    limits = {"tokens": 16, "requests": 4, "context": 64}
    tasks = [
        {
            "signature": entry["signature"],
            "model": "tiny",
            "recipe": entry["recipe"],
            "limits": limits,
        }
        for entry in json.loads(done.stdout)["operations"]
        if entry["recipe"]["kind"] == "program"
    ]
    about = {"gpu": "CPU", "device_names": ["CPU"], "engine": "vllm", "engine_version": "0.26.0"}
    return {"format": "dooly-plan", "version": 1, **about, "models": {"tiny": TINY}, "tasks": tasks}


def test_an_interrupted_run_resumes_and_measures_each_signature_once(plan, tmp_path):
    out, path = tmp_path / "results.jsonl", write(tmp_path / "plan.json", plan)
    assert probe("run", path, "--out", out).returncode == 0
    first = out.read_text().splitlines()
    out.write_text("\n".join(first[:4]) + "\n" + first[4][:30])
    assert probe("run", path, "--out", out).returncode == 0
    assert out.read_text().splitlines()[:4] == first[:4]
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert formats.parse(formats.Header, lines[0]).provenance.device_name == "CPU"
    measured = [formats.parse(formats.Measured, line) for line in lines if "type" in line]
    assert len({line.signature.id for line in measured}) == len(measured) == len(plan["tasks"])


def test_a_signature_that_fails_is_named_and_the_others_are_kept(plan, tmp_path):
    good, bad = json.loads(json.dumps(plan["tasks"][:2]))
    bad["recipe"]["program"]["steps"][-1]["op"] = "aten.no_such.default"
    done = probe("run", write(tmp_path / "plan.json", {**plan, "tasks": [bad, good]}))
    lines = {line["type"]: line for line in map(json.loads, done.stdout.splitlines()[1:])}
    assert done.returncode == 1
    assert lines["failed"]["signature"] == bad["signature"]
    assert "no_such" in lines["failed"]["error"]
    assert lines["measured"]["signature"] == good["signature"]


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"gpu": "H100-SXM", "device_names": ["an H100"]}, "the plan is for H100-SXM, but"),
        ({"engine_version": "0.1"}, "the plan is for vllm 0.1, but"),
        ({"engine": "other"}, "there is no engine 'other'; choose vllm or sglang"),
        ({"engine": "sglang"}, "SGLang is not installed"),
        ({"version": 2}, "plan version 2 is not supported"),
        ({"format": "other"}, "not a plan"),
        ({"tasks": [{}]}, "lacks a task's signature"),
    ],
)
def test_a_plan_that_cannot_run_here_is_refused(plan, tmp_path, change, cause):
    done = probe("run", write(tmp_path / "plan.json", {**plan, **change}))
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr.splitlines()[-1]


def test_a_task_is_left_out_only_where_all_the_libraries_it_names_are_the_same():
    machine = {"libraries": {"torch": "2.11.0", "cuda": "13.0", "triton": "3.6.0"}}
    same, other = ({"unless_libraries": {"torch": "2.11.0", "cuda": v}} for v in ("13.0", "12.8"))
    plain = [{}, {"unless_libraries": {}}, {"unless_libraries": None}]
    assert plans.needed([same, other, *plain], machine) == [other, *plain]


def test_an_engines_own_python_runs_the_probe_without_having_dooly(monkeypatch, tmp_path):
    monkeypatch.setenv("DOOLY_SGLANG_PYTHON", str(sglang_environment.PYTHON))
    about = {"gpu": "CPU", "device_names": ["CPU"], "engine": "sglang", "engine_version": "0.1"}
    plan = {"format": "dooly-plan", "version": 1, **about, "models": {}, "tasks": []}
    command = [*engines.probe_command("sglang"), "run", write(tmp_path / "plan.json", plan)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert "the plan is for sglang 0.1, but this machine has sglang 0." in done.stderr


def test_results_never_overwrite_another_file(plan, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    done = probe("run", write(tmp_path / "plan.json", plan), "--out", notes)
    assert "something other than this plan's results" in done.stderr
    assert notes.read_text() == "mine"


def test_the_shipped_trace_of_llama_is_what_the_tracer_gives_today(tmp_path):
    with lzma.open(shipped.DATA / "models.jsonl.xz", "rt") as lines:
        models = {entry["name"]: entry for entry in map(json.loads, lines)}
    llama = models["meta-llama/Meta-Llama-3.1-8B"]
    done = probe("trace", write(tmp_path / "config.json", llama["config"]))
    assert json.loads(done.stdout) == llama["traces"][0]
