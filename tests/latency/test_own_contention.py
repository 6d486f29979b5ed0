"""Contention is a host's, so what ships does not stand in the way of measuring one's own."""

import pytest

from profiling.costs import contention, time_slicing
from profiling.costs.configuration import Configuration
from profiling.latency.planner import make_plan


@pytest.mark.usefixtures("shipped_data", "db")
@pytest.mark.parametrize("gpu", ["H100-SXM", "H200-SXM"])
def test_it_is_planned_whichever_gpu_the_shipped_sweeps_had(gpu: str) -> None:
    loads = contention.operations("vllm")
    also = [time_slicing.OPERATION, *loads]
    plan = make_plan([Configuration("Qwen/Qwen3-8B", gpu)], wanted=also.__contains__, also=also)
    assert [task.operation for task in plan.tasks.values()] == loads
