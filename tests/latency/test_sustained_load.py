import numpy as np
import pytest

from profiling.costs import formats, sustained_load
from profiling.costs.errors import BadData
from profiling.latency.models import Sweep
from profiling.latency.planner import make_plan
from simulation.costing import costing_for

KEY = sustained_load.OPERATION.signature.id
FACTS = {
    "tokens": [512, 4096, 6144],
    "stages_ms": [0, 40],
    "ratios": [[1.0, 1.2], [1.0, 1.2], [0.9, 1.1]],
    "recovery_ms": 30,
}


def test_what_a_sweep_has_already_slowed_is_not_slowed_twice():
    slowdown = sustained_load.Slowdown(**FACTS | {"ratios": np.array(FACTS["ratios"])})
    sizes = np.array([0.0, 256, 2048, 8192])
    short, long = (slowdown.at_sizes(sizes, [(3, np.full(4, ms))]) for ms in (0.1, 2.0))
    assert short[:, 1] == pytest.approx([1, 1, 1.2, 1.1])
    assert long[:, 1] == pytest.approx([1, 1, 1.1, 1.1])


def test_a_gpu_measures_it_once_and_its_predictions_then_use_it(tiny):
    assert KEY not in make_plan([tiny]).tasks and KEY in make_plan([tiny], fresh=True).tasks
    sweep = Sweep.objects.get(signature=KEY)
    sweep.facts = {"slowdown": FACTS}
    sweep.save()
    load = costing_for(tiny).step_costs(8192, 1024).sustained_load
    assert load.ratios[8192].tolist() == [0.9, 1.1] and load.arithmetic_ms_per_token > 0
    sweep.delete()
    assert list(make_plan([tiny]).tasks) == [KEY]
    assert costing_for(tiny).step_costs(8192, 1024).sustained_load is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stages_ms": [5, 40]}, "rise from 0"),
        ({"tokens": [512, 512, 6144]}, "must rise"),
        ({"ratios": [[1, 1]]}, "a row for each size"),
        ({"recovery_ms": 0}, "recovery_ms"),
    ],
)
def test_results_with_a_bad_table_are_refused(change, cause):
    point = {"at": {"tokens": 1}, "median_ms": 1, "mean_ms": 1, "spread_ms": 0, "samples": 1}
    line = {
        "model": "m",
        "gpu_seconds": 1,
        "points": [point],
        "facts": {"slowdown": FACTS | change},
    }
    with pytest.raises(BadData, match=f"facts.slowdown.*{cause}"):
        formats.parse(
            formats.Measured, line | {"signature": sustained_load.OPERATION.signature.model_dump()}
        )
