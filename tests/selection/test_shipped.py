"""Selections on the shipped data, from a real server."""

import json
import os
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from profiling.costs.engines import VLLM
from simulation.validation.recordings import SHIPPED, _load
from tests.selection.bodies import LLAMA, SELECTIONS, space
from tests.services import until

DOCS = Path(__file__).parents[2] / "docs"
ASKED = ("arrival_s", "input_tokens", "output_tokens", "prefix_id", "prefix_tokens")
TIE = 1.02  # Reruns of one recording differ by about this much.

pytestmark = pytest.mark.slow


def finished(server, given):
    status, answer = server.call(SELECTIONS, given)
    assert status in (201, 202), answer
    path = f"{SELECTIONS}{answer['id']}/"
    until(lambda: server.call(path)[1]["status"] not in ("queued", "running"))
    return server.call(path)[1]


@pytest.fixture(scope="module")
def recordings():
    files = [_load(path) for path in SHIPPED.glob("reference/h100-llama-3.1-8b-*.json.xz")]
    return {file["attention_backend"]: file for file in files}


def median(requests, metric):
    if metric == "ttft_ms":
        return np.median([each["ttft_ms"] for each in requests])
    streamed = (each for each in requests if each["output_tokens"] > 1)
    return np.median([(r["e2e_ms"] - r["ttft_ms"]) / (r["output_tokens"] - 1) for r in streamed])


@pytest.mark.parametrize("metric", ["ttft_ms", "tpot_ms"])
def test_the_llama_backends_are_ranked_as_the_recordings_rank_them(server, recordings, metric):
    assert set(recordings) == set(VLLM.backends)
    first, decided = recordings["FLASH_ATTN"], []
    settings = {name: [value] for name, value in first["engine_args"].items()}
    settings.pop("tensor_parallel_size", None)
    axes = space(model=[LLAMA], attention_backend=None, replicas=[1], engine_args=settings)
    axes |= {"front_end": ["engine"], "sampling": ["greedy"]}
    for name, run in first["runs"].items():
        requests = [{key: each[key] for key in ASKED if key in each} for each in run["requests"]]
        workload = {"requests": requests, "concurrency": run.get("concurrency")}
        given = {"space": axes, "workload": workload, "objective": f"{metric}.p50"}
        ranked = finished(server, given)["candidates"]
        backends = [each["config"]["attention_backend"] for each in ranked]
        real = [median(recordings[each]["runs"][name]["requests"], metric) for each in backends]
        assert len(real) == 3 and real[0] == min(real), name
        predicted = [each["metrics"][metric]["p50"] for each in ranked]
        band = min(each["metrics"]["error_band"][metric] for each in ranked)
        for faster, slower in combinations(range(3), 2):
            is_right = real[faster] <= TIE * real[slower]
            # A wrong order is no advice only where the answer's own band shows a tie.
            assert is_right or predicted[slower] < (1 + band) * predicted[faster], name
            decided.append(is_right)
    assert np.mean(decided) > 0.9


def example(page, language):
    (code,) = re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return code


def run_example(server, language, interpreter, cwd=None):
    code = example("api.md", language).replace("http://127.0.0.1:8000", server.url)
    variables = os.environ | {"no_proxy": "*"}
    return subprocess.check_output([interpreter, "-c", code], env=variables, cwd=cwd)


def test_the_manuals_curl_example_is_answered_at_once(server):
    answer = json.loads(run_example(server, "sh", "sh"))
    assert answer["best"]["meets_slo"] and answer["best"]["source"] == "measured"


def test_the_manuals_python_example_prints_a_price_and_a_command(server, tmp_path):
    (tmp_path / "fleet.json").write_text(example("guides/size-a-fleet.md", "json"))
    price, command = run_example(server, "python", sys.executable, tmp_path).decode().splitlines()
    assert re.fullmatch(r"\$\d+\.\d\d an hour, replicas: \d+", price)
    assert command.startswith(f"vllm serve {LLAMA} ")
