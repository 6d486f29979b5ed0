"""The files beside a config.json: how a model samples, and how its weights are stored."""

import json
from dataclasses import replace

import pytest
from django.core.management import CommandError

from profiling.costs import quantization
from profiling.costs.coverage import availability
from profiling.costs.weight_formats import FORMATS
from profiling.latency.models import ServedModel
from tests.latency import fixtures
from tests.latency.test_adding_models import CONFIG, add, hub  # noqa: F401

# ruff: noqa: F811

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
MODELOPT = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
IN_8_BITS = {"quant_method": "gptq", "bits": 8}
REFUSED = "has 8-bit GPTQ weights, which Dooly does not model yet"


@pytest.fixture
def plain(tiny):
    """The config of a model that is traced and measured in 16 bits."""
    return ServedModel.named(tiny.model).config


def test_a_generation_config_comes_from_the_hub_or_the_request(add, hub, plain, without_vllm):
    hub.files = {"config.json": plain, "generation_config.json": SAMPLING | {"min_p": None}}
    assert add(name="acme/open")["generation_config"] == SAMPLING
    assert add(name="acme/moved", generation_config={})["generation_config"] == {}
    assert add(name="acme/tuned", config=plain)["generation_config"] == {}
    later = add(name="acme/tuned", generation_config={"top_k": 5.0})
    assert (later["status"], json.dumps(later["generation_config"])) == ("traced", '{"top_k": 5}')
    assert add(name="acme/tuned", config=plain)["generation_config"] == {"top_k": 5}


@pytest.mark.parametrize(
    ("field", "content", "cause"),
    [
        ("generation_config", [], "JSON object"),
        ("generation_config", {"temperature": "0.6"}, "temperature"),
        ("generation_config", {"temperature": -1}, "temperature"),
        ("generation_config", {"top_p": 95}, "top_p"),
        ("generation_config", {"top_k": 0.5}, "top_k"),
        ("generation_config", {"top_k": True}, "top_k"),
        ("generation_config", {"note": "\0"}, "NUL"),
        ("hf_quant_config", CONFIG, '"quantization"'),
        ("hf_quant_config", "FP8", "JSON object"),
        ("weight_format", "fp9", "not a valid choice"),
    ],
)
def test_a_bad_file_is_refused_by_name(add, field, content, cause):
    refusal = add(name="acme/new", config=CONFIG, **{field: content})
    assert refusal["field"] == field and cause in refusal["message"]


def test_quantization_beside_the_config_is_never_read_as_16_bit(
    add, hub, tiny, plain, without_vllm
):
    hub.files = {"config.json": plain, "hf_quant_config.json": MODELOPT}
    for body in (
        {"name": "acme/open"},
        {"name": "acme/new", "config": plain, "hf_quant_config": MODELOPT},
    ):
        model = add(**body)
        assert (model["traces"], model["config"]["quantization_config"]) == ([], MODELOPT)
        assert "Tracing needs vLLM" in availability(replace(tiny, model=body["name"])).reason


@pytest.mark.parametrize("file", ["hf_quant_config.json", "generation_config.json"])
def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(add, hub, file):
    hub.files[file] = 503
    assert f"503 for the {file}" in add(name="acme/open")["message"]


def test_the_configs_own_quantization_wins_as_in_vllm(add, fake_probe):
    config = CONFIG | {"quantization_config": BLOCK_FP8}
    model = add(name="acme/new-FP8", config=config, hf_quant_config=MODELOPT)
    assert (model["status"], model["config"]) == ("traced", config)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "3-bit AWQ weights"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes weights"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized weights"),
        ({"quantization_config": "int4"}, "quantized weights"),
        ({"text_config": {"quantization_config": IN_8_BITS}}, "GPTQ weights"),
        ({"compression_config": {"kv_cache_scheme": {"type": "float"}}}, "a KV cache in FP8"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantized weights"),
    ],
)
def test_a_format_that_is_not_modelled_is_refused_in_words(more, words):
    assert words in quantization.refusal("acme/new", CONFIG | more, "")


def test_only_a_name_that_says_quantized_is_asked_about():
    asked = """8B-FP8 8B-fp8-dynamic 8B_FP8KV 70B-FP4 8B-NVFP4 20b-MXFP4 7B-AWQ 7bAWQ awq-7b
        7B-GPTQ-Int4 8B-INT8 8B-quantized.w4a16 8B-W8A8 R1-W4AFP8 8b-bnb-4bit 8B-8-bit 7B-GGUF
        7B-Q4_K_M 70B-4.0bpw 8B-nf4 8B-float8 8B-float8_e4m3fn 8B-E4M3 8B-e5m2 8B-w8
        8B-W4 8B-w4g128"""
    plain = """Qwen3-30B-A3B 8B-BF16 8B-fp16 8b-16bit 8B-fp32 checkpoint4 internlm2-7b QwQ-32B
        Phi-4-mini hawq-eye 8B-w16a16 orbit-7b 8B-float16 8B-bfloat16 8B-w16 w2v-bert Qw4"""
    names = [*asked.split(), *plain.split()]
    assert [n for n in names if quantization.question(f"gptq/{n}", CONFIG, "")] == asked.split()


def test_each_answer_to_the_question_is_used(add, plain, fake_probe):
    question = add(name="acme/new-FP8", config=plain)["question"]
    assert question["field"] == "weight_format" and "says FP8" in question["text"]
    assert not ServedModel.objects.filter(name="acme/new-FP8").exists()
    models = {
        choice: add(name=f"{choice}/new-FP8", config=plain, weight_format=choice)
        for choice in question["choices"]
    }
    as_named, other = models.pop("bf16"), models.pop("other")
    assert (as_named["status"], as_named["config"]) == ("traced", plain)
    assert add(name="bf16/new-FP8", config=plain)["status"] == "traced"
    assert not other["traces"] and "does not model yet" in other["error"]
    assert len(models) == 7
    for name, model in models.items():
        assert model["config"]["quantization_config"] == FORMATS[name].described


def test_a_quantized_checkpoint_gets_no_trace_from_its_16_bit_twin(add, plain, without_vllm):
    for given in ({"hf_quant_config": BLOCK_FP8}, {"weight_format": "fp8_block"}):
        assert add(name=f"acme/{next(iter(given))}", config=plain, **given)["traces"] == []


def test_an_answer_may_not_contradict_the_files(add):
    refusal = add(name="acme/new", config=CONFIG, hf_quant_config=MODELOPT, weight_format="bf16")
    assert "Its files say" in refusal["message"]


def test_a_quantized_name_stored_as_16_bit_predicts_nothing_until_it_is_settled(add, tiny, client):
    for name in ("acme/a-FP8", "acme/b-FP8"):
        fixtures.add_model(name)
        assert "Add it again" in availability(replace(tiny, model=name)).reason
        assert add(name=name)["question"]
    assert "Add it again" in client.get("/models/").content.decode()
    assert add(name="acme/a-FP8", weight_format="bf16")["status"] == "traced"
    assert availability(replace(tiny, model="acme/a-FP8")).status == "measured"
    corrected = add(name="acme/b-FP8", hf_quant_config=IN_8_BITS)
    assert corrected["traces"] == [] and REFUSED in corrected["error"]


def test_adding_a_stored_name_again_takes_the_hubs_other_files(add, hub, plain):
    fixtures.add_model("acme/open")
    hub.files["generation_config.json"] = SAMPLING
    assert add(name="acme/open")["generation_config"] == {}  # The Hub's is another model.
    hub.files["config.json"] = plain
    assert add(name="acme/open")["generation_config"] == SAMPLING
    hub.files["hf_quant_config.json"] = IN_8_BITS
    assert REFUSED in add(name="acme/open")["error"]


def test_the_command_reads_the_files_beside_a_config_or_asks(dooly, plain, tmp_path):
    def profile(name, *more):
        dooly("profile", tmp_path, "--name", name, "--gpu=H100-SXM", f"--plan={tmp_path}/p", *more)

    (tmp_path / "config.json").write_text(json.dumps(plain))
    (tmp_path / "generation_config.json").write_text(json.dumps(SAMPLING), "utf-8-sig")
    with pytest.raises(CommandError, match="Set --weight-format to one of: bf16"):
        profile("acme/new-INT4")
    profile("acme/new-INT4", "--weight-format=bf16")
    assert ServedModel.named("acme/new-INT4").generation_config == SAMPLING
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(IN_8_BITS))
    with pytest.raises(CommandError, match=REFUSED):
        profile("acme/other")
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(CommandError, match="hf_quant_config.json: .* not valid JSON"):
        profile("acme/other")
