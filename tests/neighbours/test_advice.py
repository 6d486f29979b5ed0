"""What a warning of the neighbours tells a user to do, on the shipped data."""

import pytest

from profiling.costs import contention
from profiling.costs.stores import shipped_store
from simulation.config import Config
from simulation.core.workload import Workload
from simulation.predict import predict


@pytest.mark.parametrize(
    ("engine", "load", "would_help"),
    [
        ("sglang", {"cpu_load": 3}, True),
        ("vllm", {"memory_load": 0.9}, True),
        ("vllm", {"cpu_load": 4}, False),
        ("vllm", {"memory_load": 1}, False),
    ],
)
def test_profiling_is_advised_only_for_a_load_that_it_reaches(
    engine: str, load: dict[str, float], would_help: bool
) -> None:
    given = {"model": "Qwen/Qwen3-8B", "gpu": "H200-SXM", "engine": engine, "neighbours": load}
    workload = Workload(input_tokens=[100], output_tokens=[5], concurrency=1)
    report = predict(Config.model_validate(given), workload, shipped_store()).report
    (warning,) = (each for each in report.warnings if "neighbours" in each)
    assert warning.endswith(f"--fresh --only {contention.OP}") == would_help
    assert ("up to a cpu_load of 3" in warning) != would_help
