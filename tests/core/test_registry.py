"""What every engine's folder must give."""

from dataclasses import MISSING, fields

import pytest
from profiling.latency.engines import ENGINES

from simulation.engines.registry import SIMULATED
from simulation.engines.vllm.releases import RELEASES, release_of
from tests.releases.vllm_changes import CHANGES


def test_every_engine_that_is_profiled_is_simulated():
    assert list(SIMULATED) == list(ENGINES)


@pytest.mark.parametrize("engine", SIMULATED.values(), ids=SIMULATED)
def test_a_setting_has_one_default_for_users_and_for_the_scheduler(engine):
    given = engine.args().passed_to(type(engine.smallest))
    fixed = {name: value for name, value in given.items() if value is not None}
    own = {
        each.name: each.default for each in fields(engine.smallest) if each.default is not MISSING
    }
    assert len(fixed) >= 5
    assert fixed.items() <= own.items()


@pytest.mark.parametrize("version", [each.version for each in RELEASES])
def test_a_releases_record_has_the_defaults_that_vllm_was_seen_to_change(version):
    seen = [change.defaults for change in CHANGES if change.applies(version)]
    assert release_of(version).defaults == {k: v for each in seen for k, v in each.items()}


def test_a_release_with_no_record_is_not_taken_for_validated():
    assert release_of("0.26.0").validated
    assert not release_of("0.26.1").validated
