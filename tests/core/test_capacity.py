from dataclasses import replace

import pytest

from profiling.costs.layers import Cache
from simulation.engines.vllm.cache_groups import cache_layout
from simulation.engines.vllm.capacity import blocks_needed
from tests.core.helpers import ROOMY, windows


def layers(*kinds):
    return {Cache(512, window): count for count, window in kinds}


@pytest.mark.parametrize(
    "kinds",
    [
        [(32, None)],
        [(32, 4096)],
        [(12, 128), (12, None)],
        [(22, 512), (4, None)],
        [(52, 1024), (10, None)],
        [(12, 128), (13, None)],
    ],
)
def test_layers_are_grouped_as_vllm_groups_them(vllm, kinds):
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.kv_cache_utils import _get_kv_cache_groups_uniform_page_size

    page = {"block_size": 16, "num_kv_heads": 2, "head_size": 128, "dtype": torch.half}
    specs = {
        f"{window}.{layer}": kv.SlidingWindowSpec(**page, sliding_window=window)
        if window
        else kv.FullAttentionSpec(**page)
        for count, window in kinds
        for layer in range(count)
    }
    groups = _get_kv_cache_groups_uniform_page_size(specs)
    layout = cache_layout(layers(*kinds), 16, "float16")
    assert layout.groups == windows(*(group.kv_cache_spec.sliding_window for group in groups))
    assert layout.bytes_per_block == max(
        len(group.layer_names) * group.kv_cache_spec.page_size_bytes for group in groups
    )


def test_full_attention_needs_a_block_for_each_that_the_context_begins():
    assert (blocks_needed(ROOMY, 40864), blocks_needed(ROOMY, 40865)) == (2554, 2555)


def test_a_window_needs_blocks_only_for_itself_and_the_steps_in_flight():
    settings = replace(ROOMY, max_num_batched_tokens=1024, groups=windows(129, None))
    assert blocks_needed(settings, 16000) == (128 + 2048) // 16 + 1 + 1000
