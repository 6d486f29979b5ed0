"""What every engine's folder must give."""

import pytest

from simulation.engines.registry import SIMULATED
from simulation.engines.vllm.releases import RELEASES, release_of
from tests.releases.vllm_changes import CHANGES


@pytest.mark.parametrize("engine", SIMULATED.values(), ids=SIMULATED)
def test_a_scheduler_setting_is_checked_as_a_user_gives_it_and_then_passed_on(engine):
    name = engine.args.ENGINE.setting("block_size")
    assert engine.args(**{name: 32}).passed_to(type(engine.smallest))[name] == 32
    with pytest.raises(ValueError, match=name):
        engine.args(**{name: 2**17})


@pytest.mark.parametrize("version", [each.version for each in RELEASES])
def test_a_releases_record_has_the_defaults_that_vllm_was_seen_to_change(version):
    seen = [change.defaults for change in CHANGES if change.applies(version)]
    assert release_of(version).defaults == {k: v for each in seen for k, v in each.items()}


def test_a_release_with_no_record_is_not_taken_for_validated():
    assert release_of("0.26.0").validated
    assert not release_of("0.26.1").validated
