"""SGLang in the API, beside vLLM."""

import csv
import json
import shlex
from dataclasses import replace

import jsonschema
import pytest

from profiling.latency.models import Gpu
from simulation.api import answers
from simulation.config import Config
from simulation.deployment import profiled_configuration, resolve
from tests.latency import fixtures
from tests.latency.made_up import SGLANG
from tests.sglang_environment import sglang_python
from tests.web.bodies import COMPARISONS, SIMULATIONS, comparison, config, simulation, synthetic

PARSE_WITH_SGLANG = """
import argparse, json, sys
from profiling.probe.engines.sglang.environment import prepare
prepare()
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
print(json.dumps(vars(parser.parse_args(sys.argv[1:])), default=str))
"""


@pytest.fixture(autouse=True)
def both(tiny):
    fixtures.seed_sglang(slowdown=1.5)


def on_sglang(**args):
    return config(engine="sglang", args=args)


def simulated(api, given, **changes):
    return api.post(SIMULATIONS, simulation(config=given, **changes)).json()


def test_a_prediction_names_its_engine_and_can_be_posted_again(api):
    answer = simulated(api, {"model": "acme/tiny", "gpu": "H100-SXM", "engine": "sglang"})
    answers.Simulation.model_validate(answer)
    filled = answer["config"]
    assert filled.items() >= (SGLANG | {"attention_backend": "fa3"}).items()
    chosen = {"context_length": 8192, "chunked_prefill_size": 8192, "page_size": 1}
    assert filled["engine_args"].items() >= chosen.items()
    assert (answer["source"], answer["metrics"]["completed"]) == ("measured", 60)
    assert {row["first_profiled_with"] for row in answer["signatures"]} == {"SGLang 0.5.17"}
    again = simulated(api, filled)
    assert (again["config"], again["metrics"]) == (filled, answer["metrics"])


@pytest.mark.parametrize(
    ("given", "field", "cause"),
    [
        (on_sglang(max_model_len=9), "engine_args", "SGLang has context_length."),
        (on_sglang(enable_prefix_caching=False), "engine_args", "has disable_radix_cache"),
        (on_sglang(long_prefill_token_threshold=9), "engine_args", "SGLang has none like it"),
        (on_sglang(context_lenght=9), "engine_args", "Did you mean context_length?"),
        (on_sglang(enable_mixed_chunk=True), "engine_args", "does not model the setting"),
        (on_sglang(tp_size=2), "engine_args", "Give tensor_parallel_size"),
        (on_sglang(page_size=0), "engine_args.page_size", "greater than or equal to 1"),
        (on_sglang(kv_cache_dtype="fp8"), "engine_args.kv_cache_dtype", "fp8_e4m3"),
        (on_sglang(context_length=9000), "engine_args.context_length", "more than the 8,192"),
        (on_sglang(chunked_prefill_size=0), "engine_args", "or -1 for none"),
        (on_sglang(mem_fraction_static=0.001), "model", "raise mem_fraction_static"),
        (config(args={"mem_fraction_static": 0.5}), "engine_args", "has gpu_memory_utilization"),
        (config(attention_backend="fa3"), "attention_backend", "fa3 is SGLang's"),
        (config(engine="sglang", engine_version="0.26.0"), "engine_version", "holds 0.5.17"),
        (config(engine="tgi", args={"page_size": 1}), "engine", "'vllm' or 'sglang'"),
    ],
)
def test_what_is_not_this_engines_is_refused_with_a_hint(api, given, field, cause):
    (error,) = simulated(api, given)["errors"]
    assert error["field"] == f"config.{field}" and cause in error["message"]


def test_the_schema_ties_settings_and_backends_to_their_engine(api):
    document = api.get("/api/schema/?format=json").json()
    schema = jsonschema.Draft202012Validator(document | {"$ref": "#/components/schemas/Config"})
    assert schema.is_valid(on_sglang(page_size=4) | {"attention_backend": "fa3"})
    assert schema.is_valid(config(args={"block_size": 32}, attention_backend="FLASHINFER"))
    assert not schema.is_valid(on_sglang(block_size=32))
    assert not schema.is_valid(config(args={"page_size": 4}))
    assert not schema.is_valid(config(attention_backend="fa3"))


def test_limits_are_explained_in_the_engines_own_names(api):
    busy = synthetic(rate=5000, output_tokens=200)
    answer = simulated(api, on_sglang(max_running_requests=2), workload=busy)
    assert "max_running_requests: 2 ran at once" in answer["bottleneck"]
    answer = simulated(api, on_sglang(max_total_tokens=2000), workload=busy)
    assert "Limited by KV cache" in answer["bottleneck"]
    answer = simulated(api, on_sglang(context_length=100))
    assert answer["bottleneck"] == "No request fits within context_length."
    assert "context_length is 100, and SGLang serves up to 98 tokens" in answer["warnings"][0]


def test_a_comparison_says_which_engine_each_column_is(api, client):
    answer = api.post(COMPARISONS, comparison(config(), on_sglang())).json()
    vllm, sglang = (each["metrics"]["tpot_ms"]["p50"] for each in answer["results"])
    assert sglang > 1.2 * vllm
    export = f"{COMPARISONS}{answer['id']}/export/"
    text = api.get(f"{export}summary.csv/").getvalue().decode("utf-8-sig")
    assert [(row["label"], row["engine"]) for row in csv.DictReader(text.splitlines())] == [
        ("vLLM 0.26.0 · FLASH_ATTN", "vllm"),
        ("SGLang 0.5.17 · fa3", "sglang"),
    ]
    assert b"SGLang 0.5.17" in api.get(f"{export}perfetto.json/").getvalue()
    assert "B: SGLang 0.5.17, sampling with temperature, timed by" in client.get(answer["url"]).text


def test_the_profile_button_asks_for_the_configuration_that_it_stands_beside():
    for given in (
        on_sglang(kv_cache_dtype="fp8_e4m3", page_size=8),
        config(args={"block_size": 32}),
    ):
        configuration = profiled_configuration(Config(**given))
        assert profiled_configuration(Config(**configuration.as_config())) == configuration


def test_a_result_is_stale_only_when_what_it_rests_on_has_changed(api):
    ids = [simulated(api, given)["id"] for given in (config(), on_sglang())]

    def changed():
        return [api.get(f"{SIMULATIONS}{each}/").json()["data_changed"] for each in ids]

    fixtures.add_model("acme/other")
    fixtures.measure(replace(fixtures.TINY, attention_backend="TRITON_ATTN"), run="triton")
    assert changed() == [False, False]
    fixtures.measure(fixtures.ON_SGLANG, fresh=True, run="again", slowdown=3)
    assert changed() == [False, True]
    gpu = Gpu.named("H100-SXM")
    gpu.memory_bytes //= 2
    gpu.save()
    assert changed() == [True, True]


@pytest.mark.slow
def test_sglang_reads_the_launch_command_as_it_was_meant():
    name = "acme/it's $(odd)"
    fixtures.add_model(name, size=2, **SGLANG)
    given = {"chunked_prefill_size": -1, "kv_cache_dtype": "fp8_e4m3", "page_size": 16}
    given |= {"max_total_tokens": 64000, "max_prefill_tokens": 4096, "mem_fraction_static": 0.5}
    given |= {"disable_radix_cache": True, "disable_overlap_schedule": True}
    given |= {"disable_prefill_cuda_graph": True, "schedule_conservativeness": 0.5}
    chosen = Config(**on_sglang(**given) | {"model": name, "tensor_parallel_size": 2})
    words = shlex.split(resolve(chosen).launch_command)
    assert words[:3] == ["python", "-m", "sglang.launch_server"]
    done = sglang_python("-c", PARSE_WITH_SGLANG, *words[3:])
    assert done.returncode == 0, done.stderr[-3000:]
    given |= {"model_path": name, "tp_size": 2, "attention_backend": "fa3", "context_length": 8192}
    parsed = json.loads(done.stdout.splitlines()[-1])
    assert {key: parsed[key] for key in given} == given
