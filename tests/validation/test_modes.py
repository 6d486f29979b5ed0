"""The shipped costs of LoRA, contention and shared keys, and what they stand for."""

from dataclasses import replace

import pytest

from profiling.costs import contention, snapshot
from profiling.costs.errors import CannotAnswer
from profiling.costs.stores import shipped_store
from simulation.config import Config, Neighbours
from simulation.deployment import resolve
from simulation.planning import calibrate
from simulation.predict import predict
from simulation.traffic.spec import WorkloadSpec
from simulation.validation import recordings, scoring

LLAMA = {"model": "meta-llama/Meta-Llama-3.1-8B", "gpu": "H100-SXM"}


def deployed(**changes):
    return resolve(Config.model_validate(LLAMA | changes), shipped_store())


@pytest.mark.django_db
def test_a_real_run_beside_busy_cores_is_predicted_from_their_load(shared):
    recording = recordings.read(shared / "measured" / "wider" / "h100-qwen3-8b.json.xz")
    load = Neighbours(cpu_load=1.5)
    run = replace(recording.runs["chat-heavy-noisy-cores"], neighbours=load)
    config = recording.config.model_copy(
        update={"gpu": "H100-SXM", "neighbours": load, "host_speed": None}
    )
    scored = scoring._run(run, predict(config, run.workload, shipped_store()))
    assert scored["source"] == "measured"
    assert scored["score"]["ttft_ms"] < 0.12 and scored["score"]["tpot_ms"] < 0.10


def test_contention_that_falls_by_chance_is_smoothed_and_not_raised_to_its_peak():
    loads = {1.0: 1.2, 1.5: 0.8, 2.0: 1.5}
    facts = [
        contention.ContentionFacts(
            cpu_load=load, memory_load=0.0, growth=1.0, waiting=waiting, turn_ms=4.0, wake_ms=0.0
        )
        for load, waiting in loads.items()
    ]
    stretches = contention.stretch(contention._through(facts).slowdowns)
    assert stretches[:4] == pytest.approx([1, 2, 2, 2.5])


def test_sglang_takes_vllms_contention_as_an_estimate():
    on_vllm, on_sglang = (
        deployed(engine=engine, neighbours={"cpu_load": 1.5}).neighbours
        for engine in ("vllm", "sglang")
    )
    assert on_sglang.slowdown == on_vllm.slowdown and on_sglang.spread > on_vllm.spread
    assert (on_vllm.is_measured, on_sglang.is_measured) == (True, False)


def test_lora_at_another_rank_is_estimated_from_the_measured_one():
    shape = {"input_tokens": 512, "output_tokens": 20, "concurrency": 16, "adapters": 4}
    workload = WorkloadSpec.model_validate({"synthetic": shape | {"num_requests": 32}}).build()
    lora = {"enable_lora": True, "max_loras": 4}
    measured, other = (
        predict(config, workload, shipped_store())
        for rank in (16, 64)
        for config in [deployed(engine_args=lora | {"max_lora_rank": rank}).config]
    )
    assert (measured.report.source, other.report.source) == ("measured", "estimated")
    assert 1 < other.metrics["tpot_ms"]["p50"] / measured.metrics["tpot_ms"]["p50"] < 1.3


def test_attention_that_was_not_measured_saves_the_least_on_shared_keys():
    def savings(**changes):
        return deployed(**changes).step_costs().shared_key_savings

    known = snapshot.current(shipped_store())
    on_h100 = (sweep.facts for sweep in known.sweeps if sweep.run.gpu.name == "H100-SXM")
    least = min(facts["shared_key_saving"] for facts in on_h100 if "shared_key_saving" in facts)
    assert savings()[0] > least > 0
    assert savings(attention_backend="FLASHINFER") == (least,)
    assert sorted(savings(model="google/gemma-2-9b")) == [0, least]  # Half its layers slide.
    assert savings(gpu="B200") == (0,)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", [LLAMA["model"], "Qwen/Qwen2.5-7B"])
def test_gptq_costs_about_what_awq_does_since_one_kernel_runs_both(engine, model):
    awq, gptq = (
        deployed(model=model, engine=engine, weight_format=name).step_costs().body_ms
        for name in ("awq", "gptq")
    )
    assert gptq[[1, 64, 2048]] == pytest.approx(awq[[1, 64, 2048]], rel=0.15)


def test_a_calibration_is_refused_beside_neighbours_that_another_machine_measured():
    config = Config.model_validate(LLAMA | {"neighbours": {"cpu_load": 1.5}})
    with pytest.raises(CannotAnswer, match="on your machine is only estimated"):
        calibrate.start(config, [], shipped_store())
