"""Decodes are counted instead of listed, unless steps are logged. Nothing else may differ."""

from dataclasses import replace

import numpy as np
import pytest

from profiling.costs.attention_model import linear_params
from simulation.core.costs import HostLoad
from simulation.core.layout import DECODE_ONLY, PREFILL_ONLY, Layout
from simulation.core.result import BY_REQUEST
from simulation.core.simulator import PrefillPool, ReplicaGroup, Simulator
from simulation.core.structs import listed
from simulation.core.transfers import Link
from tests.core.helpers import ROOMY, random_case, random_sessions, requests, varied_costs, windows
from tests.core.test_layouts import with_tables

KINDS = ("alone", "two_signatures", "neighbours", "ranks", "decode_pool", "sessions")


def costs_of(kind):
    """Attention reads every key. The longest request counts too, so that a wrong one shows."""
    layers = 2 if kind == "two_signatures" else 1
    params = linear_params(0.01, 1e-5, 1e-6)
    params[9:] += 1e-6
    costs = replace(
        varied_costs(), attention_params=[params] * layers, attention_calls=[4] * layers
    )
    if kind == "neighbours":
        load = HostLoad(np.array([0.0, 1]), np.array([[1.2, 0.3, 2, 0.1]]))
        return replace(costs, host_load=load)
    return with_tables(costs, 0.001)


def simulator_of(seed, kind, log_steps):
    """Its cache is now roomy and now full, so that convoys form and break up."""
    (workload, settings), costs, prefill = random_case(seed), costs_of(kind), None
    blocks = (300, 500, 900, 3000)[seed % 4] // settings.block_size
    settings = replace(settings, groups=windows(None), num_gpu_blocks=blocks)
    if kind == "decode_pool":
        pool = ReplicaGroup(replace(settings, layout=Layout(role=PREFILL_ONLY)), costs)
        prefill = PrefillPool(pool, Link(1e-5, 0.01), Link(1e-5, 0.01))
        settings = replace(settings, layout=Layout(role=DECODE_ONLY))
    elif kind == "ranks":
        settings = replace(settings, layout=Layout(ranks=2))
    elif kind == "sessions":
        workload = random_sessions(seed)
    options = {"prefill": prefill, "log_steps": log_steps, "window": slice(8, 30)}
    return Simulator(workload, [ReplicaGroup(settings, costs)], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_counting_gives_what_listing_would(kind):
    counted = preempted = 0
    for seed in range(120):
        quick, logged = (simulator_of(seed, kind, logs) for logs in (False, True))
        one, other = (each.finish(each.new_schedulers()) for each in (quick, logged))
        for name in (*BY_REQUEST, "itl_counts", "peak_running", "peak_used_blocks", "stalled_s"):
            np.testing.assert_array_equal(
                getattr(one, name), getattr(other, name), f"{seed} {name}"
            )
        totals = ([*each.usage[:6], *each.timeline] for each in (one, other))
        for own, theirs in zip(*totals, strict=True):
            np.testing.assert_allclose(own, theirs, rtol=1e-9, atol=1e-9)
        assert not any(rank.convoy.enabled for rank in logged.cluster.ranks)
        had_members = quick.cluster.ranks[0].convoy.most_offset != 0
        counted += had_members
        preempted += had_members and one.preemptions.any()
    assert counted > 60 and preempted > 10


def test_only_the_request_that_has_just_come_has_a_row():
    workload = requests(*[(0, 100, 500)] * 30, (1, 100, 500))
    simulator = Simulator(workload, [ReplicaGroup(ROOMY, costs_of("alone"))])
    schedulers, core = listed(simulator.new_schedulers()), simulator.cluster.cores[0]
    while np.isnan(simulator.ledger.scheduled_s[30]):
        simulator.cluster.run(schedulers, 1)
    batch = core.ranks[0].batches[core.newest - 1]
    assert (batch.size, batch.num_counted, batch.request[30]) == (31, 30, 30)
