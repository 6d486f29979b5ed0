"""Speculation, from a config to its answer, on the shipped data."""

import json
import shlex

import pytest
from pydantic import ValidationError

from profiling.costs.errors import CannotAnswer
from profiling.costs.stores import shipped_store
from simulation.deployment import resolve
from simulation.planning.space import Grid
from simulation.planning.spec import SelectionSpec
from simulation.predict import predict
from simulation.validation import recordings, scoring
from tests.pasting.reading import pasted
from tests.web import bodies
from tests.web.test_pools import DEEPSEEK, DENSE, answer, config, started

pytestmark = pytest.mark.slow

SMALL = "Qwen/Qwen3-0.6B"
LIGHT = {"input_tokens": 200, "concurrency": 2, "num_requests": 20, "sustained": False}
WIDE = {"model": DEEPSEEK, "gpu": "H200-SXM", "data_parallel_size": 8, "expert_parallel": True}


def vllm(method="eagle3", drafts=3, **more):
    given = {"method": method, "num_speculative_tokens": drafts, **more}
    return {"engine_args": {"speculative_config": given}}


def sglang(algorithm="EAGLE3", **more):
    given = {f"speculative_{name}": value for name, value in more.items()}
    return {"engine": "sglang", "engine_args": {"speculative_algorithm": algorithm, **given}}


@pytest.mark.django_db
def test_the_recording_of_eagle3_is_predicted(shared):
    recording = recordings.read(shared / "measured/wider/h100-qwen3-8b-eagle3.json.xz")
    chosen = recording.config.model_copy(update={"gpu": "H100-SXM"})
    runs = recording.runs.values()
    scores = [scoring._run(r, predict(chosen, r.workload, shipped_store()))["score"] for r in runs]
    assert sum(each["ttft_ms"] for each in scores) / len(scores) < 0.10
    assert sum(each["tpot_ms"] for each in scores) / len(scores) < 0.06


@pytest.mark.parametrize(
    "given",
    [
        vllm(),
        vllm("draft_model", model=SMALL),
        vllm("mtp", 1) | WIDE,
        sglang(num_steps=3, eagle_topk=4, num_draft_tokens=8),
        sglang("NGRAM"),
        sglang("EAGLE") | WIDE | {"prefill": {}},
    ],
)
def test_tokens_come_in_bunches_and_the_answer_says_what_it_assumed(given):
    found = answer(config(**given), **LIGHT)
    bunch = found.metrics.itl_ms.mean / found.metrics.tpot_ms.mean
    assert bunch == pytest.approx(found.config.acceptance_length, rel=0.05)
    assert any("acceptance_length" in warning for warning in found.warnings)
    assert sum(each.time_share for each in found.signatures) == pytest.approx(1)
    commands = "\n".join(filter(None, (found.launch_command, found.prefill_launch_command)))
    for again in (found.config, pasted(commands, gpu=found.config.gpu)):
        assert resolve(again, shipped_store()).config == found.config


def test_a_draft_takes_memory_and_reuses_the_models_signatures():
    plain, drafted = (answer(config(**given), **LIGHT) for given in ({}, vllm()))
    assert 0.9 < drafted.num_gpu_blocks / plain.num_gpu_blocks < 36 / 37
    assert drafted.metrics.tpot_ms.mean < plain.metrics.tpot_ms.mean / 1.5
    assert (plain.source, drafted.source) == ("measured", "estimated")
    unmeasured = answer(config(**vllm(drafts=5)), **LIGHT)
    assert any("--speculation eagle3 --draft-passes 5" in each for each in unmeasured.warnings)
    given = shlex.split(drafted.launch_command)[-1].partition("=")[2]
    assert json.loads(given)["num_speculative_tokens"] == 3


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (vllm("mtp"), "no MTP layers"),
        (vllm("draft_model"), "needs the draft's name"),
        (vllm("draft_model", model="meta-llama/Llama-3.2-1B-Instruct"), "vocabulary"),
        (vllm() | {"acceptance_length": 4.5}, "at most 4"),
        (vllm() | {"pipeline_parallel_size": 2}, "in a pipeline"),
        (vllm(synthetic_acceptance_length=2), "need each other"),
        (sglang("NGRAM") | WIDE, "data-parallel attention"),
        (sglang(eagle_topk=4), "A tree needs"),
        (sglang("NEXTN") | {"model": "Qwen/Qwen3.5-27B"}, "recurrent layers"),
    ],
)
def test_what_is_not_modelled_is_refused(given, words):
    with pytest.raises((CannotAnswer, ValidationError), match=words):
        started(**given)


def test_a_search_tries_each_count_of_drafts_and_none_once_on_each_engine():
    args = {
        "speculative_config": [None, {"method": "eagle3", "num_speculative_tokens": 2}],
        "speculative_algorithm": [None, "EAGLE3"],
        "speculative_num_steps": [1, 2],
    }
    space = {"model": [DENSE], "gpu": ["H100-SXM"], "engine": ["vllm", "sglang"]}
    space |= {"attention_backend": ["FLASH_ATTN", "fa3"], "tensor_parallel_size": [1]}
    given = {"space": space | {"engine_args": args}, "workload": bodies.synthetic()}
    families = Grid(SelectionSpec.model_validate(given), shipped_store()).families()
    found = [resolve(each, shipped_store()).settings.drafting.drafts for each in families]
    assert found == [0, 2, 0, 1, 2]


def test_the_gain_rises_with_acceptance_and_breaks_even(api, brief):
    configs = (
        bodies.config(),
        bodies.config(acceptance_length=2, ngram_match_rate=1) | vllm("ngram"),
    )
    traffic = bodies.sustained(concurrency=4, output_tokens=100)
    made = api.post(bodies.COMPARISONS, bodies.comparison(*configs, workload=traffic), "json").data
    assert "error" not in made["results"][1], made["results"][1]["error"]
    none, found = api.get(f"{bodies.COMPARISONS}{made['id']}/speculation/").json()["results"]
    assert none is None and found["concurrency"] == 4
    plain, drafted = (each["metrics"]["e2e_ms"]["mean"] for each in made["results"])
    assert found["gain"] == pytest.approx(plain / drafted, rel=0.05)
    gains = [point["gain"] for point in found["by_acceptance"]]
    assert gains == sorted(gains) and gains[0] < 1 < gains[-1]
    assert (found["break_even_acceptance_length"] < 2) == (found["gain"] > 1)
    assert found["by_load"][2] == {"concurrency": 4, "gain": found["gain"]}
    assert "It breaks even at a length of" in api.get(f"{made['url']}speculation/").text
