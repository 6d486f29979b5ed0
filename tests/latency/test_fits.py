from types import SimpleNamespace

import numpy as np
import pytest

from profiling.costs import roofline
from profiling.costs.errors import CannotAnswer
from profiling.costs.fits import AttentionFit, Curve, HostFit
from profiling.costs.formats import Subject
from profiling.costs.gpu_catalog import GPUS
from tests.latency.made_up import linear, operation, true_ms

H100 = SimpleNamespace(**GPUS["H100-SXM"])
LINEAR = linear(4096, 4096)


def curve(pairs, entry=LINEAR):
    points = [{"at": {"tokens": size}, "median_ms": ms} for size, ms in pairs]
    return Curve(Subject.model_validate(entry), points, H100)


def test_a_staircase_is_followed_and_its_gaps_are_straight_lines():
    steps = curve([(1, 1.0), (128, 1.0), (129, 2.0), (257, 4.0)])
    assert steps.ms(np.array([0.0, 64, 128, 129, 193])).tolist() == [0, 1, 1, 2, 3]


def test_no_line_joins_aligned_sizes_to_others():
    pairs = [(1023, 5.0), (1024, 1.0), (2047, 10.0), (2048, 2.0), (4095, 20.0), (4096, 4.0)]
    points = [{"at": {"tokens": size}, "median_ms": ms} for size, ms in pairs]
    both = Curve(Subject.model_validate(LINEAR), points, H100, alignment=4)
    assert both.ms(np.array([1535.0, 1536])) == pytest.approx([7.5, 1.5])
    for size, own in ((8192.0, pairs[1::2]), (8193.0, pairs[::2])):  # Beyond the sweep, too.
        assert both.ms(np.array([size])) == curve(own).ms(np.array([size]))
    assert both.held_out_error == pytest.approx(0)


def test_repeated_points_are_pooled_so_that_one_bad_run_does_not_count():
    assert curve([(1, 1.0), (1, 9.0), (1, 1.1)]).ms(np.array([1.0])) == [1.1]


def test_held_out_error_is_nought_on_a_line_and_shows_a_bump():
    assert curve([(1, 1.0), (2, 2.0), (4, 4.0)]).held_out_error == 0
    assert curve([(1, 1.0), (2, 4.0), (4, 4.0)]).held_out_error == 0.5
    assert curve([(1, 1.0), (2, 4.0)]).held_out_error is None


def test_a_sweep_that_ended_while_memory_bound_is_extrapolated_by_flops():
    def truth(size):
        return true_ms(LINEAR["signature"], {"tokens": size})

    short = curve([(size, truth(size)) for size in (1, 8, 32)])
    assert short.ms(np.array([16384.0])) == pytest.approx(truth(16384), rel=0.35)
    assert short.covers(np.array([32.0, 33.0])).tolist() == [True, False]


def test_an_extrapolation_is_never_faster_than_the_gpu():
    impossibly_fast = curve([(1, 1e-6), (2, 1e-6)])
    assert impossibly_fast.ms(np.array([8192.0])) >= 8192 * 2 * 4096**2 / 989.5e12 * 1e3 * 0.999


def test_a_cost_with_no_known_work_keeps_its_slope():
    unknown = curve([(1, 1.0), (50, 1.5), (100, 2.0)], operation("other", "tokens", {}))
    assert unknown.ms(np.array([200.0])) == pytest.approx(3.0)


def test_a_mixture_of_experts_reads_more_weights_until_it_touches_them_all():
    work = {"bytes_per_unit": 1e-9, "bytes_fixed": 3.35e9}
    moe = Subject.model_validate(
        operation("moe", "tokens", {"num_experts": 8, "top_k": 2}, work=work)
    )
    times = roofline.times_at_sizes(moe, np.array([1.0, 2, 1000]), H100)
    assert times.memory_ms == pytest.approx([1, 1.75, 4])


def test_a_window_bounds_the_work_of_attention():
    dims = {"num_heads": 1, "num_kv_heads": 1, "head_size": 64, "window": 4}
    subject = Subject.model_validate(operation("attention", "batch", dims))
    _, ms_per_pair = roofline.attention_rates(subject.signature, H100)
    times = roofline.times_at(subject, [{"batch": [[1, 5, 2]]}], H100)
    assert times.compute_ms / ms_per_pair == pytest.approx([2 * (2 + 3 + 4 + 4 + 4)])


def host_point(ms, **at):
    return {"at": at, "mean_ms": ms, "samples": 1}


def test_host_costs_are_a_line_for_each_mode_and_a_point_with_no_mode_serves_all():
    points = [host_point(1 + 0.5 * n, mode="full", requests=n) for n in (1, 2, 8)]
    points += [host_point(9 + 0.01 * n, mode="none", tokens=n) for n in (600, 900, 4000)]
    fit = HostFit(points)
    assert fit.coefficients[0] == pytest.approx([1, 0.5, 0, 0, 0], abs=1e-9)
    assert fit.coefficients[2] == pytest.approx([9, 0, 0.01, 0, 0], abs=1e-9)
    assert fit.covers_mode.tolist() == [True, False, True]
    assert HostFit([host_point(2.0)]).coefficients[:, 0] == pytest.approx([2, 2, 2])


def test_noisy_host_times_are_fitted_to_their_mean():
    times = np.random.default_rng(0).lognormal(0, 0.5, 400)
    fit = HostFit([host_point(ms) for ms in times])
    assert fit.coefficients[0, 0] == pytest.approx(times.mean())


def test_weights_of_one_byte_are_multiplied_at_the_fp8_rate():
    halved = {**LINEAR["work"], "bytes_fixed": 4096**2}
    wide, narrow = (
        roofline.times_at_sizes(Subject.model_validate(entry), np.array([1.0]), H100).compute_ms
        for entry in (LINEAR, {**LINEAR, "work": halved})
    )
    assert wide == pytest.approx(2 * narrow)


def test_attention_times_that_no_model_fits_are_refused():
    dims = {"num_heads": 8, "num_kv_heads": 2, "head_size": 64}
    subject = Subject.model_validate(operation("attention", "batch", dims))
    at = {"mode": "full", "batch": [[100, 1, 1]]}
    points = [{"at": at, "median_ms": ms} for ms in (0.01, 10.0) * 10]
    with pytest.raises(CannotAnswer, match="No latency model fits"):
        AttentionFit(subject, points, {}, H100)
