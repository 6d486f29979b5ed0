import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from profiling.costs import formats
from profiling.probe.serving import host_points

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    command = [sys.executable, "-m", "tests.probe.engine_run", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}


def test_every_phase_of_a_step_and_a_request_gets_valid_points(seen):
    sweeps = seen["sweeps"]
    for phase in (*host_points.STEP_PHASES, "sample with top_p", "submit", "admit", "http_in"):
        assert sweeps[phase]["points"], phase
    for point in (point for sweep in sweeps.values() for point in sweep["points"]):
        formats.parse(formats.HostAt, formats.parse(formats.Point, point).at)


def test_launch_time_is_kept_by_graph_mode_and_shared_among_the_layers(seen):
    points = {point["at"]["mode"]: point for point in seen["sweeps"]["launch"]["points"]}
    assert set(points) == {"full", "piecewise", "none"}
    assert all(point["median_ms"] >= 1 for point in points.values())  # 2 ms of sleep, 2 layers


def test_a_recording_holds_each_batch_with_the_cached_prefix(seen):
    run = seen["recording"]["runs"]["in turn"]
    rows = [row for step in run["steps"] for row in step["batch"]]
    assert rows == [[0, 0, 100], [0, 100, 1], [0, 101, 1], [1, 64, 36], [1, 100, 1], [1, 101, 1]]
    for request in run["requests"]:
        assert request["sent_s"] < request["queued_s"]
        assert 0 < request["ttft_ms"] <= request["e2e_ms"]


def test_host_points_average_alike_steps_and_leave_out_a_long_pause():
    samples = [({"requests": n}, ms) for n, ms in [(4, 1), (5, 2), (6, 3), (5, 900), (64, 8)]]
    points = [(p["at"], p["mean_ms"], p["samples"]) for p in host_points.points(samples, per=2)]
    assert points == [({"requests": 5}, 1, 3), ({"requests": 64}, 4, 1)]


def test_a_lone_requests_extra_time_in_the_front_end_counts_as_admission():
    def request(tokens, sent, received=0.0):
        return {"input_tokens": tokens, "sent": sent / 1e3, "received": received / 1e3}

    burst = SimpleNamespace(requests=[request(100, 0), request(1100, 1), request(8, 3)])
    submit = host_points.points(host_points.submit_samples([burst]))
    assert [(p["at"]["new_tokens"], p["mean_ms"]) for p in submit] == [(100, 1), (1100, 2)]
    lone = SimpleNamespace(requests=[request(600, 10, 14)])
    [(_, ms)] = host_points.admit_samples([lone], submit)
    assert ms == pytest.approx(4 - 1.5)


def test_a_long_prompt_among_short_ones_is_not_taken_for_a_pause():
    samples = [({"new_requests": 1, "new_tokens": n}, n / 100) for n in [32, 256, 8192] * 5]
    assert [point["samples"] for point in host_points.points(samples)] == [5, 5, 5]
