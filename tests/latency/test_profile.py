import json
from dataclasses import replace

import pytest
from django.core.management import CommandError

from profiling.costs.configuration import DEFAULT_LIMITS
from profiling.costs.coverage import availability
from profiling.latency.models import Run, Sweep
from profiling.latency.planner import make_plan
from tests.latency.fixtures import TINY, add_model, measure

GPU = ("--gpu", "H100-SXM")


def planned(*configurations, **options):
    tasks = make_plan(configurations, **options).tasks.values()
    return sorted(task.operation.signature.op for task in tasks)


def test_a_model_of_the_same_shape_needs_no_measurement(tiny):
    add_model("acme/twin", layers=40)
    plan = make_plan([replace(tiny, model="acme/twin")])
    assert not plan.tasks
    assert {model for _, model in plan.accounts[0].reused} == {tiny.model}


def test_a_plan_holds_only_what_differs(tiny):
    add_model("acme/wordy", vocab=64000)
    assert planned(replace(tiny, model="acme/wordy")) == ["linear", "sampler"]
    other_backend = replace(tiny, attention_backend="TRITON_ATTN")
    assert planned(other_backend) == ["attention", "host_launch", "host_plan"]


def test_a_longer_context_measures_only_the_new_range(tiny):
    add_model("acme/long", context=32768)
    (task,) = make_plan([replace(tiny, model="acme/long")]).as_json()["tasks"]
    assert task["signature"]["op"] == "attention"
    assert (task["covered"]["context"], task["limits"]["context"]) == (8192, 32768)


def test_a_short_sweep_does_not_mark_a_signature_as_done(catalog):
    add_model()
    measure(TINY, limits={**DEFAULT_LIMITS, "tokens": 512})
    assert planned(TINY) == ["attention", "linear", "linear", "rms_norm"]


def test_models_in_one_plan_share_a_task_that_reaches_far_enough_for_both(catalog):
    add_model()
    add_model("acme/long", context=32768)
    tasks = make_plan([TINY, replace(TINY, model="acme/long")]).as_json()["tasks"]
    (attention,) = (task for task in tasks if task["signature"]["op"] == "attention")
    assert len(tasks) == len(planned(TINY))
    assert (attention["model"], attention["limits"]["context"]) == ("acme/long", 32768)


def test_another_gpu_or_a_retired_run_is_measured_anew(tiny):
    everything = planned(tiny, fresh=True)
    assert planned(replace(tiny, gpu="H200-SXM")) == everything
    run = Run.objects.get()
    run.retired = True
    run.save()
    assert planned(tiny) == everything


def test_the_plan_says_what_is_reused_and_how_long_the_rest_takes(dooly, tiny, tmp_path):
    add_model("acme/wordy", vocab=64000)
    said = dooly("profile", "acme/wordy", *GPU, "--plan", tmp_path / "plan.json")
    assert "2 new, 17 reused from acme/tiny" in said
    assert "about 4 s" in said
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (len(plan["tasks"]), list(plan["models"])) == (2, ["acme/wordy"])


def test_collectives_and_unwanted_operations_are_left_out(dooly, tiny, tmp_path):
    add_model(size=2)
    words = ("profile", tiny.model, *GPU, "--tensor-parallel-size", 2, "--plan", tmp_path / "p")
    assert "all_reduce" not in dooly(*words)
    assert "Signatures to measure: 1," in dooly(*words, "--only", "a*", "--skip", "linear")


def test_a_config_file_is_traced_and_measured_on_several_backends(
    dooly, catalog, fake_probe, tmp_path
):
    path = tmp_path / "acme--new.json"
    path.write_text('{"model_type": "tiny"}')
    dooly("profile", path, *GPU, "--attention-backend", "FLASH_ATTN", "FLASHINFER")
    for backend in ("FLASH_ATTN", "FLASHINFER"):
        configuration = replace(TINY, model="acme/new", attention_backend=backend)
        assert availability(configuration).status == "measured"
    assert "Nothing to measure" in dooly("profile", "acme/new", *GPU)


def test_a_crash_keeps_the_finished_signatures_and_the_next_run_resumes(
    dooly, catalog, fake_probe, monkeypatch
):
    add_model()
    total = len(planned(TINY))
    monkeypatch.setenv("FAKE_PROBE", "crash")
    with pytest.raises(CommandError, match=f"(?s)status 139.*not measured: {total - 3}"):
        dooly("profile", TINY.model, *GPU)
    assert Sweep.objects.count() == 3
    monkeypatch.delenv("FAKE_PROBE")
    dooly("profile", TINY.model, *GPU)
    assert Sweep.objects.count() == total


def test_an_operation_that_cannot_be_measured_fails_the_profile_by_name(
    dooly, catalog, fake_probe, monkeypatch
):
    add_model()
    monkeypatch.setenv("FAKE_PROBE", "failure")
    with pytest.raises(CommandError, match=r"Failed: linear\(.*out of memory"):
        dooly("profile", TINY.model, *GPU)


def test_a_combination_that_cannot_run_is_skipped_with_its_reason(dooly, tiny, tmp_path):
    words = ("--gpu", "L4", "--kv-cache-dtype", "auto", "fp8", "--plan", tmp_path / "p")
    said = dooly("profile", tiny.model, *words, "--attention-backend", "FLASH_ATTN")
    assert "FLASH_ATTN has no fp8 KV cache on L4" in said


def test_with_no_backend_named_the_one_that_vllm_would_pick_is_profiled(dooly, tiny, tmp_path):
    words = ("profile", tiny.model, "--plan", tmp_path / "p", "--gpu")
    assert "on B200, FLASHINFER:" in dooly(*words, "B200")
    said = dooly(*words, "L4", "--kv-cache-dtype", "auto", "fp8")
    assert "on L4, FLASH_ATTN:" in said
    assert "on L4, FLASHINFER, kv_cache_dtype=fp8:" in said


def test_without_vllm_the_command_says_what_to_install(dooly, catalog, without_vllm):
    add_model()
    with pytest.raises(CommandError, match="pip install vllm==0.26.0"):
        dooly("profile", TINY.model, *GPU)
