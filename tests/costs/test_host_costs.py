"""What the host's signatures name, and how their costs reach other models and machines."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from profiling.costs import neighbours, snapshot
from profiling.costs.configuration import Configuration
from profiling.costs.coverage import coverage_of
from profiling.costs.errors import CannotAnswer
from profiling.costs.fits import HostFit
from profiling.costs.host_speed import SPEED_POWER, time_factors
from profiling.costs.launch_model import LaunchModel
from profiling.costs.stores import shipped_store
from profiling.probe.host_speed import launches_per_ms

DEEPSEEK = Configuration(
    "deepseek-ai/DeepSeek-V2-Lite", "H200-SXM", attention_backend="FLASH_ATTN_MLA"
)
NEMOTRON = Configuration("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "H200-SXM")
LLAMA = Configuration("meta-llama/Meta-Llama-3.1-8B", "H100-SXM")


@pytest.fixture(scope="module")
def known():
    return snapshot.current(shipped_store())


def part(known, configuration, stage="launch", **changes):
    parts = coverage_of(replace(configuration, **changes), known).parts()
    return next(each for each in parts if each.operation.stage == stage)


def no_graph_ms(found):
    return found.operation.calls * found.origin.model.coefficients[-1, 0]


def test_a_layer_that_fewer_than_half_have_is_still_counted(known):
    layer = part(known, NEMOTRON).operation.signature.dims["layer"]
    assert (layer["mamba2"], layer["moe:shared_experts"], layer["attention"]) == (0.45, 0.45, 0.1)
    assert part(known, NEMOTRON, "plan").operation.signature.attrs["layer_kinds"] == ["mamba2"]


def test_formats_with_other_kernels_are_launched_apart(known):
    formats = ("bf16", "fp8_block", "fp8", "awq")
    found = [part(known, LLAMA, weight_format=name).operation for name in formats]
    assert len({each.signature.id for each in found}) == len(formats)
    assert found[-1].recipe["weight_format"] == "awq"


def test_planning_a_prefill_waits_for_the_gpu_only_with_mamba(known):
    waits = [part(known, each, "plan").origin.facts for each in (NEMOTRON, DEEPSEEK)]
    assert [facts["prefill_waits_for_gpu"] for facts in waits] == [True, False]


def test_a_larger_deepseek_is_as_slow_to_launch_for_each_layer(known):
    small = part(known, DEEPSEEK)
    large = part(known, DEEPSEEK, model="deepseek-ai/DeepSeek-R1", tensor_parallel_size=8)
    assert (small.origin.source, large.origin.source) == ("measured", "estimated")
    assert 1 < no_graph_ms(large) / 61 / (no_graph_ms(small) / 27) < 1.5


def test_a_quantized_product_that_was_never_launched_is_not_priced_as_experts(known):
    plain = Configuration.of("Qwen/Qwen3-32B", "H200-SXM", "sglang")
    quantized = part(known, plain, weight_format="fp8_block")
    assert 1 < no_graph_ms(quantized) / no_graph_ms(part(known, plain)) < 1.6


def test_a_launch_that_is_left_out_is_estimated_from_the_others(known):
    place = part(known, LLAMA).origin.host_place
    every = (
        pool for pool in known.host_pools[place].values() if "layer" in pool.subject.signature.dims
    )
    pools = [pool for pool in every if not pool.subject.signature.attrs["enforce_eager"]]
    errors = []
    for pool in pools:
        rest = [each for each in pools if each is not pool]
        nearest = neighbours.nearest(pool.subject.signature, rest)
        points = LaunchModel(rest).points(pool.subject.signature, nearest)
        errors.append(
            HostFit(points).coefficients[-1, 0] / HostFit(pool.points).coefficients[-1, 0]
        )
    assert len(errors) >= 19 and np.median(np.abs(np.array(errors) - 1)) < 0.15


def test_a_kernel_that_no_host_has_launched_is_in_the_most_doubt(known):
    qwen = Configuration("Qwen/Qwen3.5-27B", "H200-SXM")
    assert part(known, qwen).origin.error == 1
    assert part(known, qwen, gdn_prefill_backend="triton").origin.error == 0


def test_a_cpu_that_never_ran_a_model_pays_its_own_pace_for_it(known):
    [slower] = (cpu for cpu in known.host_cpus_of("vllm") if "143" in cpu)
    ratios = [
        no_graph_ms(part(known, each, host_cpu=slower)) / no_graph_ms(part(known, each))
        for each in (LLAMA, NEMOTRON)
    ]
    assert ratios[0] > 1.2 and ratios[1] == pytest.approx(ratios[0], rel=0.15)
    assert part(known, NEMOTRON, host_cpu=slower).origin.source == "estimated"


def test_a_speed_is_refused_where_no_machine_was_tested(known):
    untested = known.without(lambda sweep: "host_speed" in sweep.facts)
    with pytest.raises(CannotAnswer, match="is not known") as refusal:
        part(untested, LLAMA, host_speed=80)
    assert refusal.value.field == "host_speed"


def test_a_speed_means_the_same_whichever_cpu_is_named(known):
    named = [part(known, LLAMA, host_cpu=cpu, host_speed=80) for cpu in known.host_cpus_of("vllm")]
    assert no_graph_ms(named[0]) == pytest.approx(no_graph_ms(named[1]), rel=0.25)


def test_the_power_of_a_hosts_speed_is_what_the_tested_machines_show(known):
    by_signature, speeds = defaultdict(dict), defaultdict(list)
    for place in (place for place in known.host_pools if place.engine == "vllm"):
        for key, pool in known.host_pools[place].items():
            by_signature[key] |= pool.by_sweep
            for sweep in (sweep for sweep in pool.sweeps if "host_speed" in sweep.facts):
                speeds[sweep.run.id].append(sweep.facts["host_speed"])
    factors = time_factors(by_signature.values())
    machines = np.log([(np.median(tests), factors[run]) for run, tests in speeds.items()])
    assert len(machines) >= 5
    assert -np.polyfit(*machines.T, 1)[0] == pytest.approx(SPEED_POWER, abs=0.3)


def test_a_host_twice_as_fast_pays_a_quarter_and_its_gpu_the_same(known):
    slow, fast = (part(known, LLAMA, host_speed=speed) for speed in (60, 120))
    assert no_graph_ms(slow) == pytest.approx(4 * no_graph_ms(fast))
    assert part(known, LLAMA, "body", host_speed=60).origin is part(known, LLAMA, "body").origin


def test_a_speed_takes_both_figures_of_the_test():
    assert launches_per_ms({"add_launch_us": 5, "matmul_launch_us": 15}) == 100
    assert launches_per_ms({"add_launch_us": 5, "matmul_launch_us": None}) is None


def test_a_layer_that_sglang_never_launched_costs_what_it_does_on_vllm(known):
    def piecewise_ms(engine, **settings):
        qwen = Configuration.of("Qwen/Qwen3.5-27B", "H200-SXM", engine, **settings)
        return part(known, qwen).origin.model.coefficients[1, 0]

    on_vllm = piecewise_ms("vllm", gdn_prefill_backend="triton")
    assert piecewise_ms("sglang") == pytest.approx(on_vllm, rel=0.1)
