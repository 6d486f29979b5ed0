"""What the measurements that come with Dooly must be good for."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from benchmarks import estimation
from profiling.costs import roofline, snapshot
from profiling.costs.configuration import Configuration
from profiling.costs.coverage import availability
from profiling.costs.engines import VLLM
from profiling.costs.shipped import review_files, reviews_in
from profiling.latency import shipped, suites
from profiling.latency.curation import checks
from profiling.latency.curation.models import Check, Suspect
from profiling.latency.models import Gpu, Measurement, ServedModel, Stamp, Sweep
from profiling.latency.planner import make_plan
from profiling.latency.shipped import DATA
from simulation.config import Config
from simulation.predict import predict
from simulation.traffic.spec import WorkloadSpec

LLAMA = Configuration("meta-llama/Meta-Llama-3.1-8B", "H100-SXM")


@pytest.fixture
def known(shipped_data, db):
    return snapshot.current()


def test_it_is_under_4_mb():
    assert sum(path.stat().st_size for path in DATA.rglob("*")) < 4e6


def test_shipped_models_get_their_sampling_on_an_upgrade_too(known):
    def sampling(name):
        return ServedModel.named(name).generation_config

    ServedModel.objects.update(generation_config={})
    Stamp.objects.filter(name="sampling").delete()
    shipped.load(DATA)
    assert sampling("Qwen/Qwen3-8B") == {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    assert sampling(LLAMA.model) == {"temperature": 0.6, "top_p": 0.9}
    assert sampling("google/gemma-3-27b-it") == {"top_p": 0.95, "top_k": 64}
    assert sampling("mistralai/Mistral-7B-v0.3") == {}
    assert not [m for m in ServedModel.objects.filter(status="traced") if m.weights_refusal]


def test_a_fresh_install_has_no_suspect_and_a_full_check_finds_only_planted_ones(known):
    assert not checks.outdated() and not Suspect.objects.exists()
    of_llama = Measurement.objects.filter(sweep__profiled_for=LLAMA.model, kept=False)
    on_h200 = of_llama.filter(sweep__run__gpu__name="H200-SXM", sweep__run__engine="vllm")
    planted = {
        on_h200.filter(sweep__signature__op="linear", at__tokens=64).first(): 1.5,
        on_h200.filter(sweep__signature__op="attention", at__mode="full")[20]: 2,
        of_llama.filter(sweep__signature__op="host_schedule", samples__gt=9, at__mode="full")[0]: 4,
    }
    for row, factor in planted.items():
        row.median_ms, row.mean_ms = row.median_ms * factor, row.mean_ms * factor
        row.save()
    touched = set(checks.outdated())
    assert touched == {row.sweep.signature_id for row in planted}
    Check.objects.all().delete()
    checks.check(checks.outdated())
    found = Measurement.objects.exclude(suspect=None)
    assert set(found) >= set(planted)
    assert not found.exclude(sweep__signature__in=touched)


def test_every_review_names_points_that_are_shipped(known):
    named = Counter()
    for review in reviews_in(review_files(DATA)):
        named[review.action] += sum(len(p) for run in review.points.values() for p in run.values())
    states = {"exclude": "excluded", "keep": "kept"}
    assert named == {k: Measurement.objects.filter(**{v: True}).count() for k, v in states.items()}


def sampling_like_llama(model):
    return replace(LLAMA, model=model, sampling="top_p")


def test_a_gpu_that_an_earlier_release_let_be_renamed_comes_back_with_its_measurements(known):
    Gpu.objects.filter(name=LLAMA.gpu).update(name="Mine")
    shipped.load_gpus()
    assert availability(LLAMA).status == "measured" and Gpu.named("Mine")


def test_a_distilled_llama_needs_no_measurement_and_mistral_only_its_vocabulary(known):
    distill = Configuration("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", LLAMA.gpu)
    assert availability(distill).status == "measured"
    assert not make_plan([distill]).tasks
    mistral = sampling_like_llama("mistralai/Mistral-7B-v0.3")
    new = make_plan([LLAMA, mistral], fresh=True).accounts[1].new
    assert [task.operation.signature.dims for task in new] == [
        {"in_features": 4096, "out_features": 32768},
        {"vocab_size": 32768},
    ]


def test_a_database_that_holds_only_llama_lacks_only_mistrals_vocabulary(known):
    Sweep.objects.exclude(signature__in=list(make_plan([LLAMA], fresh=True).tasks)).delete()
    assert not make_plan([LLAMA]).tasks
    mistral = sampling_like_llama("mistralai/Mistral-7B-v0.3")
    plan = make_plan([mistral])
    assert [task["signature"]["dims"] for task in plan.as_json()["tasks"]] == [
        {"in_features": 4096, "out_features": 32768},
        {"vocab_size": 32768},
    ]
    (account,) = plan.accounts
    assert {model for _, model in account.reused} == {LLAMA.model} and not account.left_out
    assert availability(mistral).status == "estimated"


def first_that_runs(model, gpu):
    """On the fewest GPUs, and in 4 bits if eight cannot hold it."""
    for stored, size in product(("auto", "nvfp4"), (1, 2, 4, 8)):
        for backend in VLLM.packages:
            settings = {"attention_backend": backend, "tensor_parallel_size": size}
            each = Configuration(model, gpu.name, weight_format=stored, **settings)
            if availability(each).status != "impossible":
                return each
    pytest.fail(f"{model} does not run on {gpu}")


def test_every_traced_model_has_plausible_costs_on_a_gpu_with_no_profile(known):
    gpu, known = known.gpu("B200"), known.without(lambda _: False, tables_of=known.tables)
    for model in ServedModel.objects.filter(status="traced"):
        parts = estimation.gpu_parts(first_that_runs(model.name, gpu), known)
        at_peak = sum(
            operation.calls * np.maximum(*roofline.times_at(operation, estimation.POINTS, gpu))
            for operation, _ in parts
        )
        launches = 0.01 * sum(operation.calls for operation, _ in parts)
        ms = estimation.step_ms(parts)
        assert np.all((at_peak < ms) & (ms < 4 * at_peak + launches)), model


def test_each_model_that_is_left_out_is_estimated_within_10_percent(known):
    errors = estimation.model_left_out(LLAMA.gpu, known)
    assert len(errors) >= 25
    means = {each.model: np.abs(error).mean() for each, error in errors.items()}
    # Only one other model's four products were measured in its format.
    assert means.pop("Qwen/Qwen2.5-7B-Instruct-AWQ") < 0.15
    assert max(np.abs(error).mean() for each, error in errors.items() if each.model in means) < 0.10


def test_the_h200_is_estimated_from_the_h100_alone_within_10_percent(known):
    errors = estimation.gpu_left_out("H200-SXM", LLAMA.gpu, known)
    assert len(errors) >= 25 and estimation.mean_error(errors) < 0.10


@pytest.mark.parametrize("gpu", ["H100-SXM", "H200-SXM"])
def test_all_of_the_shipped_suite_that_the_engine_runs_is_measured(known, gpu):
    found = {each: availability(each).status for each in suites.shipped(gpu)}
    runnable = [each for each, status in found.items() if status != "impossible"]
    assert len(found) - len(runnable) <= 5
    assert {found[each] for each in runnable} == {"measured", "imported"}
    assert not [
        t for t in make_plan(runnable).tasks.values() if t.operation.stage in ("body", "head")
    ]


def served(input_tokens, output_tokens, model=LLAMA.model, **config):
    request = {"arrival_s": 0, "input_tokens": input_tokens, "output_tokens": output_tokens}
    workload = WorkloadSpec.model_validate({"requests": [request]}).build()
    return predict(Config(model=model, gpu=LLAMA.gpu, **config), workload).as_json()


def test_results_that_rest_on_little_say_so(known):
    no_graph = served(32, 64, engine="sglang", engine_args={"disable_decode_cuda_graph": True})
    assert (served(32, 64, engine="sglang")["source"], no_graph["source"]) == (
        "measured",
        "estimated",
    )

    eager, usual = (served(32, 64, engine_args={"enforce_eager": on}) for on in (True, False))
    assert ["factor of two" in " ".join(r["warnings"]) for r in (eager, usual)] == [True, False]


def test_an_unmeasured_fp8_cache_does_not_speed_up_a_long_prefill(known):
    plain, fp8 = (
        served(100_000, 1, engine="sglang", engine_args={"kv_cache_dtype": dtype})
        for dtype in ("auto", "fp8_e4m3")
    )
    assert fp8["source"] == "imported"
    assert fp8["metrics"]["ttft_ms"]["p50"] > 0.92 * plain["metrics"]["ttft_ms"]["p50"]
