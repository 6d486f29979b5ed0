import json

import numpy as np
import pytest

from simulation.traffic.readers.outcome import BadFile, Question
from simulation.traffic.sharing import reuse
from tests.workloads.files import REQUESTS, bench_result, json_lines, load, rows_of, text

PUBLIC = {
    "azure-2023-conv.csv": ("azure", 2000, 0, 2209565, 529807, 424.259),
    "azure-2023-code.csv": ("azure", 2000, 0, 3973157, 59024, 853.079),
    "vidur-splitwise-conv.csv": ("vidur", 2000, 0, 2209565, 529807, 424.259),
    "vidur-arxiv-summarization.csv": ("vidur", 2000, 0, 5079765, 625186, None),
    "mooncake-conversation.jsonl": ("mooncake", 2000, 0, 27441774, 704602, 669),
    "burstgpt-1.csv": ("burstgpt", 888, 111, 522670, 259929, 49312),
    "llmservingsim-example.jsonl": ("llmservingsim", 10, 0, 120, 591, 0.980),
}
KEYS = ("arrival_s", "input_tokens", "output_tokens")
RECORDS = [dict(zip(KEYS, request, strict=True)) for request in REQUESTS]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_trace_gives_its_known_totals(shared, name):
    reading = load((shared / "traces" / name).read_bytes())
    traffic = reading.traffic
    totals = traffic.input_tokens.sum(), traffic.output_tokens.sum()
    span = traffic.duration_s and round(traffic.duration_s, 3)
    assert (reading.format, len(traffic), reading.skipped.count, *totals, span) == PUBLIC[name]
    assert reading.warnings == []


def test_the_azure_and_vidur_copies_of_a_trace_are_identical(shared):
    names = "azure-2023-conv.csv", "vidur-splitwise-conv.csv"
    azure, vidur = (load((shared / "traces" / name).read_bytes()) for name in names)
    assert rows_of(azure) == rows_of(vidur)


def test_azure_2024_times_have_a_zone_and_sometimes_no_fraction():
    reading = load(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-05-10 00:00:00.009930+00:00,2162,5\n2024-05-10 00:00:01+00:00,76,15\n"
    )
    assert rows_of(reading) == [(0, 2162, 5), (0.99007, 76, 15)]


def test_newer_burstgpt_columns_are_passed_over():
    header = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens"
    reading = load(f"{header}\n5,a1,3,GPT-4,472,18,490\n45,,7,GPT-4,1087,230,1317\n")
    assert (reading.format, rows_of(reading)) == ("burstgpt", [(0, 472, 18), (40, 1087, 230)])


def hashed(timestamp, input_length, hash_ids, **more):
    lengths = {"input_length": input_length, "output_length": 9}
    return {"timestamp": timestamp, **lengths, "hash_ids": hash_ids, **more}


def test_mooncake_is_in_milliseconds_and_blocks_of_512():
    records = [hashed(0, 1100, [7, 8, 9]), hashed(500, 1300, [7, 8, 5]), hashed(900, 600, [3, 8])]
    traffic = load(json_lines(records)).traffic
    assert traffic.duration_s == 0.9
    assert reuse(traffic).tokens.tolist() == [0, 1024, 0]


def test_qwen_has_the_same_names_but_seconds_and_blocks_of_16():
    records = [hashed(1.5, 40, [7, 8, 9], chat_id=0), hashed(61, 50, [7, 8, 5, 6], chat_id=1)]
    reading = load(json_lines(records))
    assert (reading.format, reading.traffic.duration_s) == ("qwen-bailian", 59.5)
    assert reuse(reading.traffic).tokens.tolist() == [0, 32]


@pytest.mark.parametrize(
    "records",
    [
        [hashed(1, 40, [7, 8, 9]), hashed(61, 50, [7, 8, 5, 6])],
        [hashed(0.5, 600, [1, 2]), hashed(1.25, 600, [1, 3])],
    ],
)
def test_a_file_between_mooncake_and_qwen_is_asked_its_unit(records):
    with pytest.raises(Question, match="unit is timestamp"):
        load(json_lines(records))


@pytest.mark.parametrize("spell", [str, lambda ids: " ".join(f"0x{id_:x}" for id_ in ids)])
def test_hashes_may_be_text_in_a_table(spell):
    rows = [(0, 300, 5, f'"{spell([1, 2, 3])}"'), (1, 260, 5, f'"{spell([1, 2, 4])}"')]
    reading = load(text([*KEYS, "hash_ids"], rows))
    assert reuse(reading.traffic).tokens.tolist() == [0, 256]
    assert "stands for 128 tokens" in reading.warnings[0]


def test_hashes_of_no_evident_size_are_asked_about():
    content = text([*KEYS, "hash_ids"], [(0, 300, 5, "1 2 3"), (1, 9000, 5, "1 2")])
    with pytest.raises(Question, match="block_tokens"):
        load(content)
    assert reuse(load(content, block_tokens=100).traffic).tokens.tolist() == [0, 200]


@pytest.mark.parametrize("key", ["input_tok_ids", "prompt_token_ids", "prompt"])
def test_token_ids_share_their_common_whole_blocks(key):
    first = list(range(1000, 1070))
    prompts = [first, [*first[:40], 1, *first[41:]], first[::-1], first[16:]]
    records = [{"arrival_s": 0, "output_len": 2, key: prompt} for prompt in prompts]
    traffic = load(json_lines(records)).traffic
    assert traffic.input_tokens.tolist() == [70, 70, 70, 54]
    assert reuse(traffic).tokens.tolist() == [0, 32, 0, 0]
    assert traffic.hash_ids.max() < len(traffic.hash_ids)


def test_named_prefixes_are_read():
    rows = [(0, 90, 1, "bot", 64), (1, 90, 1, "", ""), (2, 80, 1, "bot", 48), (3, 9, 1, "bot", 64)]
    reading = load(text([*KEYS, "prefix_id", "prefix_tokens"], rows))
    assert reuse(reading.traffic).tokens.tolist() == [0, 0, 48]
    assert reading.skipped.as_json()[0]["lines"] == [5]


def test_the_dooly_format_is_read_without_its_prompts():
    records = [
        {"request_id": "a", "prompt": "Hi", "prompt_len": i, "output_len": o, "arrival_time": at}
        for at, i, o in REQUESTS
    ]
    reading = load(json_lines(records))
    assert (reading.format, rows_of(reading)) == ("dooly", REQUESTS)
    assert "share no prefixes" in reading.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps({"workload": {"requests": RECORDS}}),
        json.dumps({"tags": [{"a": 1}], "data": RECORDS}, indent=1),
        json.dumps({key: [record[key] for record in RECORDS] for key in KEYS}),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json_lines({"usage": record, "messages": [{"role": "user"}]} for record in RECORDS),
        json_lines({key: str(value) for key, value in record.items()} for record in RECORDS),
    ],
)
def test_json_of_any_usual_shape_is_read(content):
    assert rows_of(load(content)) == REQUESTS


def test_a_column_that_appears_late_is_read():
    named = RECORDS[-1] | {"prefix_id": 1, "prefix_tokens": 80}
    reading = load(json_lines([*RECORDS * 200, named, named]))
    assert (len(reading.traffic), reuse(reading.traffic).tokens.sum()) == (1002, 80)


def test_a_benchmark_gives_its_requests_in_order_with_what_they_measured():
    reading = load(bench_result())
    assert rows_of(reading) == [(0, 200, 1), (0.5, 100, 3), (1.25, 301, 3)]
    assert reading.skipped.as_json() == [{"reason": "a failed request", "count": 1, "lines": [3]}]
    assert reading.ttft_ms.tolist() == [20, 10, 60]
    assert reading.e2e_ms.tolist() == [20, 20, 90]
    assert reading.measured["tpot_ms"]["mean"] == pytest.approx(10)


def test_a_real_benchmark_gives_the_figures_that_it_states(shared):
    content = (shared / "measured" / "h100-granite-3.3-8b-vllm-bench-serve.json").read_bytes()
    reading, stated = load(content), json.loads(content)
    assert reading.traffic.output_tokens.sum() == stated["total_output_tokens"]
    for metric in ("ttft_ms", "tpot_ms", "itl_ms"):
        for ours, theirs in (("mean", "mean"), ("p50", "median"), ("p99", "p99")):
            assert reading.measured[metric][ours] == pytest.approx(stated[f"{theirs}_{metric}"])


def test_an_older_benchmark_gets_arrivals_at_its_rate_and_says_so():
    reading = load(bench_result(start_times=None))
    assert reading.traffic.duration_s == 1
    assert "no start times" in reading.warnings[0]


@pytest.mark.parametrize("infinite", ["inf", float("inf")])
def test_an_infinite_rate_is_a_burst_or_a_closed_loop(infinite):
    burst = load(bench_result(request_rate=infinite, start_times=None))
    assert (burst.traffic.duration_s, burst.concurrency) == (0, None)
    assert load(bench_result(request_rate=infinite, max_concurrency=2)).concurrency == 2


def test_a_benchmark_of_summaries_keeps_its_totals_and_stated_figures():
    arrays = ("input_lens", "output_lens", "ttfts", "itls", "start_times", "errors")
    reading = load(bench_result(**dict.fromkeys(arrays)))
    assert np.sum([row[1:] for row in rows_of(reading)], axis=0).tolist() == [601, 7]
    stated = {"mean": 30, "p50": 20, "p90": None, "p95": None, "p99": 59.2}
    assert reading.measured["ttft_ms"] == stated
    assert "--save-detailed" in reading.warnings[0]


def test_appended_benchmarks_are_chosen_by_line():
    content = bench_result() + "\n" + bench_result(model_id="other")
    with pytest.raises(Question, match="'line 1', 'line 2'"):
        load(content)
    assert load(content, part="line 2").measured["model"] == "other"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"ttfts": [0.1]}, "4 input_lens but 1 ttfts"),
        ({"ttfts": [0, 0, 0, 0]}, "Every request"),
        ({"input_lens": [1, -2, 3, 4]}, "input_lens.1"),
        ({"start_times": [1, 2, float("nan"), 4]}, "start_times.2"),
    ],
)
def test_a_broken_benchmark_is_refused_with_the_cause(changes, message):
    with pytest.raises(BadFile, match=message):
        load(bench_result(**changes))
