from datetime import datetime

import numpy as np
import pytest

from profiling.costs import host_speed
from profiling.costs.fits import HostFit
from profiling.latency.models import Run, Sweep

IDS = iter(range(1, 1000))


def swept(run, ms, shipped=True, samples=10):
    points = [
        {"at": {"requests": n}, "median_ms": ms * n, "mean_ms": ms * n, "samples": samples}
        for n in (1, 2, 4)
    ]
    made = Run(id=run, date=datetime(2026, 1, 1 if run in ("usual", "shipped") else 2))
    return {Sweep(id=next(IDS), run=made, shipped=shipped): points}


def ms_for_one(by_sweep, found):
    return HostFit(host_speed.pooled(by_sweep, found)).predict([{"requests": 1}])[0]


def test_a_signature_costs_the_same_whichever_machine_measured_it():
    shared = [swept("fast", 1) | swept("usual", 2) | swept("slow", 5) for _ in range(3)]
    only_fast, only_slow = swept("fast", 3), swept("slow", 15)
    found = host_speed.time_factors([*shared, only_fast, only_slow])
    assert found == pytest.approx({"fast": 0.5, "usual": 1, "slow": 2.5}, rel=1e-3)
    costs = [ms_for_one(each, found) for each in (shared[0], only_fast, only_slow)]
    assert costs == pytest.approx([2, 6, 6], rel=1e-3)


def test_machines_that_measure_later_leave_the_speed_as_it_was():
    shared = swept("usual", 2) | swept("fast", 1) | swept("faster", 0.9)
    assert ms_for_one(shared, host_speed.time_factors([shared])) == pytest.approx(2, rel=1e-3)


def test_the_users_own_machine_sets_the_speed_of_what_it_has_not_measured():
    shared, other = swept("shipped", 1) | swept("own", 3, shipped=False), swept("shipped", 2)
    found = host_speed.time_factors([shared, other])
    assert [ms_for_one(each, found) for each in (shared, other)] == pytest.approx([3, 6], rel=1e-3)


def test_a_run_that_shares_no_signature_changes_no_other():
    old, new = swept("shipped", 1), swept("own", 9, shipped=False)
    assert host_speed.time_factors([old, new]) == pytest.approx({"shipped": 1, "own": 1})


def test_a_sweep_with_more_samples_counts_no_more():
    both = swept("a", 1, samples=90) | swept("b", 2, samples=10)
    assert ms_for_one(both, {}) == pytest.approx(1.5)


def test_one_time_near_zero_or_one_far_point_does_not_swamp_the_held_out_error():
    rng = np.random.default_rng(0)
    shapes = [({"requests": n, "new_requests": n}, 1 + 0.1 * n) for n in range(1, 30)]
    shapes += [({"requests": 3, "new_requests": 3}, 1e-4), ({"requests": 300}, 1.0)]
    points = [{"at": at, "mean_ms": ms * rng.normal(1, 0.02), "samples": 5} for at, ms in shapes]
    fit = HostFit(points)
    assert fit.held_out_error < 0.15
    assert fit.predict([{"requests": 20, "new_requests": 20}])[0] == pytest.approx(3, rel=0.1)


def test_a_time_near_zero_weighs_no_more_than_the_others():
    times = {30: 1.0, 50: 1e-4, 70: 1.1, 200: 1.1, 700: 1.4, 1300: 1.7}
    fit = HostFit(
        [{"at": {"new_tokens": n}, "mean_ms": ms, "samples": 1} for n, ms in times.items()]
    )
    assert fit.predict([{"new_tokens": 60}])[0] > 0.7
