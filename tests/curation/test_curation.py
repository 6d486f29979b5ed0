import pytest
from django.test import Client

from profiling.costs.coverage import availability
from profiling.latency import shipped
from profiling.latency.curation import changes
from profiling.latency.curation.admin import all_flags
from profiling.latency.curation.models import Change
from profiling.latency.models import Measurement, Run, Signature, Sweep
from profiling.latency.planner import make_plan
from profiling.runner.models import Job
from tests.latency import fixtures, made_up
from tests.runner.hosts import ON_H200, FakeHost, member, work_until_idle

pytestmark = pytest.mark.usefixtures("tiny")

SIMULATION = {
    "config": {"model": "acme/tiny", "gpu": "H100-SXM"},
    "workload": {"requests": [{"arrival_s": 0.0, "input_tokens": 8192 - 2, "output_tokens": 1}]},
}


def up_projection():
    return Signature.objects.get(dims={"in_features": 1024, "out_features": 8192})


def point(tokens=4096):
    return Measurement.objects.filter(sweep__signature=up_projection(), at__tokens=tokens).first()


def page_of(signature):
    return f"/admin/latency/signature/{signature.id}/change/"


def alter(row, **values):
    for name, value in values.items():
        setattr(row, name, value)
    row.save()
    return row


def post(client, path, **fields):
    return client.post(path, fields, format="multipart", follow=True)


def test_sound_points_are_not_flagged():
    assert all_flags() == {}


@pytest.mark.parametrize(
    ("slowdown", "spread", "flags"),
    [
        (1, 0.5, ["noisy"]),
        (3, 0, ["off the curve"]),
        (0.1, 0, ["off the curve", "faster than the hardware"]),
    ],
)
def test_a_suspect_point_is_flagged_and_its_neighbours_are_not(slowdown, spread, flags):
    row = point()
    alter(row, median_ms=row.median_ms * slowdown, spread_ms=row.median_ms * spread)
    assert all_flags() == {row.id: flags}


def test_an_attention_point_far_from_the_fit_is_flagged():
    row = Measurement.objects.filter(sweep__signature__op="attention")[4]
    alter(row, median_ms=row.median_ms * 5)
    assert all_flags()[row.id] == ["off the curve"]


def test_runs_that_disagree_are_flagged(tiny):
    fixtures.measure(tiny, fresh=True, run="close", slowdown=1.05)
    assert all_flags() == {}
    fixtures.measure(tiny, fresh=True, run="slow", slowdown=2)
    slow = Measurement.objects.get(
        sweep__run="slow", sweep__signature=up_projection(), at__tokens=4096
    )
    assert "at odds with another run" in all_flags()[slow.id]


def test_signatures_and_points_are_searched_and_filtered():
    row, viewer = alter(point(), spread_ms=9), member("Viewer")

    def found(path):
        return list(viewer.get(f"/admin/latency/{path}").context["cl"].result_list)

    assert (
        found("signature/?suspect=noisy") == found("signature/?q=linear+8192") == [up_projection()]
    )
    assert found("signature/?suspect=off+the+curve") == []
    assert found("measurement/?suspect=any") == [row]
    assert len(found("signature/?q=acme/tiny")) == Signature.objects.exclude(traces=None).count()


def test_every_signature_and_list_has_a_page():
    changes.set_excluded(Measurement.objects.filter(at__mode="full"), True, who="a", why="b")
    viewer = member("Viewer")
    lists = ["latency/run", "latency/measurement", "curation/change", "runner/job", "runner/host"]
    paths = [*map(page_of, Signature.objects.all()), *(f"/admin/{name}/" for name in lists)]
    paths += [
        "/admin/latency/run/run-1/change/",
        f"/admin/curation/change/{Change.objects.get().id}/change/",
    ]
    assert {viewer.get(path).status_code for path in paths} == {200}
    page = viewer.get(page_of(up_projection())).text
    assert all(text in page for text in ("acme/tiny", made_up.CPU, 'class="dim model">8192'))


def test_excluding_a_point_refits_at_once_and_a_saved_result_says_so():
    row, curator = alter(point(8192), median_ms=50), member("Curator")
    saved = curator.post("/api/v1/simulations/", SIMULATION).json()
    post(curator, page_of(up_projection()), point=row.id, exclude="", why="<b>Throttled</b>")
    after = curator.post("/api/v1/simulations/", SIMULATION).json()
    assert after["metrics"]["ttft_ms"]["p50"] < saved["metrics"]["ttft_ms"]["p50"] / 10
    assert curator.get(f"/api/v1/simulations/{saved['id']}/").json() == saved | {
        "data_changed": True
    }
    assert not saved["data_changed"]
    change = Change.objects.get()
    assert (change.who, change.action, change.why) == ("curator", "exclude", "<b>Throttled</b>")
    assert "50 ms at 8192 tokens" in change.what
    assert "&lt;b&gt;Throttled" in curator.get(page_of(up_projection())).text


@pytest.mark.parametrize("why", ["", "  ", "x" * 2001, "\0"])
def test_nothing_changes_without_a_usable_reason(why):
    answer = post(member("Curator"), page_of(up_projection()), point=point().id, why=why)
    assert "Give a reason" in answer.text
    assert not point().excluded and not Change.objects.exists()


@pytest.mark.parametrize("group", ["Viewer", "Operator"])
def test_only_a_curator_may_curate(group):
    client, row = member(group), point()
    assert post(client, page_of(up_projection()), point=row.id, why="x").status_code == 403
    post(client, "/admin/latency/run/", action="retire", _selected_action="run-1", why="x")
    post(
        client,
        "/admin/latency/measurement/",
        action="exclude_points",
        _selected_action=row.id,
        why="x",
    )
    assert not Change.objects.exists()
    assert Client().get(page_of(up_projection())).status_code == 302


def test_points_are_excluded_and_restored_from_their_list():
    for action, excluded in (("exclude_points", True), ("restore_points", False)):
        fields = {"action": action, "_selected_action": point().id, "why": "x"}
        post(member("Curator"), "/admin/latency/measurement/", **fields)
        assert point().excluded == excluded


def test_a_run_or_a_whole_engine_version_is_retired_and_reinstated(tiny):
    fixtures.measure(ON_H200, run="run-2")

    def act(action):
        post(
            member("Curator"),
            "/admin/latency/run/",
            action=action,
            _selected_action="run-1",
            why="x",
        )
        return availability(tiny).status, availability(ON_H200).status

    assert act("retire") == ("estimated", "measured")
    assert act("retire_version") == ("impossible", "impossible")
    assert act("reinstate") == ("measured", "estimated")
    assert act("reinstate_version") == ("measured", "measured")
    assert up_projection().changes.count() == 4


def test_measuring_again_starts_a_job_for_that_signature_alone():
    path = f"/admin/runner/job/measure-again/{point().sweep_id}/"
    assert post(member("Viewer"), path, why="x").status_code == 403
    assert "Give a reason" in post(member("Curator"), path).text
    assert not Job.objects.exists()
    post(member("Curator"), path, why="Noisy")
    FakeHost("a", device="NVIDIA H100 80GB HBM3")
    work_until_idle()
    assert [task.signature for task in Job.objects.get().tasks.all()] == [up_projection().id]
    assert up_projection().sweeps.count() == 2
    assert up_projection().changes.get().why == "Noisy"


def test_new_shipped_data_keeps_the_users_measurements_and_curation(tiny, tmp_path):
    def ship(run):
        lines = made_up.results(make_plan([tiny], fresh=True).as_json(), run=run)
        fixtures.write_lines(tmp_path / "measurements" / f"{run}.jsonl.xz", lines)
        shipped.load(tmp_path)

    ship("first"), ship("second")
    own, doubted = Sweep.objects.filter(shipped=False).count(), Measurement.objects.last()
    changes.set_excluded(Measurement.objects.filter(id=doubted.id), True, who="a", why="b")
    changes.set_retired(Run.objects.filter(id="first"), True, who="a", why="b")
    ship("third")
    assert list(Measurement.objects.filter(excluded=True)) == [doubted]
    assert dict(Run.objects.values_list("id", "retired")) == {
        "run-1": False,
        "first": True,
        "second": False,
        "third": False,
    }
    assert (Sweep.objects.filter(shipped=False).count(), Change.objects.count()) == (own, 2)
