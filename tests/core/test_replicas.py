import numpy as np
import pytest

from simulation.core.simulator import ROUTERS, ReplicaGroup, Simulator, simulate
from simulation.core.workload import Workload
from tests.core.helpers import (
    ROOMY,
    flat_costs,
    random_case,
    random_sglang_case,
    requests,
    varied_costs,
)


@pytest.mark.parametrize("router", ROUTERS)
def test_each_replica_serves_its_requests_as_it_would_alone(router):
    rng = np.random.default_rng(1)
    columns = {
        "arrival_s": rng.exponential(0.01, 200).cumsum(),
        "input_tokens": rng.integers(60, 120, 200),
        "output_tokens": rng.integers(1, 60, 200),
        "prefix_id": rng.integers(9, size=200),
        "prefix_tokens": np.full(200, 60),
    }
    settings = random_case(4)[1]
    result = simulate(Workload(**columns), settings, varied_costs(), replicas=5, router=router)
    for replica in range(5):
        own = result.replica == replica
        alone = Workload(**{name: column[own] for name, column in columns.items()})
        assert (simulate(alone, settings, varied_costs()).finish_s == result.finish_s[own]).all()


def test_round_robin_takes_turns_and_least_loaded_avoids_the_busy_replica():
    workload = requests((0, 10, 1000), *((at, 10, 1) for at in range(1, 5)))
    turns, loads = (
        simulate(workload, ROOMY, flat_costs(), replicas=2, router=router).replica.tolist()
        for router in ("round_robin", "least_loaded")
    )
    assert turns == [0, 1, 0, 1, 0]
    assert loads == [0, 1, 1, 1, 1]


def test_prefix_affinity_computes_each_prefix_once():
    rows = [(at, 200, 1) for at in range(24)]
    workload = requests(*rows, prefix_id=np.arange(24) % 3, prefix_tokens=[160] * 24)
    misses = {
        router: (
            simulate(workload, ROOMY, flat_costs(), replicas=4, router=router).cached_tokens == 0
        )
        for router in ROUTERS
    }
    assert misses["prefix_affinity"].sum() == 3
    assert misses["round_robin"].sum() == 12


def test_prefix_affinity_follows_the_longest_chain_and_ignores_a_short_one():
    chains = [[0, 1, 2, 3], [0, 4, 5, 6], [0, 4, 5, 7], [0, 1, 2, 8]]
    rows = [
        {"arrival_s": at, "input_tokens": 6000, "output_tokens": 1, "hash_ids": chain}
        for at, chain in enumerate(chains)
    ]
    workload = Workload.from_requests(rows)
    result = simulate(workload, ROOMY, flat_costs(), replicas=4, router="prefix_affinity")
    assert result.replica.tolist() == [0, 1, 1, 0]


def test_one_popular_prefix_does_not_swamp_a_replica():
    workload = requests(*[(0, 200, 5)] * 400, prefix_id=[1] * 400, prefix_tokens=[160] * 400)
    result = simulate(workload, ROOMY, flat_costs(), replicas=4, router="prefix_affinity")
    assert np.bincount(result.replica).max() <= 130


def test_closed_loop_clients_are_shared_by_all_replicas():
    workload = Workload(input_tokens=[10] * 60, output_tokens=np.arange(60) % 7 + 1, concurrency=5)
    result = simulate(workload, ROOMY, varied_costs(), replicas=3, router="least_loaded")
    at = result.arrival_s[:-5, None]
    assert (((result.arrival_s <= at) & (at < result.finish_s)).sum(axis=1) == 5).all()
    assert set(result.replica) == {0, 1, 2}


def test_a_replica_that_gets_no_request_has_an_empty_log():
    result = simulate(
        requests((0, 9, 2), (0, 9, 3)), ROOMY, flat_costs(), replicas=3, log_steps=True
    )
    assert [len(log.steps) for log in result.step_logs] == [2, 3, 0]
    assert result.step_logs[1].batch(2).tolist() == [[1, 10, 1]]


@pytest.mark.parametrize("case", [random_case, random_sglang_case])
@pytest.mark.parametrize("router", ROUTERS[:2])
def test_each_group_serves_its_requests_with_its_own_settings_costs_and_router(case, router):
    rng = np.random.default_rng(2)
    columns = {
        "arrival_s": rng.exponential(0.01, 200).cumsum(),
        "input_tokens": rng.integers(60, 170, 200),
        "output_tokens": rng.integers(1, 60, 200),
    }
    groups = [
        ReplicaGroup(case(4)[1], varied_costs(), 3, router),
        ReplicaGroup(case(5)[1], flat_costs(), 2),  # No request is sent to it.
        ReplicaGroup(case(6)[1], flat_costs(3), 2, "least_loaded"),
    ]
    group_of = rng.choice([0, 2], 200)
    run = Simulator(Workload(**columns), groups, group_of, log_steps=True)
    result = run.finish(run.new_schedulers())
    assert result.rejected.any() and not result.usage_by_group[1].steps_by_tokens.any()
    for number, first in ((0, 0), (2, 5)):
        (settings, costs, replicas, router), own = groups[number], group_of == number
        workload = Workload(**{name: column[own] for name, column in columns.items()})
        alone = simulate(workload, settings, costs, replicas=replicas, router=router)
        np.testing.assert_array_equal(result.finish_s[own], alone.finish_s)
        assert (result.replica[own] - first == alone.replica)[~alone.rejected].all()
        assert (result.usage_by_group[number].steps_by_tokens == alone.usage.steps_by_tokens).all()
    for replica, log in enumerate(result.step_logs):
        assert set(log.rows[:, 0]) == set(np.flatnonzero(result.replica == replica))


@pytest.mark.parametrize(
    ("changes", "group_of", "words"),
    [
        ({"settings": random_sglang_case(0)[1]}, 0, "all of one engine"),
        ({"replicas": 0}, 0, "at least 1, not 0"),
        ({}, 2, "from 0 to 1"),
        ({}, -1, "from 0 to 1"),
    ],
)
def test_groups_that_cannot_be_run_are_refused(changes, group_of, words):
    group = ReplicaGroup(ROOMY, flat_costs())
    with pytest.raises(ValueError, match=words):
        Simulator(requests((0, 9, 2)), [group, group._replace(**changes)], group_of)
