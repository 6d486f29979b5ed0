"""Engines that take turns on one GPU."""

from dataclasses import replace

import numpy as np
import pytest

from simulation.core.shared_gpu import finish_together
from simulation.core.simulator import ReplicaGroup, Simulator, simulate
from tests.core.helpers import ROOMY, flat_costs, random_case, requests, varied_costs

SLICE_MS, SWITCH_MS = 1.024, 0.13
HOST = {"schedule": 0.11, "plan": 0.37, "update": 0.07}


def together(*engines, log_steps=True):
    simulators = [
        Simulator(workload, [ReplicaGroup(settings, costs)], log_steps=log_steps)
        for workload, settings, costs in engines
    ]
    return finish_together(simulators, SLICE_MS, SWITCH_MS)


def slice_by_slice(logs):
    """When each engine's steps end, given only when they were launched and their work."""
    queues = [[[step["launch_s"] * 1e3, step["gpu_ms"]] for step in steps] for steps in logs]
    ends, owner, now, slice_end = [[] for _ in logs], 0, 0.0, SLICE_MS
    has_ended = False
    while any(queues):
        ready = [queue[0][0] if queue else np.inf for queue in queues]
        in_turn = [(owner + n) % len(logs) for n in range(1, len(logs))]
        waiting = [n for n in in_turn if ready[n] <= now]
        stops, has_ended = has_ended or ready[owner] > now or now == slice_end, False
        if waiting and stops:
            owner, now = waiting[0], now + SWITCH_MS
            slice_end = now + SLICE_MS
        elif now == slice_end:
            slice_end += SLICE_MS
        elif ready[owner] > now:
            now = min(*ready, slice_end)
        elif (step := queues[owner][0])[1] > slice_end - now:
            step[1], now = step[1] - (slice_end - now), slice_end
        else:
            now += queues[owner].pop(0)[1]
            ends[owner].append(now / 1e3)
            has_ended = True
    return ends


@pytest.mark.parametrize("seed", range(8))
def test_every_step_ends_when_it_does_slice_by_slice(seed):
    engines = []
    for number in range(2 + seed % 2):
        workload, settings = random_case(10 * seed + number)
        body_ms = 0.9 + 1.7 * number + np.sqrt(np.arange(8193) / 7)
        costs = flat_costs(body_ms, waits_for_gpu=(seed + number) % 3 == 0, **HOST)
        engines.append((workload, settings, costs))
    results = together(*engines)
    logs = [each.step_logs[0].steps for each in results]
    for steps, ends_s, (_, _, costs) in zip(logs, slice_by_slice(logs), engines, strict=True):
        assert steps["gpu_end_s"] == pytest.approx(ends_s, abs=1e-7)
        assert (steps["done_s"] >= steps["gpu_end_s"] - 1e-9).all()
        assert (steps["scheduled_s"][2:] > steps["done_s"][:-2]).all()
        if costs.waits_for_gpu:
            planned_s = steps["launch_s"][1:] - HOST["plan"] / 1e3
            assert (planned_s >= steps["gpu_end_s"][:-1] - 1e-9).all()
    assert all(each.stalled_s > 0 for each in results)


@pytest.mark.parametrize("seed", range(4))
def test_an_engine_whose_neighbour_is_idle_runs_as_it_does_alone(seed):
    workload, settings = random_case(seed)
    costs = replace(varied_costs(), waits_for_gpu=seed % 2 == 1)
    alone = simulate(workload, settings, costs)
    first, late = together((workload, settings, costs), (requests((99, 9, 3)), ROOMY, costs))
    np.testing.assert_allclose(first.finish_s, alone.finish_s, rtol=0, atol=1e-9)
    assert late.stalled_s <= SWITCH_MS / 1e3 + 1e-9


@pytest.mark.parametrize("waits", [False, True])
def test_times_are_the_same_when_no_step_is_logged(waits):
    """The loop is then free to advance several steps at once."""
    costs, rng = varied_costs(), np.random.default_rng(0)
    one = {"attention_params": costs.attention_params[:1], "attention_calls": [4]}
    costs = replace(costs, waits_for_gpu=waits, **one)
    rows = ([(at_s, 90, 150) for at_s in rng.uniform(0, 20, 12)] for _ in "abc")
    engines = [(requests(*each), ROOMY, costs) for each in rows]
    for logged, plain in zip(together(*engines), together(*engines, log_steps=False), strict=True):
        np.testing.assert_allclose(plain.finish_s, logged.finish_s, rtol=0, atol=1e-7)
        assert plain.stalled_s > 0


@pytest.mark.parametrize(("step_ms", "turns"), [(0.9, 1), (1.1, 2), (2.0, 2), (2.1, 3)])
def test_a_step_waits_for_a_busy_neighbours_whole_slice_before_each_of_its_own(step_ms, turns):
    own, _ = together(
        (requests((0, 9, 200)), ROOMY, flat_costs(step_ms, **HOST)),
        (requests((0, 9, 2)), ROOMY, flat_costs(900, **HOST)),
    )
    assert own.tpot_ms == pytest.approx(step_ms + turns * (SLICE_MS + 2 * SWITCH_MS), rel=0.01)


def test_an_engine_that_waits_for_its_host_leaves_that_time_to_the_other():
    engine = requests((0, 9, 100)), ROOMY, flat_costs(2, launch=20, **HOST)
    slow_host, busy = together(engine, (requests((0, 9, 100)), ROOMY, flat_costs(10, **HOST)))
    assert slow_host.tpot_ms == pytest.approx(simulate(*engine).tpot_ms, rel=0.01)
    switching = 1 + 2 * SWITCH_MS / SLICE_MS
    assert busy.tpot_ms == pytest.approx(10 * switching / (1 - 2 / 20.55), rel=0.02)
