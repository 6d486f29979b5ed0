"""Exports of shipped models, read as Vidur's and LLMServingSim's loaders read them."""

import csv
import json
from itertools import product

import numpy as np
import pytest
from django.core.management import CommandError

from profiling.costs.configuration import Configuration
from profiling.costs.coverage import coverage_of

LLAMA, MOE = "meta-llama/Meta-Llama-3.1-8B", "Qwen/Qwen3-30B-A3B"


@pytest.fixture
def export(shipped_data, dooly, tmp_path):
    def run(kind, model, *more, gpu="H100-SXM"):
        return dooly("export", tmp_path, "--format", kind, "--model", model, "--gpu", gpu, *more)

    return run


def rows(path, **wanted):
    with path.open(newline="") as file:
        found = csv.DictReader(file)
        return [row for row in found if all(row[k] == str(v) for k, v in wanted.items())]


def dooly_ms(model, at, axis):
    """What Dooly itself charges a step for the signatures on this axis."""
    parts = coverage_of(Configuration(model, "H100-SXM")).parts()
    on_axis = [(each.calls, origin.model) for each, origin in parts if each.signature.axis == axis]
    return sum(calls * fit.predict([at])[0] for calls, fit in on_axis)


def test_vidurs_tables_add_up_to_doolys_times(export, tmp_path):
    export("vidur", LLAMA)
    shape = {"n_embd": 4096, "n_kv_head": 8, "num_tensor_parallel_workers": 1}
    widths = {"n_head": 32, "n_expanded_embd": 14336, "use_gated_mlp": True, "vocab_size": 128256}
    [row] = rows(tmp_path / "mlp.csv", num_tokens=256, source="measured", **shape, **widths)
    operators = (
        "attn_pre_proj attn_post_proj mlp_up_proj mlp_down_proj mlp_act input_layernorm "
        "post_attention_layernorm attn_rope add"
    )
    times = {name: float(row[f"time_stats.{name}.median"]) for name in operators.split()}
    assert min(times.values()) > 0
    assert times["mlp_up_proj"] > times["mlp_down_proj"] > times["attn_pre_proj"]
    assert 32 * sum(times.values()) == pytest.approx(
        dooly_ms(LLAMA, {"tokens": 256}, "tokens"), 1e-4
    )

    shape |= {"n_q_head": 32, "block_size": 16, "kv_cache_size": 512}
    for kind, mode, size, chunk in (("decode", "full", 8, 0), ("prefill", "none", 1, 16)):
        [row] = rows(tmp_path / "attention.csv", batch_size=size, prefill_chunk_size=chunk, **shape)
        expected = dooly_ms(LLAMA, {"mode": mode, "batch": [[512, chunk or 1, size]]}, "batch")
        assert 32 * float(row[f"time_stats.attn_{kind}.median"]) == pytest.approx(expected, 1e-4)

    for count in (2, 4, 8):
        wanted = {"num_workers": count, "devices_per_node": count, "collective": "all_reduce"}
        [row] = rows(tmp_path / "all_reduce.csv", size=8 * 4096 * 2, source="imported", **wanted)
        assert float(row["time_stats.all_reduce.median"]) > 0


def test_a_split_model_keeps_its_whole_shape_and_an_estimate_says_so(export, tmp_path):
    printed = export(
        "vidur", "meta-llama/Meta-Llama-3.1-70B", "--tensor-parallel-size", 8, gpu="L40S"
    )
    assert "is estimated" in printed
    whole = {"n_head": 64, "n_kv_head": 8, "n_embd": 8192, "n_expanded_embd": 28672}
    assert rows(tmp_path / "mlp.csv", num_tensor_parallel_workers=8, source="estimated", **whole)


@pytest.mark.parametrize(
    ("model", "layers", "mlp"), [(LLAMA, 32, "gate_up_proj act_fn down_proj"), (MOE, 48, "")]
)
def test_llmservingsims_tables_add_up_to_doolys_times(export, tmp_path, model, layers, mlp):
    export("llmservingsim", model)
    root = tmp_path / "H100-SXM" / model / "bf16"
    assert json.loads((root / "meta.yaml").read_text())["engine_effective"]["max_num_seqs"] == 1024

    def ms(name, key, size, **wanted):
        table = rows(root / "tp1" / f"{name}.csv", **wanted)
        columns = ([float(row[column]) for row in table] for column in (key, "time_us"))
        return np.interp(size, *columns) / 1e3

    block = f"layernorm qkv_proj qk_norm rotary_emb o_proj layernorm {mlp}".split()
    step = ["embedding", *block * layers, "final_layernorm"]
    body = sum(step.count(layer) * ms("dense", "tokens", 777, layer=layer) for layer in set(step))
    body += 0 if mlp else layers * ms("moe", "tokens", 777, activated_experts=128)
    assert body == pytest.approx(dooly_ms(model, {"tokens": 777}, "tokens"), 1e-4)
    head = sum(ms("per_sequence", "sequences", 50, layer=name) for name in ("lm_head", "sampler"))
    assert head == pytest.approx(dooly_ms(model, {"requests": 50}, "requests"), 1e-4)

    mixed = {"mode": "none", "batch": [[1024, 1, 8], [64, 512, 1]]}
    attention = ms("attention", "kv_decode", 1024, prefill_chunk=512, kv_prefill=64, n_decode=8)
    assert layers * attention == pytest.approx(dooly_ms(model, mixed, "batch"), 1e-4)
    cells = {(row["prefill_chunk"], row["n_decode"]) for row in rows(root / "tp1/attention.csv")}
    assert set(product(*zip(*cells, strict=True))) - cells == {("0", "0")}


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_written(export, dooly, tmp_path):
    with pytest.raises(CommandError, match="Vidur models a dense MLP"):
        export("vidur", MOE)
    with pytest.raises(CommandError, match="takes one --model"):
        export("vidur", LLAMA, "--model", MOE)
    with pytest.raises(CommandError, match="Unknown model"):
        export("llmservingsim", "acme/none")
    with pytest.raises(CommandError, match="Name both a --model and a --gpu"):
        dooly("export", tmp_path, "--format", "vidur")
    with pytest.raises(CommandError, match="not a plain file"):
        dooly("export", tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_shipped_data_is_recognised_when_it_comes_back_in_a_bundle(export, dooly, tmp_path):
    dooly("export", tmp_path / "all")
    assert "stored already" in dooly("import", tmp_path / "all")
