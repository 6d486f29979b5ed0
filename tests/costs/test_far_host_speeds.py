"""The rule for a host's speed was found on machines that differ by less than a factor of two."""

import pytest

from profiling.costs.coverage import availability
from profiling.costs.stores import shipped_store
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.predict import predict


@pytest.mark.parametrize(
    ("speed", "source"),
    [(5, "estimated"), (60, "measured"), (120, "measured"), (250, "estimated")],
)
def test_a_speed_far_from_the_measured_is_extrapolated(speed: float, source: str) -> None:
    config = Config(model="Qwen/Qwen3-8B", gpu="H100-SXM", host_speed=speed)
    workload = Workload(input_tokens=[800] * 20, output_tokens=[20] * 20, concurrency=4)
    found = predict(config, workload, shipped_store())
    assert found.report.source == source
    assert any("extrapolated" in each for each in found.report.warnings) == (source != "measured")
    configuration = found.deployment.costing.configuration
    assert availability(configuration, store=shipped_store()).status == source
