from dataclasses import replace

import numpy as np
import pytest

from simulation.core.costs import SustainedLoad
from simulation.core.simulator import simulate
from tests.core.helpers import ROOMY, flat_costs, requests

LOAD = SustainedLoad(
    arithmetic_ms_per_token=0.01,
    stages_ms=(0, 100, 300),
    ratios=np.tile([0.9, 1.1, 1.2], (8193, 1)),
    recovery_ms=1000,
)
COSTS = replace(flat_costs(body_ms=100), sustained_load=LOAD)


def gpu_ms(workload, replica=0, **options):
    result = simulate(workload, ROOMY, COSTS, log_steps=True, **options)
    return result.step_logs[replica].steps["gpu_ms"].tolist()


def test_prefills_in_a_row_pass_through_the_stages_and_none_is_faster_than_its_sweep():
    assert gpu_ms(requests(*[(0, 8192, 1)] * 5)) == pytest.approx([100, 110, 110, 120, 120])


def test_steps_with_little_arithmetic_are_not_slowed():
    assert gpu_ms(requests((0, 3000, 6))) == pytest.approx([100] * 6)


def test_the_slowdown_fades_in_the_time_of_recovery():
    burst = [(0, 8192, 1)] * 4  # ends at 0.44 s
    soon, later, much_later = (gpu_ms(requests(*burst, (s, 8192, 1)))[-1] for s in (0.5, 1.44, 20))
    assert 110 < soon < 120
    assert (later, much_later) == pytest.approx((110, 100))


def test_each_replica_has_clocks_of_its_own():
    for replica in (0, 1):
        steps = gpu_ms(requests(*[(0, 8192, 1)] * 4), replica, replicas=2)
        assert steps == pytest.approx([100, 110])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stages_ms": (0, 100)}, "column"),
        ({"ratios": np.ones((9, 3))}, "a row for each"),
    ],
)
def test_a_slowdown_of_the_wrong_shape_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(COSTS, sustained_load=replace(LOAD, **change))
