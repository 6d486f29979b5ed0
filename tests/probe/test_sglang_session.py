import json

import pytest

from profiling.costs import formats
from simulation.validation.formats import RecordingFile
from tests.probe.sglang_engine_run import EVENT_MS, LAUNCH_S, PHASES
from tests.sglang_environment import sglang_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    done = sglang_python("-m", "tests.probe.sglang_engine_run", folder)
    assert done.returncode == 0, done.stderr[-6000:]
    files = {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}
    return {**files, "stderr": done.stderr}


def rows(seen, run):
    return [row for step in seen["recording"]["runs"][run]["steps"] for row in step["batch"]]


def test_every_phase_gets_valid_points(seen):
    for phase in PHASES.split():
        assert seen["sweeps"][phase]["points"], phase
        for point in seen["sweeps"][phase]["points"]:
            formats.parse(formats.HostAt, formats.parse(formats.Point, point).at)


def test_launch_time_is_kept_by_graph_mode_and_shared_among_the_layers(seen):
    points = {point["at"]["mode"]: point for point in seen["sweeps"]["launch"]["points"]}
    assert set(points) == {"full", "piecewise", "none"}
    assert all(point["median_ms"] >= LAUNCH_S * 1e3 / 2 for point in points.values())


def test_a_planner_that_waits_for_the_gpu_only_in_prefills_is_found_out(seen):
    facts = seen["sweeps"]["plan"]["facts"]
    assert facts == {"waits_for_gpu": False, "prefill_waits_for_gpu": True}


def test_bookkeeping_leaves_out_the_stalls_the_model_and_the_sampler(seen):
    # The pretend GPU's only work is its events: three before the model, two after the sampler.
    points = seen["sweeps"]["bookkeeping"]["points"]
    assert points[0]["median_ms"] == pytest.approx(5 * EVENT_MS)


def test_a_recording_holds_the_cached_prefix_and_the_decode_that_overlap_wastes(seen):
    decodes = [[100, 1], [101, 1], [102, 1]]
    for request, prefill in enumerate([[0, 100], [64, 36]]):
        own = [sizes for index, *sizes in rows(seen, "in turn") if index == request]
        assert own == [prefill, *decodes]


def test_each_run_starts_with_an_empty_prefix_cache(seen):
    assert rows(seen, "again")[0] == [0, 0, 100]


def test_a_long_prompt_is_recorded_in_chunks_and_received_once(seen):
    steps = seen["recording"]["runs"]["chunked"]["steps"][:2]
    found = [(step["batch"], step["prefill"], step["received"]) for step in steps]
    assert found == [([[0, 0, 1024]], True, [0]), ([[0, 1024, 476]], True, [])]


def test_a_retracted_request_is_noted_and_comes_back_by_a_prefill(seen):
    steps = seen["recording"]["runs"]["crowded"]["steps"]
    at, victim = next((n, s["preempted"][0]) for n, s in enumerate(steps) if s["preempted"])
    back = next(step for step in steps[at:] if victim in [row[0] for row in step["batch"]])
    assert back["prefill"]


def test_the_recording_is_one_that_validation_reads(seen):
    recording = RecordingFile.model_validate(seen["recording"])
    assert (recording.engine, recording.observed.num_gpu_blocks) == ("sglang", 4000)
    assert all(step.host_ms for step in recording.runs["crowded"].steps)


def test_the_scheduler_sleeps_between_runs(seen):
    assert "sleeping" in seen["other"]["statuses"]


def test_a_reply_that_sglang_cuts_short_is_refused(seen):
    assert "cut short a request of 2000 tokens" in seen["other"]["long"]


def test_a_fault_in_the_scheduler_is_raised_here_after_its_traceback(seen):
    assert "scheduler failed" in seen["other"]["fault"]
    assert "AssertionError: a made-up fault" in seen["stderr"]
