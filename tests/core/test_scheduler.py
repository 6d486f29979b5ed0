from dataclasses import replace

import numpy as np
import pytest

from simulation.core.simulator import simulate
from simulation.core.workload import Workload
from tests.core.helpers import (
    ROOMY,
    batches,
    flat_costs,
    random_case,
    requests,
    varied_costs,
    windows,
)

SYNC = replace(ROOMY, async_scheduling=False)


def run(workload, settings=SYNC, **changes):
    return simulate(workload, replace(settings, **changes), flat_costs(), log_steps=True)


def test_a_long_prompt_is_chunked_behind_the_running_requests():
    result = run(requests((0, 10, 3), (0, 150, 1)), max_num_batched_tokens=64, max_num_seqs=8)
    assert batches(result) == [
        [[0, 0, 10], [1, 0, 54]],
        [[0, 10, 1], [1, 54, 63]],
        [[0, 11, 1], [1, 117, 33]],
    ]


def test_without_chunked_prefill_a_prompt_waits_for_a_step_that_holds_it():
    limits = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "max_model_len": 64}
    result = run(requests((0, 10, 2), (0, 60, 1)), enable_chunked_prefill=False, **limits)
    assert batches(result) == [[[0, 0, 10]], [[0, 10, 1], [1, 0, 60]]]


def test_a_full_cache_preempts_the_newest_request_which_resumes_from_its_surviving_blocks():
    result = run(requests((0, 8, 3), (0, 8, 3)), block_size=4, num_gpu_blocks=5)
    assert batches(result) == [
        [[0, 0, 8], [1, 0, 8]],
        [[0, 8, 1]],  # takes the second block of request 1
        [[0, 9, 1]],
        [[1, 4, 5]],
        [[1, 9, 1]],
    ]
    assert result.preemptions.tolist() == [0, 1]
    assert result.step_logs[0].steps["preempted"].tolist() == [0, 1, 0, 0, 0]
    assert result.cached_tokens.tolist() == [0, 0]


def test_a_shared_prefix_is_hit_in_whole_blocks_and_never_includes_the_last_token():
    rows = [(0, 100, 1), (1, 100, 1), (2, 64, 1), (3, 100, 1)]
    workload = requests(*rows, prefix_id=[7, 7, 7, 8], prefix_tokens=[70, 70, 64, 70])
    assert run(workload).cached_tokens.tolist() == [0, 64, 48, 0]
    assert not run(workload, enable_prefix_caching=False).cached_tokens.any()


@pytest.mark.parametrize("chain, hit", [([0, 1], 32), ([0, 1, 2, 3], 64)])
def test_only_a_chain_longer_than_its_prompt_shares_the_reply(chain, hit):
    rows = [
        {"arrival_s": 0, "input_tokens": 32, "output_tokens": 40, "hash_ids": chain},
        {"arrival_s": 9, "input_tokens": 90, "output_tokens": 1, "hash_ids": [0, 1, 2, 3]},
    ]
    workload = Workload.from_requests(rows, hash_block_tokens=16)
    assert run(workload).cached_tokens.tolist() == [0, hit]


def test_chains_of_hashes_share_only_as_far_as_they_agree_from_the_start():
    chains = [[0, 2, 3], [0, 2, 4], [9, 2, 3], [2, 0, 3], [0, 2, 3, 5], []]
    rows = [
        {"arrival_s": at, "input_tokens": 2000, "output_tokens": 1, "hash_ids": chain}
        for at, chain in enumerate(chains)
    ]
    assert run(Workload.from_requests(rows)).cached_tokens.tolist() == [0, 1024, 0, 0, 1536, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rows = [(at, 33, 1) for at in range(4)]
    workload = requests(*rows, prefix_id=[1, 2, 3, 1], prefix_tokens=[32] * 4)
    assert run(workload, num_gpu_blocks=7).cached_tokens.tolist() == [0, 0, 0, 16]


def test_a_sliding_window_gives_back_the_blocks_behind_it():
    workload = requests((0, 16, 500))
    assert run(workload).peak_used_blocks == 33
    assert run(workload, groups=windows(32)).peak_used_blocks == 3


def test_a_request_longer_than_the_context_or_the_cache_is_rejected():
    workload = requests((0, 60, 4), (0, 60, 5), (0, 60, 6))
    assert run(workload, max_model_len=64).rejected.tolist() == [False, True, True]
    result = run(workload, num_gpu_blocks=5)
    assert result.rejected.tolist() == [False, False, True]
    assert np.isnan(result.ttft_ms).tolist() == [False, False, True]


@pytest.mark.parametrize("seed", range(40))
def test_the_longest_request_that_is_accepted_finishes(seed):
    settings = random_case(seed)[1]
    longest = settings.longest_request
    workload = requests((0, longest - 1, 1), (0, 1, longest - 1), (0, longest // 2, longest // 2))
    assert np.isfinite(run(workload, settings).finish_s).all()


def test_tokens_and_blocks_are_conserved_and_time_moves_forward():
    for seed in range(1000, 1300):
        workload, settings = random_case(seed)
        result = simulate(workload, settings, varied_costs(), log_steps=True)
        done, log = ~result.rejected, result.step_logs[0]
        times = [result.arrival_s, result.sent_s, result.queued_s, result.first_token_s]
        assert (np.diff([*times, result.finish_s], axis=0)[:, done] >= 0).all()
        assert result.itl_counts.sum() == (workload.output_tokens[done] - 1).sum()
        assert (log.steps["gpu_start_s"][1:] >= log.steps["gpu_end_s"][:-1]).all()
        assert (log.steps["tokens"] <= settings.max_num_batched_tokens).all()
        assert result.peak_running <= settings.max_num_seqs
        assert result.peak_used_blocks < settings.num_gpu_blocks
        computed = np.bincount(log.rows[:, 0], log.rows[:, 2], len(workload)) + result.cached_tokens
        needed = workload.input_tokens + workload.output_tokens - 1
        assert (computed == needed)[done & (result.preemptions == 0)].all()
