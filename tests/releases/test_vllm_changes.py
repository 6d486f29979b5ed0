"""The installed vLLM differs from the simulator as listed, and only from the release listed."""

from dataclasses import replace

import pytest

from simulation import vllm_scheduler
from simulation.core.simulator import simulate
from simulation.engines.vllm.graphs import capture_sizes
from tests.core.helpers import ROOMY, batches, flat_costs, requests, windows
from tests.probe.configs import TINY
from tests.releases import vllm_changes

pytestmark = pytest.mark.usefixtures("vllm")


def both_batches(workload, settings):
    return [
        batches(run(workload, settings, flat_costs(), log_steps=True))
        for run in (simulate, vllm_scheduler.simulate)
    ]


def test_a_lone_prompt_escapes_the_threshold_only_in_later_releases():
    settings = replace(ROOMY, long_prefill_token_threshold=100)
    ours, theirs = both_batches(requests((0, 300, 1)), settings)
    assert ours[0] == [[0, 0, 100]]
    assert theirs[0] == [[0, 0, 300 if vllm_changes.LONE_PROMPT.applies() else 100]]


def test_the_first_to_share_a_prefix_behind_a_window_misses_it_only_in_later_releases():
    rows = [(second, 512, 1) for second in range(3)]
    workload = requests(*rows, prefix_id=[0] * 3, prefix_tokens=[256] * 3)
    steps = both_batches(workload, replace(ROOMY, groups=windows(None, 64)))
    ours, theirs = ([step[0][1] for step in side if step] for side in steps)
    assert ours == [0, 256, 256]
    assert theirs == [0, 0 if vllm_changes.FEWER_WINDOWS.applies() else 256, 256]


@pytest.fixture(scope="module")
def served(vllm):
    from profiling.probe.engines.vllm.model import configured

    with configured(TINY) as settings:
        return settings


def test_the_defaults_of_vllm_serve_are_the_simulators_but_for_the_listed_changes(served):
    names = "max_num_batched_tokens max_num_seqs block_size enable_prefix_caching "
    names += "enable_chunked_prefill async_scheduling long_prefill_token_threshold"
    expected = {name: getattr(ROOMY, name) for name in names.split()}
    expected["gpu_memory_utilization"] = 0.92
    for change in vllm_changes.CHANGES:
        expected |= change.defaults if change.applies() else {}
    chosen = vars(served.cache_config) | vars(served.scheduler_config)
    assert {name: chosen[name] for name in expected} == expected


def test_only_later_releases_have_no_modes_of_caching_states(served):
    has_modes = hasattr(served.cache_config, "mamba_cache_mode")
    assert has_modes != vllm_changes.NO_STATE_MODES.applies()


def test_vllm_captures_the_graphs_that_the_simulator_pads_to(served):
    assert served.compilation_config.cudagraph_capture_sizes == capture_sizes(ROOMY)
