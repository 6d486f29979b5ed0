"""What is exported of SGLang."""

import pytest
from django.core.management import CommandError

from profiling.latency.models import Run, ServedModel
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.predict import predict
from simulation.step_model import StepModel
from tests.latency import fixtures

NAMES = ("acme/tiny", "H100-SXM")
FLAGS = ("--model", NAMES[0], "--gpu", NAMES[1])


@pytest.fixture
def path(tiny, tmp_path):
    fixtures.seed_sglang(slowdown=2, dtype="float16")
    return tmp_path / "latencies.json.xz"


def test_the_step_model_times_sglangs_steps_as_the_simulator_does(dooly, path):
    dooly("export", path)
    model = StepModel(path, *NAMES, engine="sglang")
    assert model.engine_version == "0.5.17"
    lengths = [700, 1, *[9] * 300]
    arrivals = [0, 1, *[2] * 300]
    workload = Workload(input_tokens=lengths, output_tokens=[40] * 302, arrival_s=arrivals)
    config = Config(model=NAMES[0], gpu=NAMES[1], engine="sglang")
    [log] = predict(config, workload, log_steps=True).result.step_logs
    ran = [(step, log.batch(index)) for index, step in enumerate(log.steps) if step["requests"]]
    assert {step["mode"] for step, _ in ran} == {0, 1, 2}
    for step, batch in ran:
        assert model.step(batch[:, 1:]).gpu_ms == pytest.approx(step["gpu_ms"], rel=1e-6)


def test_a_bundle_keeps_what_auto_means_to_each_engine(dooly, path):
    dooly("export", path)
    for table in (Run, ServedModel):
        table.objects.all().delete()
    dooly("import", path)
    model = ServedModel.objects.get()
    assert model.record.auto_dtypes == {"vllm": "bfloat16", "sglang": "float16"}


def test_the_step_model_uses_the_host_cpu_that_it_is_given_if_it_was_profiled(dooly, path):
    fixtures.measure(fixtures.TINY, fresh=True, run="old", cpu="Slow CPU", slowdown=3, date=0)
    dooly("export", path)
    with pytest.raises(ValueError, match="has not been profiled"):
        StepModel(path, *NAMES, host_cpu="Other CPU")
    usual, slow = (StepModel(path, *NAMES, host_cpu=cpu).step([(9, 1)]) for cpu in ("", "Slow CPU"))
    assert slow.host_ms == pytest.approx(3 * usual.host_ms)


@pytest.mark.parametrize("format", ["vidur", "llmservingsim"])
def test_tables_for_simulators_of_vllm_refuse_sglang(dooly, path, format):
    with pytest.raises(CommandError, match="simulator of vLLM's steps"):
        dooly("export", path, "--format", format, *FLAGS, "--engine", "sglang")
    assert not path.exists()
