"""A run that is reused is the one that would have been made."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from simulation.core.pool import ReplicaGroup
from simulation.core.result import BY_REQUEST
from simulation.core.simulator import simulate
from simulation.reuse import NO_REUSE, TABLE_REQUESTS, Runs
from simulation.steady import Fleet
from simulation.traffic.sustained import Sustained
from simulation.traffic.synthetic import Synthetic
from tests.core.helpers import ROOMY, flat_costs, random_case, requests, varied_costs

FEW = requests(*[(0, 40, 5)] * 4)


def served(runs, workload=FEW, costs=None, **changes):
    group = ReplicaGroup(replace(ROOMY, **changes), costs or flat_costs())
    return runs.serve(workload, group, None, None).result


def test_under_any_limits_the_result_is_that_of_simulating():
    costs, reused = varied_costs(), set()
    for seed in range(24):
        workload, settings = random_case(seed)
        graphs = {"max_cudagraph_capture_size": 16} if seed % 3 else {}
        free = replace(ROOMY, **graphs)
        runs, first = Runs(), {}
        for seqs, tokens, blocks in product((8, 24, 64), (256, 4096, 8192), (90, 400, 800)):
            limits = {"max_num_seqs": seqs, "max_num_batched_tokens": tokens}
            own = replace(settings if seed % 2 else free, **limits, num_gpu_blocks=blocks)
            own = replace(own, max_model_len=256)
            result = runs.serve(workload, ReplicaGroup(own, costs), None, None).result
            made_for = first.setdefault(result, own)
            if changed := {name for name, v in vars(own).items() if v != vars(made_for)[name]}:
                reused |= changed
                fresh = simulate(workload, own, costs)
                for name in BY_REQUEST:
                    np.testing.assert_array_equal(getattr(result, name), getattr(fresh, name))
    assert reused >= {"max_num_seqs", "max_num_batched_tokens"}


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({"max_num_seqs": 256, "max_num_batched_tokens": 1024, "num_gpu_blocks": 2000}, True),
        ({"max_num_seqs": 32}, False),  # It has fewer CUDA graphs.
        ({"max_num_seqs": 2}, False),
        ({"max_num_seqs": 128, "max_num_batched_tokens": 128}, False),
        ({"num_gpu_blocks": 8}, False),
        ({"async_scheduling": False}, False),
        ({"costs": flat_costs(head_ms=1.0)}, False),
        ({"workload": requests(*[(0, 40, 6)] * 4)}, False),
    ],
)
def test_only_limits_that_were_not_reached_may_differ(changes, is_reused):
    runs = Runs()
    assert (served(runs) is served(runs, **changes)) == is_reused


def test_runs_that_share_a_workloads_prefixes_are_those_that_find_their_own():
    costs, runs, hits = varied_costs(), Runs(), 0
    for seed in range(12):
        workload, settings = random_case(seed)
        for replicas in (1, 3, 2):
            group = ReplicaGroup(settings, costs, replicas, "prefix_affinity")
            result = runs.serve(workload, group, None, None).result
            fresh = simulate(workload, **group._asdict())
            for name in BY_REQUEST:
                np.testing.assert_array_equal(getattr(result, name), getattr(fresh, name))
            hits += result.cached_tokens.sum()
    assert hits


def test_a_capacity_is_the_same_whatever_was_run_before():
    traffic, runs, found = Sustained(Synthetic(input_tokens=300, output_tokens=20), 1), Runs(), []
    for seqs, tokens in product((8, 16), (512, 4096, 8192)):
        settings = replace(ROOMY, max_num_seqs=seqs, max_num_batched_tokens=tokens)
        shared, alone = (
            Fleet(traffic, settings, varied_costs(), 1, "round_robin", runs=each).capacity()
            for each in (runs, NO_REUSE)
        )
        assert shared == alone
        found.append(shared)
    assert len(set(found)) > 2


def test_the_run_that_was_used_longest_ago_is_dropped():
    runs = Runs(2 * (len(FEW) + TABLE_REQUESTS))
    first, second = (served(runs, max_num_seqs=seqs) for seqs in (1, 2))
    assert served(runs, max_num_seqs=1) is first
    served(runs, max_num_seqs=3)
    assert served(runs, max_num_seqs=1) is first and served(runs, max_num_seqs=2) is not second
