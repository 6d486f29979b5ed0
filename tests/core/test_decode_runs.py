"""Runs of decodes are advanced in one move, unless steps are logged. Nothing else may differ."""

from dataclasses import replace

import numpy as np
import pytest

from profiling.costs.stores import shipped_store
from simulation.config import Config
from simulation.core.result import BY_REQUEST
from simulation.core.simulator import ReplicaGroup, Simulator, simulate
from simulation.core.structs import listed
from simulation.core.workload import Workload
from simulation.deployment import resolve

ENGINES = [
    {"engine_args": {"max_model_len": 4096}},
    {"engine_args": {"max_model_len": 4096, "num_gpu_blocks_override": 600, "max_num_seqs": 12}},
    {"engine_args": {"async_scheduling": False}, "attention_backend": "FLASHINFER"},
    {"engine": "sglang", "engine_args": {"max_total_tokens": 9000, "scheduler_recv_interval": 5}},
    {"engine": "sglang", "engine_args": {"max_total_tokens": 9000, "page_size": 16}},
    {"engine": "sglang", "engine_args": {"disable_overlap_schedule": True}},
    {"engine": "sglang", "engine_version": "1.0.1", "engine_args": {"max_running_requests": 12}},
]


def started(config):
    given = Config(model="meta-llama/Meta-Llama-3.1-8B", gpu="H100-SXM", **config)
    deployment = resolve(given, shipped_store())
    return deployment.settings, deployment.step_costs()


def random_workload(rng, size=80):
    prompts = rng.integers(1, 1500, size)
    columns = {"input_tokens": prompts, "output_tokens": rng.integers(1, 400, size)}
    if rng.random() < 0.3:
        columns["concurrency"] = int(rng.integers(1, 20))
    else:
        columns["arrival_s"] = rng.exponential(1 / rng.choice([1, 5, 30]), size).cumsum()
    if rng.random() < 0.4:
        columns |= {"prefix_id": rng.integers(5, size=size), "prefix_tokens": prompts // 2}
    return Workload(**columns)


@pytest.mark.parametrize("config", ENGINES, ids=str)
def test_a_run_gives_what_its_steps_would(config):
    settings, costs = started(config)
    for seed in range(16):
        rng = np.random.default_rng(seed)
        workload, own = (
            random_workload(rng),
            replace(costs, host_ms=costs.host_ms * 4 ** (seed % 3)),
        )
        fleet = {
            "replicas": 1 + 2 * (seed % 2),
            "router": rng.choice(["round_robin", "least_loaded"]),
        }
        quick, logged = (
            simulate(workload, settings, own, **fleet, log_steps=logs, window=slice(10, 60))
            for logs in (False, True)
        )
        for name in (*BY_REQUEST, "itl_counts", "peak_running", "peak_used_blocks", "stalled_s"):
            np.testing.assert_array_equal(getattr(quick, name), getattr(logged, name), name)
        # The usage of drafts, loads and adapters comes last, and is empty.
        totals = ([*each.usage[:6], *each.timeline] for each in (quick, logged))
        for one, other in zip(*totals, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


def turns_of(workload, engine):
    simulator = Simulator(workload, [ReplicaGroup(*started({"engine": engine}))])
    schedulers, turns = listed(simulator.new_schedulers()), 0
    while not simulator.cluster.run(schedulers, 1):  # Until a step has ended.
        turns += 1
    assert simulator.ledger.tokens_out == workload.output_tokens.sum()
    return turns


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_lone_reply_takes_a_few_turns_of_the_loop(engine):
    assert turns_of(Workload(arrival_s=[0], input_tokens=[100], output_tokens=[2000]), engine) < 10


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("sharing", [{}, {"prefix_id": [0, 0], "prefix_tokens": [64, 64]}])
def test_two_replies_take_few_whether_or_not_they_share_keys(engine, sharing):
    lengths = {"input_tokens": [100, 100], "output_tokens": [2000, 2000]}
    assert turns_of(Workload(arrival_s=[0, 1], **lengths, **sharing), engine) < 20
