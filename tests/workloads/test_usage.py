"""Token counts, as providers and gateways log them."""

import csv
import io
import json

import pytest

from simulation.traffic.readers import records, rows
from tests.workloads.files import asked, json_lines, load, log, text

# A prompt of 1,000 tokens, 600 of them read from the cache and 300 written to it, and a reply of
# 50, 20 of them reasoning.
OPENAI = {
    "prompt_tokens": 1000,
    "completion_tokens": 50,
    "total_tokens": 1050,
    "prompt_tokens_details": {"cached_tokens": 600, "audio_tokens": 0, "text_tokens": 1000},
    "completion_tokens_details": {"reasoning_tokens": 20, "accepted_prediction_tokens": 0},
}
CACHE = {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}
ANTHROPIC = {"input_tokens": 100, "output_tokens": 50, **CACHE} | {
    "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100},
    "server_tool_use": {"web_search_requests": 2},
}
GEMINI = {
    "promptTokenCount": 990,
    "toolUsePromptTokenCount": 10,
    "cachedContentTokenCount": 600,
    "candidatesTokenCount": 30,
    "thoughtsTokenCount": 20,
    "totalTokenCount": 1050,
    "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 990}],
}
LOGS = {
    "OpenAI chat": {"usage": OPENAI},
    "OpenAI batch": {"response": {"status_code": 200, "body": {"usage": OPENAI}}},
    "OpenAI Responses": {
        "usage": {
            "input_tokens": 1000,
            "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
            "output_tokens": 50,
            "output_tokens_details": {"reasoning_tokens": 20},
        }
    },
    "Anthropic": {"message": {"usage": ANTHROPIC}},
    "Anthropic's console": {
        "usage_input_tokens_no_cache": 100,
        "usage_input_tokens_cache_write_5m": 200,
        "usage_input_tokens_cache_write_1h": 100,
        "usage_input_tokens_cache_read": 600,
        "usage_output_tokens": 50,
    },
    "Gemini": {"usageMetadata": GEMINI},
    "Gemini's SDK": {
        "usage_metadata": {
            "prompt_token_count": 1000,
            "cached_content_token_count": 600,
            "candidates_token_count": 30,
            "thoughts_token_count": 20,
        }
    },
    "Bedrock Converse": {
        "usage": {
            "inputTokens": 100,
            "outputTokens": 50,
            "totalTokens": 1050,
            "cacheReadInputTokens": 600,
            "cacheWriteInputTokens": 300,
        }
    },
    "Bedrock's log": {
        "input": {
            "inputTokenCount": 100,
            "cacheReadInputTokenCount": 600,
            "cacheWriteInputTokenCount": 300,
        },
        "output": {"outputTokenCount": 50},
    },
    "DeepSeek": {
        "usage": {
            "prompt_tokens": 1000,
            "completion_tokens": 50,
            "prompt_cache_hit_tokens": 600,
            "prompt_cache_miss_tokens": 400,
        }
    },
    "misses only": {"prompt_tokens": 1000, "completion_tokens": 50, "uncached_tokens": 400},
    "LiteLLM": {"usage": OPENAI | CACHE, "cache_hit": False},
    "LiteLLM's spend": {"prompt_tokens": 1000, "completion_tokens": 50, **CACHE},
    "LiteLLM's database": {
        "prompt_tokens": 1000,
        "completion_tokens": 50,
        "cache_hit": "None",
        "metadata": json.dumps({"usage_object": OPENAI | CACHE}),
    },
    "saved by pandas": {"usage": str(OPENAI), "id": 1, "n": 1},
    "Langfuse": {
        "usageDetails": {
            "input": 400,
            "input_cached_tokens": 600,
            "output": 30,
            "output_reasoning_tokens": 20,
        },
        "costDetails": {"input": 0.1, "input_cached_tokens": 0.01, "output": 0.2},
    },
    "LangChain": {
        "usage_metadata": {
            "input_tokens": 1000,
            "output_tokens": 50,
            "input_token_details": {"cache_read": 600, "cache_creation": 300},
            "output_token_details": {"reasoning": 20},
        }
    },
    "OpenTelemetry": {
        "attributes": {
            "gen_ai.request.max_tokens": 4096,
            "gen_ai.usage.input_tokens": 1000,
            "gen_ai.usage.output_tokens": 50,
            "gen_ai.usage.cache_read.input_tokens": 600,
            "gen_ai.usage.cache_creation.input_tokens": 300,
        }
    },
    "told by its total": {
        "input_tokens": 700,
        "output_tokens": 30,
        "cache_read_tokens": 600,
        "reasoning_tokens": 20,
        "total_tokens": 1350,
    },
    "told by its size": {"input_tokens": 400, "output_tokens": 50, "cached_tokens": 600},
}


def flat(record, joiner, above=()):
    cells = {}
    for key, value in record.items():
        path = (*above, key)
        cells |= flat(value, joiner, path) if type(value) is dict else {joiner.join(path): value}
    return cells


def as_csv(records):
    writer = csv.DictWriter(buffer := io.StringIO(), records[0])
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(v) if type(v) is list else v for k, v in record.items()})
    return buffer.getvalue()


def timed(*records):
    return [{"arrival_s": at} | record for at, record in enumerate(records)]


def totals(content, **options):
    reading = load(content, **options)
    assert reading.skipped.count == 0
    traffic = reading.traffic
    return traffic.input_tokens.sum(), reading.cached_tokens, traffic.output_tokens.sum()


@pytest.mark.parametrize(
    "name, inputs, cached",
    [("cached-usage.jsonl", 384_738, 320_015), ("openai-cached.jsonl", 309_763, 245_760)],
)
def test_a_log_has_its_known_totals(name, inputs, cached):
    assert totals(log(name))[:2] == (inputs, cached)


@pytest.mark.parametrize("joiner", [None, ".", "_"])
@pytest.mark.parametrize("source", LOGS)
def test_every_providers_usage_gives_the_whole_prompt_and_reply(source, joiner):
    records = timed(*[flat(LOGS[source], joiner) if joiner else LOGS[source]] * 3)
    inputs = 3900 if source == "told by its total" else 3000
    assert totals(as_csv(records) if joiner else json_lines(records)) == (inputs, 1800, 150)


def test_a_short_cached_prefix_is_added_to_anthropics_input():
    usage = ANTHROPIC | {"input_tokens": 5000}
    assert totals(json_lines(timed({"usage": usage}))) == (5900, 600, 50)
    assert totals(json_lines(timed({"usage": usage | {"input_tokens": 0}}))) == (900, 600, 50)


def test_a_field_that_is_named_like_a_count_and_holds_none_costs_no_row():
    settings = {"request": 70_112, "no_cache": False, "output": {"reasoning": "Let me see."}}
    records = [
        {"usage": usage} | settings for usage in (ANTHROPIC | {"cache_creation": None}, ANTHROPIC)
    ]
    assert totals(json_lines(timed(*records))) == (2000, 1200, 100)


def test_a_gateways_log_mixes_providers_and_a_field_may_first_appear_late(monkeypatch):
    monkeypatch.setattr(records, "HEAD_RECORDS", 2)
    plain = {"usage": {"prompt_tokens": 1000, "completion_tokens": 50}}
    others = [{"usage": ANTHROPIC}, {"usage": OPENAI}, {"usageMetadata": GEMINI}]
    assert totals(json_lines(timed(plain, plain, *others))) == (5000, 1800, 250)


@pytest.mark.parametrize(
    "more",
    [
        {"cache_read_tokens": 600},
        {"gen_ai.usage.cache_read_input_tokens": 600},
        {"cache_read_input_tokens": 600, "total_tokens": 1050},
    ],
)
def test_cached_tokens_that_may_or_may_not_be_included_are_asked_about(more):
    content = as_csv(timed({"input_tokens": 1000, "output_tokens": 50} | more))
    assert asked(content) == ("cached_input", ["included", "separate"])
    assert totals(content, cached_input="included") == (1000, 600, 50)
    assert totals(content, cached_input="separate") == (1600, 600, 50)


@pytest.mark.parametrize("batch_rows", [2, 1000])
def test_rows_that_contradict_the_others_are_asked_about(monkeypatch, batch_rows):
    monkeypatch.setattr(rows, "BATCH_ROWS", batch_rows)
    body = [(900, 5, 600), (900, 5, 600), (100, 5, 600)]
    content = text(["input_tokens", "output_tokens", "cached_tokens"], body)
    assert asked(content)[0] == "cached_input"
    skipped = load(content, cached_input="included").skipped.as_json()
    assert skipped == [{"reason": "more cached tokens than the prompt", "count": 1, "lines": [4]}]


def test_reasoning_that_may_or_may_not_be_included_is_asked_about():
    content = text(["input_tokens", "output_tokens", "reasoning_tokens"], [(9, 50, 20)])
    assert asked(content)[0] == "reasoning_output"
    assert totals(content, reasoning_output="separate") == (9, 0, 70)


@pytest.mark.parametrize(
    "name, cell",
    [("cache_hit_rate", 0.6), ("Cache %", "60%"), ("shared_prefix_len", 600), ("cached", 600)],
)
def test_a_column_that_may_say_what_was_cached_is_asked_about(name, cell):
    content = as_csv(timed({"input_tokens": 1000, "output_tokens": 50, name: cell}))
    assert asked(content)[0] == "cached_column"
    assert totals(content, cached_column=name, cached_input="included") == (1000, 600, 50)
    assert totals(content, cached_column="none") == (1000, 0, 50)


@pytest.mark.parametrize(
    "option, name, without, with_",
    [
        ("media", "num_images", 0, 2),
        ("media", "audio_seconds", "0.0", 4.5),
        ("media", "image_urls", [], ["a.png"]),
        ("media", "modality", "text", "image"),
        ("media", "promptTokensDetails", [{"modality": "TEXT"}], [{"modality": "VIDEO"}]),
        ("cache_hits", "cache_hit", False, True),
    ],
)
@pytest.mark.parametrize("save", [as_csv, json_lines])
def test_requests_that_are_not_plain_text_for_the_model_are_asked_about(
    save, option, name, without, with_
):
    plain, marked = ({"input_tokens": 9, "output_tokens": 1, name: v} for v in (without, with_))
    assert totals(save(timed(plain, plain))) == (18, 0, 2)
    content = save(timed(plain, marked))
    assert asked(content) == (option, ["keep", "skip"])
    assert totals(content, **{option: "keep"}) == (18, 0, 2)
    assert load(content, **{option: "skip"}).skipped.count == 1


@pytest.mark.parametrize(
    "name, part",
    [
        ("messages", {"type": "image_url", "image_url": {"url": "a.png"}}),
        ("messages", {"type": "input_audio", "input_audio": {"data": "AA"}}),
        ("input", {"type": "input_image", "image_url": "a.png"}),
        ("history", {"type": "image", "source": {"type": "base64"}}),
        ("contents", {"inlineData": {"mimeType": "image/png"}}),
        ("messages", {"image": {"format": "png"}}),
    ],
)
@pytest.mark.parametrize("save", [as_csv, json_lines])
def test_media_in_a_requests_messages_is_asked_about(save, name, part):
    plain, marked = (
        {"input_tokens": 9, "output_tokens": 1, name: [{"role": "user", "content": [each]}]}
        for each in ({"type": "text", "text": "Is an image_url an image?"}, part)
    )
    assert totals(save(timed(plain, plain))) == (18, 0, 2)
    content = save(timed(plain, marked))
    assert asked(content) == ("media", ["keep", "skip"])
    assert len(load(content, media="skip").traffic) == 1
    assert "encoder" in load(content, media="keep").warnings[-1]


def test_an_image_is_found_late_in_a_log_and_text_about_one_is_not():
    def request(content):
        body = {"messages": [{"role": "user", "content": content}]}
        return {"input_tokens": 9, "output_tokens": 1, "log": {"request": {"body": body}}}

    plain = [request('Explain {"type": "image_url"}')] * 600
    assert len(load(json_lines(plain)).traffic) == 600
    assert asked(json_lines([*plain, request([{"type": "image_url"}])]))[0] == "media"
