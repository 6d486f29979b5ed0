from itertools import islice

import numpy as np
import pytest

from profiling.probe import shares
from profiling.probe.sweeps import batches, curves
from profiling.probe.sweeps.bench import CurveBench

LIMITS = {"tokens": 16384, "requests": 1024, "context": 131072}


def sweep(time_of, limit=16384, covered=0):
    return curves.sweep(lambda size: {"median_ms": time_of(size)}, limit, covered)


def test_points_gather_at_a_step_in_the_curve():
    def stairs(size):
        return 1.0 if size <= 264 else 2.0

    points = sweep(stairs)
    assert {264, 272} <= set(points)
    assert len(sweep(lambda size: 1 + size / 100)) < len(points) <= curves.MAX_POINTS


def test_a_bent_curve_is_followed_within_the_tolerance():
    def bent(size):
        return max(0.05, size / 3000)

    points = sweep(bent)
    sizes = np.arange(8, 16385, 8)
    fitted = np.interp(sizes, list(points), [point["median_ms"] for point in points.values()])
    assert np.max(np.abs(fitted / np.vectorize(bent)(sizes) - 1)) < curves.TOLERANCE


def test_only_the_range_that_is_not_covered_is_kept():
    points = sweep(float, limit=5000, covered=2048)
    assert min(points) > 2048 and max(points) == 5000


def test_a_lost_point_loses_nothing_else():
    points = curves.sweep(lambda size: None if size == 64 else {"median_ms": size}, 256)
    assert 64 not in points and {32, 128, 256} <= set(points)


def test_batches_reach_every_limit_and_pass_none():
    reached = [batches.reach(batch) for batch in islice(batches.draw(LIMITS, {}, 10**6), 200)]
    assert {name: max(reach[name] for reach in reached) for name in LIMITS} == LIMITS


def test_a_small_cache_still_reaches_the_most_requests():
    drawn = islice(batches.draw(LIMITS, {}, 2**18), 5)
    assert max(batches.reach(batch)["requests"] for batch in drawn) == LIMITS["requests"]


def test_batches_are_of_every_kind():
    kinds = {
        (
            any(new == 1 for _, new, _ in batch),
            any(new > 1 and not old for old, new, _ in batch),
            any(new > 1 and old > 0 for old, new, _ in batch),
        )
        for batch in islice(batches.draw(LIMITS, {}, 10**6), 200)
    }
    assert len(kinds) == 7


def test_a_longer_context_draws_only_longer_batches():
    drawn = list(islice(batches.draw(LIMITS, {**LIMITS, "context": 32768}, 10**6), 30))
    assert len(drawn) == 30
    assert all(batches.reach(batch)["context"] > 32768 for batch in drawn)


def test_host_tasks_share_an_engine_for_each_model_and_backend():
    def task(op, model, **attrs):
        recipe = {"kind": "host", "engine_args": {"enforce_eager": False}}
        return {"signature": {"op": op, "attrs": attrs}, "model": model, "recipe": recipe}

    tasks = [
        task("host_emit", "a"),
        task("host_launch", "a", attention_backend="X"),
        task("host_launch", "a", attention_backend="Y"),
        task("host_launch", "b", attention_backend="X"),
    ]
    assert shares.deal(tasks, 2) == [[[tasks[1], tasks[0]], [tasks[2]]], [[tasks[3]]]]


def test_a_sweep_chooses_only_sizes_that_were_foreseen():
    assert set(sweep(lambda size: 1 + size % 7)) <= set(curves.candidates(16384))


@pytest.mark.parametrize("multiple", [1, 4, 16])
def test_a_product_is_measured_on_both_sides_of_the_alignment_that_it_needs(multiple):
    class Product(CurveBench):
        def call_at(self, size):
            return size

        def time(self, size, hot):
            return {"median_ms": (100 + size) * (5 if size % multiple else 1)}

    found = Product({"signature": {"axis": "tokens"}, "limits": LIMITS}).sweep()
    assert found.facts == ({"alignment": multiple} if multiple > 1 else {})
    sizes = np.array([point["at"]["tokens"] for point in found.points])
    for kind in {True, multiple == 1}:
        own = sizes[((sizes % multiple == 0) == kind) & (sizes > 16)]
        assert own[-1] >= 16383 and max(own[1:] / own[:-1]) < 2.1
