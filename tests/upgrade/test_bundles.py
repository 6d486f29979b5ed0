"""The bundle of each earlier release, as a store and in a new database."""

import pytest

from profiling.costs.shipped import DATA
from profiling.costs.stores import BundleStore
from profiling.latency import shipped
from profiling.latency.curation.models import Change
from profiling.latency.database import Database
from profiling.latency.exchange.unpacking import unpack
from profiling.latency.models import Gpu, Measurement, Sweep
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.predict import predict
from simulation.step_model import StepModel
from tests.upgrade import left_by
from tests.upgrade.make_home import H100, OWN_GPU, OWN_MODEL, STEP

pytestmark = pytest.mark.slow


@pytest.fixture(params=["f31363f", "643bf59", "0d55fc3"])
def left(request):
    return left_by(request.param)


@pytest.fixture
def path(left, tmp_path):
    (path := tmp_path / "bundle.json").write_text(left["bundle"])
    return path


def test_it_times_a_step_as_its_release_did(left, path):
    step = StepModel(path, OWN_MODEL, OWN_GPU).step(STEP)
    then = left["step"]
    assert step[:3] == pytest.approx((then["ms"], then["gpu_ms"], then["host_ms"]), rel=0.01)
    assert step.source == then["source"] == "measured"


def test_it_imports_whole_and_predicts_as_it_does_as_a_store(left, path, db):
    assert unpack(path).warnings == []
    assert [Gpu.named(name).price_per_hour for name in (H100, OWN_GPU)] == [1.25, 0.75]
    assert {change.why for change in Change.objects.all()} == left["excluded"].keys()
    excluded = Measurement.objects.filter(excluded=True)
    found = excluded.values_list("sweep__signature", "sweep__run", "at")
    assert sorted(found) == sorted(tuple(point.values()) for point in left["excluded"].values())

    config = Config(model=OWN_MODEL, gpu=OWN_GPU, sampling="greedy")
    workload = Workload(input_tokens=[1024] * 20, output_tokens=[20] * 20, concurrency=4)
    one, other = (predict(config, workload, store) for store in (Database(), BundleStore(path)))
    assert one.report.source == "measured" and one.metrics == other.metrics


def test_it_brings_back_no_shipped_sweep_that_was_withdrawn(path, db, tmp_path):
    """One would pass for the user's own, whose machine then sets the speed of the host."""
    (tmp_path / "measurements").mkdir()
    for name in ("measurements/h100-1.jsonl.xz", "measurements/h100-2.jsonl.xz"):
        (tmp_path / name).symlink_to(DATA / name)
    shipped.load(tmp_path)
    sweeps = Sweep.objects.filter(run__in=set(Sweep.objects.values_list("run", flat=True)))
    before = set(sweeps.all())
    unpack(path)
    assert set(sweeps.all()) == before
    assert Sweep.objects.filter(run__gpu__name=OWN_GPU).exists()
