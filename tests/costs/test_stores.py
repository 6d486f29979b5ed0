"""What holds for any store, shown on the made-up model."""

from pathlib import Path

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from profiling.costs.coverage import availability
from profiling.costs.stores import BundleStore
from profiling.latency import shipped
from profiling.latency.models import Measurement, Run, Signature, mark_changed
from profiling.latency.planner import make_plan
from profiling.latency.results import Importer
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.models import Simulation
from simulation.predict import predict
from simulation.step_model import StepModel
from tests.latency import fixtures, made_up

CONFIG = Config(model=fixtures.TINY.model, gpu=fixtures.TINY.gpu)
WORKLOAD = Workload(input_tokens=[700, 90], output_tokens=[4, 9], concurrency=2)
OLD_BUNDLE = Path(__file__).with_name("bundle-0d55fc3.json.xz")


@pytest.fixture
def exported(dooly, tmp_path):
    def export():
        dooly("export", tmp_path / "bundle.json.xz")
        return BundleStore(tmp_path / "bundle.json.xz")

    return export


def test_a_prediction_only_reads_and_a_stored_one_gives_its_signatures_pages(tiny):
    given = CONFIG.as_json() | {"engine_args": {"block_size": 32}}
    with CaptureQueriesContext(connection) as queries:
        rows = predict(Config(**given), WORKLOAD).report.signatures
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    listed = Signature.objects.filter(id__in=[row["id"] for row in rows]).exclude(traces=None)
    assert listed.count() == len(rows) - 1
    request = {"input_tokens": 5, "output_tokens": 5, "arrival_s": 0}
    Simulation(spec={"config": given, "workload": {"requests": [request]}}).finish()
    assert listed.count() == len(rows)


def test_a_bundle_keeps_the_curation_of_its_database(tiny, exported):
    before = predict(CONFIG, WORKLOAD).as_json()
    fixtures.measure(tiny, fresh=True, run="retired", slowdown=9)
    Run.objects.filter(id="retired").update(retired=True)
    Measurement.objects.filter(at__tokens__gte=64).update(excluded=True)
    mark_changed()
    curated = predict(CONFIG, WORKLOAD).as_json()
    sources = [{row["source"] for row in each["signatures"]} for each in (before, curated)]
    assert sources == [{"measured"}, {"measured", "estimated"}]
    assert predict(CONFIG, WORKLOAD, exported()).as_json() == curated


def test_an_imported_run_is_never_called_measured_and_gives_way_to_one_that_is(db, exported):
    shipped.load_gpus()
    fixtures.add_model()
    plan, importer = make_plan([fixtures.TINY]), Importer()
    lines = made_up.results(plan.as_json(), run="table", slowdown=2)
    lines[0]["provenance"]["source"] = "imported"
    for line in lines:
        importer.add(line)
    imported = predict(CONFIG, WORKLOAD, exported())
    assert imported.report.source == availability(fixtures.TINY).status == "imported"
    assert imported.report.estimate_error == pytest.approx(0.2, abs=0.01)

    assert fixtures.measure(fixtures.TINY).tasks.keys() == plan.tasks.keys()
    measured = predict(CONFIG, WORKLOAD)
    assert measured.report.source == "measured"
    halves = [each.deployment.step_costs().body_ms[512] for each in (imported, measured)]
    assert halves[0] == pytest.approx(2 * halves[1])


@pytest.mark.parametrize(
    ("engine", "gpu_ms", "host_ms"), [("vllm", 0.22009182, 1.197), ("sglang", 0.4502213, 1.494)]
)
def test_a_bundle_of_0d55fc3_times_a_step_as_that_release_did(engine, gpu_ms, host_ms):
    model = StepModel(OLD_BUNDLE, "acme/tiny", "H100-SXM", engine=engine)
    step = model.step([(0, 512)] + [(1024, 1)] * 32)
    assert step[1:] == (pytest.approx(gpu_ms), pytest.approx(host_ms), "measured")
