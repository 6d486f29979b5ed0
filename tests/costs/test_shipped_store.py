"""The shipped data gives the same answers from its files, the database and a bundle."""

import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from profiling.costs import snapshot
from profiling.costs.errors import CannotAnswer, TraceNeeded
from profiling.costs.stores import BundleStore, default_store, shipped_store
from profiling.latency.database import Database
from profiling.latency.exchange.packing import pack
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.deployment import resolve
from simulation.predict import predict
from simulation.step_model import StepModel

ROOT = Path(__file__).parents[2]
LLAMA = "meta-llama/Meta-Llama-3.1-8B"
WORKLOAD = Workload(input_tokens=[3000, 200] * 8, output_tokens=[20] * 16, concurrency=8)

pytestmark = pytest.mark.usefixtures("shipped_data", "db")


@pytest.fixture(scope="module")
def stores(shipped_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "shipped.json"
    path.write_text(pack().model_dump_json())
    return default_store(), shipped_store(), BundleStore(path)


@pytest.mark.parametrize(
    "given",
    [
        {"model": LLAMA, "gpu": "H100-SXM"},
        {"model": LLAMA, "gpu": "H200-SXM", "engine": "sglang"},
        {"model": LLAMA, "gpu": "L40S", "engine_args": {"block_size": 32}},
        {"model": "Qwen/Qwen3-32B", "gpu": "H200-SXM", "tensor_parallel_size": 2},
    ],
)
def test_the_three_stores_give_identical_predictions(stores, given):
    assert isinstance(stores[0], Database)
    first, *others = (predict(Config(**given), WORKLOAD, store).as_json() for store in stores)
    assert first["metrics"]["completed"] == 16
    assert others == [first, first]


def test_the_three_stores_hold_the_same_sweeps_and_gpus(stores):
    first, *others = (
        [store.gpus(), *(asdict(sweep) | {"id": 0} for sweep in snapshot.current(store).sweeps)]
        for store in stores
    )
    assert len(first) > 900 and others == [first, first]


def test_a_store_that_cannot_trace_says_how_to_get_the_trace():
    config = Config(model=LLAMA, gpu="H100-SXM", engine_args={"dtype": "float16"})
    with pytest.raises(CannotAnswer, match="Trace it with `dooly profile`") as refusal:
        resolve(config, shipped_store())
    assert not isinstance(refusal.value, TraceNeeded)


def test_the_manuals_examples_run_in_plain_python_without_django():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/simulator.md").read_text(), re.S)
    script = "\n".join([*examples, "import sys; print('django' in sys.modules)"])
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert "'p99': " in printed and printed.endswith("\nFalse\n")


def test_a_step_is_throttled_as_in_a_simulation():
    config = Config(model="meta-llama/Meta-Llama-3.1-8B", gpu="H100-SXM")
    prefills = Workload(input_tokens=[8192] * 30, output_tokens=[1] * 30, arrival_s=[0] * 30)
    [log] = predict(config, prefills, shipped_store(), log_steps=True).result.step_logs
    first, *_, last = log.steps["gpu_ms"][log.steps["requests"] > 0]
    model = StepModel(shipped_store(), config.model, config.gpu)
    timed = [model.step([(0, 8192)], sustained).gpu_ms for sustained in (False, True)]
    assert timed == pytest.approx([first, last], rel=1e-4)
    assert timed[1] > 1.01 * timed[0]
