import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from profiling.costs.attention_model import linear_params
from simulation.core.metrics import statistic, summarize
from simulation.core.simulator import simulate
from simulation.core.workload import Workload
from tests.core.helpers import ROOMY, flat_costs, random_case, requests, varied_costs

ONE = requests((0, 10, 2))
LONG = requests(*((at, 10, 10_000) for at in range(2500)))
HUGE_CACHE = replace(ROOMY, num_gpu_blocks=10**12)


def test_the_summary_counts_only_what_completed():
    workload = requests(
        (1, 32, 5), (2, 32, 1), (2, 99999, 1), prefix_id=[0] * 3, prefix_tokens=[32] * 3
    )
    summary = summarize(simulate(workload, ROOMY, flat_costs(10)))
    assert summary["e2e_ms"] == approx({"mean": 30, "p50": 30, "p90": 46, "p95": 48, "p99": 49.6})
    assert summary["tpot_ms"]["mean"] == approx(10)
    assert (summary["completed"], summary["rejected"], summary["preemptions"]) == (2, 1, 0)
    assert summary["requests_per_s"] == approx(2 / 1.01)
    assert summary["output_tokens_per_s"] == approx(6 / 1.01)
    assert summary["prefix_cache_hit_rate"] == 16 / 64


@pytest.mark.parametrize("concurrency", [None, 3])
def test_a_run_that_rejects_everything_has_no_latencies(concurrency):
    workload = requests((0, 99999, 1), concurrency=concurrency)
    summary = summarize(simulate(workload, ROOMY, flat_costs(), replicas=2, log_steps=True))
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["ttft_ms"]["p50"] is summary["itl_ms"]["mean"] is None
    assert (summary["completed"], summary["rejected"]) == (0, 1)


def test_inter_token_latency_is_within_a_thousandth_of_the_exact_gaps():
    rng = np.random.default_rng(0)
    workload = requests(*((at / 50, rng.integers(1, 900), rng.integers(1, 90)) for at in range(80)))
    settings = replace(ROOMY, num_gpu_blocks=150, async_scheduling=False)
    result = simulate(workload, settings, flat_costs(2 + np.arange(8193) / 30), log_steps=True)
    log, gaps = result.step_logs[0], []
    done_s, ends = (
        np.repeat(log.steps["done_s"], log.steps["requests"]),
        log.rows[:, 1:].sum(axis=1),
    )
    for index, prompt in enumerate(workload.input_tokens):
        gaps += list(np.diff(done_s[(log.rows[:, 0] == index) & (ends >= prompt)]) * 1e3)
    assert result.preemptions.any()
    assert statistic(result, "itl_ms", "mean") == approx(np.mean(gaps))
    for percent in (0, 50, 90, 99.9, 100):
        exact = np.percentile(gaps, percent)
        assert statistic(result, "itl_ms", f"p{percent}") == approx(exact, rel=1e-3)


@pytest.mark.parametrize("names", [("ttft", "p50"), ("ttft_ms", "p101"), ("ttft_ms", "pnan")])
def test_an_unknown_statistic_is_refused(names):
    with pytest.raises(ValueError, match="must be"):
        statistic(simulate(ONE, ROOMY, flat_costs()), *names)


def test_progress_rises_to_one():
    shares = []
    simulate(LONG, HUGE_CACHE, flat_costs(), progress=shares.append)
    assert 0 < shares[0] < shares[1] < shares[-1] == 1


def test_an_exception_from_progress_cancels_the_run():
    shares = []

    def cancel(share):
        shares.append(share)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        simulate(LONG, HUGE_CACHE, flat_costs(), progress=cancel)
    assert shares[-1] < 0.5


def test_threads_that_share_their_inputs_get_the_same_result():
    (workload, settings), costs = random_case(4), varied_costs()
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: summarize(simulate(workload, settings, costs)), range(16))
    assert list(results) == [summarize(simulate(workload, settings, costs))] * 16


def test_logging_steps_changes_nothing():
    workload = requests(*((at / 10, 100, 300) for at in range(100)))
    plain, logged = (
        simulate(workload, ROOMY, varied_costs(), log_steps=log) for log in (False, True)
    )
    assert summarize(plain) == summarize(logged)
    assert plain.step_logs == ()
    assert len(logged.step_logs[0].rows) == 100 * 300


@pytest.mark.parametrize(
    ("options", "message"),
    [({"replicas": 0}, "replicas must be at least 1"), ({"router": "dice"}, "round_robin")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        simulate(ONE, ROOMY, flat_costs(), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"body_ms": np.ones(100)}, "must reach 8192 tokens"),
        ({"head_ms": np.full(1025, np.nan)}, "head_ms must be finite"),
        ({"attention_params": [[1.0]], "attention_calls": [1]}, "must hold"),
        ({"attention_params": [linear_params(np.nan, 0, 0)], "attention_calls": [1]}, "not finite"),
        (
            {"attention_params": [linear_params(1e300, 0, 0)], "attention_calls": [1e9]},
            "overflowed",
        ),
    ],
)
def test_costs_that_make_no_sense_end_in_an_error(changes, message):
    with pytest.raises(ValueError, match=message):
        simulate(ONE, ROOMY, replace(flat_costs(), **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_tokens": [1, 0]}, "Request 1: output_tokens must be from 1"),
        ({"input_tokens": [5, 2.5]}, "Request 1: input_tokens must be a whole number"),
        ({"arrival_s": [0, np.nan]}, "Request 1: arrival_s"),
        ({"arrival_s": None}, "either arrival_s or a concurrency"),
        ({"prefix_id": [1, 1], "prefix_tokens": [5, 6]}, "Request 1: prefix_tokens exceeds"),
        ({"prefix_id": [-1, 1], "hash_ids": [4], "hash_counts": [0, 1]}, "not both"),
        ({"hash_ids": [4, 5], "hash_counts": [0, 1]}, "sum of hash_counts"),
        ({"hash_ids": ["a"], "hash_counts": [0, 1]}, "whole numbers"),
        ({"hash_block_tokens": 0}, "hash_block_tokens"),
    ],
)
def test_a_bad_workload_names_its_fault(changes, message):
    columns = {"arrival_s": [0, 0], "input_tokens": [5, 5], "output_tokens": [1, 1]}
    with pytest.raises(ValueError, match=message):
        Workload(**columns | changes)
