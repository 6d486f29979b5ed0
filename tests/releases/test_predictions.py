"""A prediction from the trace of a release that ran on no GPU says so."""

from profiling.costs.coverage import coverage_of
from simulation.config import Config
from simulation.deployment import resolve
from tests.latency import fixtures
from tests.latency.conftest import no_shipped_data, tiny

__all__ = ["no_shipped_data", "tiny"]


def test_a_later_release_is_estimated_warned_of_and_launched_as_it_was_simulated(tiny):
    fixtures.add_model(engine_version="0.35.0")
    usual = resolve(Config(model=tiny.model, gpu=tiny.gpu))
    assert (usual.config.engine_version, usual.warnings) == ("0.26.0", ())
    assert "--block-size" not in usual.launch_command

    later = resolve(Config(model=tiny.model, gpu=tiny.gpu, engine_version="0.35.0"))
    parts = coverage_of(later.costing.configuration).parts()
    assert {part.origin.source for part in parts} == {"estimated"}
    assert "No run of vLLM 0.35.0 has been validated" in later.warnings[0]
    assert "--block-size=16" in later.launch_command
    assert "--gpu-memory-utilization=0.92" in later.launch_command
