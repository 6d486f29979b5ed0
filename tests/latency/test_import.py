import json

import pytest
from django.core.management import CommandError

from profiling.costs.errors import BadData
from profiling.latency import shipped
from profiling.latency.models import Gpu, Measurement, Run, ServedModel, Sweep, revision
from profiling.latency.planner import make_plan
from profiling.latency.results import Importer
from tests.latency.fixtures import TINY, add_model, measure, write_lines
from tests.latency.made_up import results, trace


@pytest.fixture
def lines(catalog):
    add_model()
    return results(make_plan([TINY]).as_json())


@pytest.mark.parametrize("name", ["results.jsonl", "results.jsonl.xz"])
def test_importing_twice_stores_each_point_once(dooly, lines, tmp_path, name):
    path = write_lines(tmp_path / name, lines)
    points = sum(len(line["points"]) for line in lines[1:])
    assert f"Stored {points} points" in dooly("import", path)
    before = revision()
    assert "Stored 0 points" in dooly("import", path)
    assert (Measurement.objects.count(), revision()) == (points, before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read_alike(dooly, lines, tmp_path, encoding):
    path = tmp_path / "results.txt"
    path.write_bytes("\r\n".join(map(json.dumps, lines)).encode(encoding))
    dooly("import", path)
    assert Sweep.objects.count() == len(lines) - 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"median_ms": 0}, "median_ms"),
        ({"median_ms": float("nan")}, "not finite"),
        ({"at": {"tokenz": 1}}, "at.tokenz"),
    ],
)
def test_one_bad_point_stores_nothing_from_any_file(dooly, lines, tmp_path, change, cause):
    good = write_lines(tmp_path / "good.jsonl", lines[:3])
    lines.sort(key=lambda line: line.get("signature", {}).get("axis") == "host")
    lines[-1]["points"][0] |= change
    bad = write_lines(tmp_path / "bad.jsonl", lines)
    with pytest.raises(CommandError, match=f"bad.jsonl, line {len(lines)}: .*{cause}"):
        dooly("import", good, bad)
    assert not Run.objects.exists()


def test_times_from_another_device_are_never_stored_under_a_gpus_name(lines):
    lines[0]["provenance"]["device_name"] = "cpu"
    with pytest.raises(BadData, match="measured on 'cpu', but H100-SXM is"):
        Importer().add(lines[0])


def test_a_newer_format_is_refused_by_its_version(lines):
    with pytest.raises(BadData, match="version 2 is not supported"):
        Importer().add({**lines[0], "version": 2})


def test_the_torn_last_line_of_an_interrupted_run_is_left_out(dooly, lines, tmp_path):
    path = write_lines(tmp_path / "results.jsonl", lines[:4])
    path.write_bytes(path.read_bytes()[:-30])
    assert "line 4 is cut short" in dooly("import", path)
    assert Sweep.objects.count() == 2


def test_a_signature_that_failed_is_named_and_the_rest_are_stored(dooly, lines, tmp_path):
    lines[1] |= {"type": "failed", "error": "out of memory"}
    with pytest.raises(CommandError, match=r"linear\(in_features=1024.*out of memory"):
        dooly("import", write_lines(tmp_path / "results.jsonl", lines))
    assert Sweep.objects.count() == len(lines) - 2


def test_the_same_command_imports_a_workload(dooly, tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("arrival_s,input_tokens,output_tokens\n0,10,5\n1,20,5\n")
    assert "2 requests" in dooly("import", path)


def ship(folder, lines):
    entries = [
        {"name": TINY.model, "config": {"model_type": "tiny"}, "traces": [trace()]},
        {"name": "acme/odd", "config": {"model_type": "odd"}, "error": "not supported"},
    ]
    write_lines(folder / "models.jsonl.xz", entries)
    write_lines(folder / "measurements" / "h100.jsonl.xz", lines)
    shipped.load(folder)


def test_shipped_data_is_loaded_once(lines, tmp_path, django_assert_max_num_queries):
    ServedModel.objects.all().delete()
    ship(tmp_path, lines)
    statuses = dict(ServedModel.objects.values_list("name", "status"))
    assert statuses == {TINY.model: "traced", "acme/odd": "failed"}
    assert not make_plan([TINY]).tasks
    with django_assert_max_num_queries(3):
        shipped.load(tmp_path)


def test_an_upgrade_keeps_the_users_measurements_exclusions_and_prices(lines, tmp_path):
    ship(tmp_path, lines)
    measure(TINY, fresh=True, run="own")
    excluded = Measurement.objects.filter(sweep__shipped=True).first()
    excluded.excluded = True
    excluded.save()
    Gpu.objects.filter(name="L4").update(price_per_hour=0.123)

    ship(tmp_path, lines[:-1])
    shipped.load_gpus()

    assert Sweep.objects.filter(shipped=True).count() == len(lines) - 2
    assert Sweep.objects.filter(shipped=False).count() == len(lines) - 1
    assert Measurement.objects.get(excluded=True) == excluded
    assert Gpu.named("L4").price_per_hour == 0.123
