import json
import lzma
import shlex
import subprocess
import sys

import pytest

from profiling.costs.errors import CannotAnswer
from simulation.config import Config
from simulation.deployment import resolve
from simulation.engines.startup import GIB
from tests.latency import fixtures
from tests.web import bodies

pytestmark = pytest.mark.usefixtures("tiny")

PARSE_WITH_VLLM = """
import json
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

current_platform.device_type = current_platform.device_type or "cpu"
parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
print(json.dumps(vars(parsed), default=str))
"""


def started(model="acme/tiny", **args):
    return resolve(Config(**bodies.config(model=model, args=args)))


def refusal(model="acme/tiny", **args):
    with pytest.raises(CannotAnswer) as raised:
        started(model, **args)
    return raised.value.field, str(raised.value)


def add_heavy(weights_gib):
    """A model whose cache takes 1 GiB for 4,096 tokens."""
    memory = {
        "weight_bytes": weights_gib * GIB,
        "activation_bytes_per_token": GIB // 8192,
        "activation_bytes_per_request": 0,
    }
    layers = [{"count": 64, "elements_per_token": 2048, "window": None}]
    fixtures.add_model("acme/heavy", context=32768, memory=memory, kv_layers=layers)
    return "acme/heavy"


def test_every_default_is_filled_in_and_the_result_resolves_to_itself():
    filled = started().config
    assert (filled.attention_backend, filled.engine_version) == ("FLASH_ATTN", "0.26.0")
    args = filled.engine_args
    assert (args.max_model_len, args.max_num_batched_tokens, args.max_num_seqs) == (
        8192,
        8192,
        1024,
    )
    assert args.dtype == "bfloat16"
    assert resolve(Config.model_validate(filled.model_dump())).config == filled


def test_default_batch_limits_adapt_to_what_is_given():
    assert started(max_num_batched_tokens=256).settings.max_num_seqs == 256
    assert started(max_num_seqs=2, max_model_len=100).settings.max_num_batched_tokens == 200
    unchunked = started(add_heavy(10), enable_chunked_prefill=False)
    assert unchunked.settings.max_num_batched_tokens == 32768


def test_the_cache_is_what_weights_activations_and_libraries_leave():
    deployment = started(add_heavy(60), gpu_memory_utilization=0.9)
    left_gib = 0.9 * 79.18 - 60 - 1 - 0.22
    assert deployment.settings.num_gpu_blocks == int(left_gib * 4096 / 16)


def test_an_fp8_cache_holds_twice_the_tokens():
    plain, fp8 = (started(kv_cache_dtype=each).settings.num_gpu_blocks for each in ("auto", "fp8"))
    assert fp8 // 2 == plain


def test_the_samplers_peak_counts_when_it_is_above_the_models():
    few, many = (started(max_num_seqs=seqs).memory.activations for seqs in (16, 4096))
    assert few == 8192 * 24 * 1024
    assert many == 4096 * 8 * 32000


def test_the_models_own_length_is_lowered_to_what_the_cache_holds():
    deployment = started(add_heavy(68))
    longest = deployment.settings.num_gpu_blocks * 16
    assert deployment.config.engine_args.max_model_len == longest < 32768
    assert f"from the model's 32,768 to {longest:,}" in deployment.warnings[0]
    assert f"--max-model-len={longest}" in deployment.launch_command


def test_a_given_length_that_does_not_fit_is_refused_with_the_figures():
    field, message = refusal(add_heavy(68), max_model_len=32768)
    assert field == "engine_args.max_model_len"
    assert "needs 8.00 GiB of KV cache, and there is 3.62 GiB" in message
    assert "Lower max_model_len to 14,848" in message


def test_weights_that_leave_no_cache_are_refused_with_the_figures():
    field, message = refusal(add_heavy(75))
    assert field == "model"
    assert "needs 76.22 GiB" in message and "has 72.85 GiB" in message
    assert "raise gpu_memory_utilization" in message


@pytest.mark.parametrize(
    ("args", "field", "cause"),
    [
        ({"max_model_len": 8193}, "engine_args.max_model_len", "more than the 8,192"),
        ({"max_num_batched_tokens": 8, "max_num_seqs": 9}, "engine_args", "at least max_num_seqs"),
        ({"num_gpu_blocks_override": 2**24}, "engine_args.num_gpu_blocks_override", "at most"),
        (
            {"num_gpu_blocks_override": 10, "max_model_len": 1000},
            "engine_args.max_model_len",
            "to 160, or raise num_gpu_blocks_override",
        ),
        (
            {"long_prefill_token_threshold": 9000},
            "engine_args.long_prefill_token_threshold",
            "8,192",
        ),
    ],
)
def test_what_the_engine_would_not_start_with_is_refused(args, field, cause):
    found, message = refusal(**args)
    assert found == field
    assert cause in message


def test_another_engine_version_is_refused():
    with pytest.raises(CannotAnswer, match="holds 0.26.0"):
        resolve(Config(**bodies.config(engine_version="0.1")))


@pytest.mark.slow
def test_vllm_reads_the_launch_command_as_it_was_meant():
    fixtures.add_model("acme/it's $(odd)")
    given = {
        "enable_prefix_caching": False,
        "async_scheduling": False,
        "kv_cache_dtype": "fp8",
        "gpu_memory_utilization": 0.5,
        "num_gpu_blocks_override": 4000,
        "long_prefill_token_threshold": 512,
        "block_size": 32,
    }
    words = shlex.split(started("acme/it's $(odd)", **given).launch_command)
    assert words[:3] == ["vllm", "serve", "acme/it's $(odd)"]
    printed = subprocess.check_output([sys.executable, "-c", PARSE_WITH_VLLM, *words[3:]])
    parsed = json.loads(printed.splitlines()[-1])
    assert {name: parsed[name] for name in given} == given
    assert (parsed["attention_backend"], parsed["max_model_len"]) == ("FLASH_ATTN", 8192)


@pytest.mark.slow
def test_the_cache_of_every_recording_is_predicted_within_five_percent(shared, server):
    paths = sorted((shared / "measured").glob("*.json.xz"))
    assert paths
    for path in paths:
        recording = json.loads(lzma.decompress(path.read_bytes()))
        config = {key: recording[key] for key in ("model", "attention_backend", "engine_args")}
        body = bodies.simulation(config={**config, "gpu": "H100-SXM"})
        status, answer = server.call(bodies.SIMULATIONS, body)
        assert status == 201, answer
        observed = recording["observed"]["num_gpu_blocks"]
        assert answer["num_gpu_blocks"] == pytest.approx(observed, rel=0.05), path.name
