"""Recording SGLang, and holding the predicted choice of engine to the recorded one."""

import json
from pathlib import Path

import pytest
from django.core.management import CommandError

from simulation.config import Config
from simulation.core.workload import Workload
from simulation.predict import predict
from simulation.validation.views import stored_accuracy
from tests.latency import fixtures
from tests.latency.made_up import SGLANG
from tests.validation.made_up import CONFIG, recording, run_of, workload, write

ON_SGLANG = Config(model=CONFIG.model, gpu=CONFIG.gpu, engine="sglang")
RECORD = ("record", CONFIG.model, "--gpu", CONFIG.gpu, "--engine", "sglang", "--plan", "plan.json")


def plan():
    return json.loads(Path("plan.json").read_bytes())


def test_sglang_is_recorded_with_another_recordings_requests_before_it_is_profiled(dooly):
    fixtures.add_model(**SGLANG)
    with pytest.raises(CommandError, match="no costs yet.*--like"):
        dooly(*RECORD)
    dooly(*RECORD, "--like", write(recording()), "--engine-arg", "cuda-graph-max-bs-prefill=2048")
    made = plan()
    assert made.items() >= (SGLANG | {"attention_backend": "fa3"}).items()
    args = {"context_length": 8192, "cuda_graph_max_bs_prefill": 2048}
    assert made["engine_args"].items() >= args.items()
    assert len(made["runs"]["chat"]["requests"]) == 60


def test_the_standard_set_leaves_sglang_the_tokens_that_it_keeps_free(dooly):
    fixtures.seed_sglang()
    dooly(*RECORD, "--seconds=2", "--engine-arg=context_length=512")
    config = Config(**ON_SGLANG.model_dump() | {"engine_args": plan()["engine_args"]})
    for run in plan()["runs"].values():
        assert predict(config, Workload.from_requests(**run)).metrics["rejected"] == 0


@pytest.mark.parametrize("pace", [{"rate": 5}, {"concurrency": 4}])
@pytest.mark.parametrize(("really", "right"), [(1.0, 2), (0.25, 0)])
def test_the_pick_of_engine_is_held_to_the_recordings(
    dooly, client, monkeypatch, pace, really, right
):
    def change(costs):
        tables = ("body_ms", "head_ms", "host_ms", "attention_calls")
        return {name: getattr(costs, name) * really for name in tables}

    fixtures.seed_sglang(slowdown=2)
    vllm = write(recording({"chat": run_of(workload(**pace))}), "vllm.json")
    dooly(*RECORD, "--like", vllm)
    run = run_of(Workload.from_requests(**plan()["runs"]["chat"]), ON_SGLANG, change)
    given = {key: plan()[key] for key in (*SGLANG, "attention_backend", "engine_args")}
    sglang = write(recording({"chat": run | {"steps": []}}, **given), "sglang.json")
    said = dooly("validate", vllm, sglang)
    assert f"picked as measured in {right} of the 2 cases" in said
    assert ("measured SGLang 0.5.17 fa3 < vLLM 0.26.0 FLASH_ATTN" in said) == (not right)

    scored = json.loads(dooly("validate", vllm, sglang, "--json"))
    stored = stored_accuracy() | {"engine_picks": scored["engine_picks"]}
    monkeypatch.setattr("simulation.validation.views.stored_accuracy", lambda: stored)
    assert f"{right} of 2</strong>engines picked" in client.get("/accuracy/").text
