from pathlib import Path

import pytest

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.spec import WorkloadSpec
from simulation.workloads.models import Upload
from tests.web.bodies import SIMULATIONS, simulation
from tests.workloads.files import (
    AZURE,
    REQUESTS,
    VIDUR,
    bench_result,
    bursty_text,
    dated,
    json_lines,
    text,
)

WORKLOADS = "/api/v1/workloads/"
TIMED = text(VIDUR, REQUESTS)
LENGTHS = text(VIDUR[1:], [row[1:] for row in REQUESTS])


@pytest.fixture
def simulate(api):
    return lambda **workload: api.post(SIMULATIONS, simulation(workload=workload))


def test_an_upload_answers_with_its_totals_and_can_be_fetched_again(api, upload):
    response = upload(TIMED + "80,0,0\n")
    answer = response.json()
    expected = {
        "name": "trace.csv",
        "format": "vidur",
        "num_requests": 5,
        "input_tokens": 22752,
        "output_tokens": 1225,
        "cached_tokens": 0,
        "num_sessions": 0,
        "duration_s": 70,
        "skipped": 1,
        "warnings": ["Skipped 1 row with zero tokens in num_prefill_tokens: line 7."],
    }
    assert (response.status_code, {key: answer[key] for key in expected}) == (201, expected)
    assert api.get(f"{WORKLOADS}{answer['id']}/").json() == answer
    assert api.get(WORKLOADS).json()["results"] == [answer]


def test_an_upload_predicts_as_the_same_requests_do_inline(upload, simulate):
    keys = ("arrival_s", "input_tokens", "output_tokens")
    inline = simulate(requests=[dict(zip(keys, row, strict=True)) for row in REQUESTS]).json()
    for content in (TIMED, text(AZURE, dated())):
        assert simulate(id=upload(content).json()["id"]).json()["metrics"] == inline["metrics"]


def test_block_hashes_reach_the_prefix_cache(upload, simulate):
    request = {"input_length": 2048, "output_length": 2, "hash_ids": [1, 2, 3, 4]}
    content = json_lines([request | {"timestamp": 0}, request | {"timestamp": 5000}])
    metrics = simulate(id=upload(content).json()["id"]).json()["metrics"]
    assert metrics["prefix_cache_hit_rate"] == pytest.approx(0.5, abs=0.01)


def test_a_question_comes_with_choices_and_a_preview_and_stores_nothing(upload):
    content = text(["time", "input_tokens", "output_tokens"], REQUESTS)
    response = upload(content)
    answer = response.json()
    assert (response.status_code, answer["errors"][0]["field"]) == (400, "time_unit")
    assert "ms" in answer["question"]["choices"]
    assert answer["preview"]["rows"][1] == ["4.314", "1396", "109"]
    assert not Upload.objects.exists()
    assert upload(content, time_unit="ms").json()["duration_s"] == 0.07


@pytest.mark.parametrize("options", [{"sample": "NaN"}, {"start_s": "-1"}, {"colour": "red"}])
def test_a_bad_option_is_refused_by_name(upload, options):
    response = upload(TIMED, **options)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (400, *options)


def test_a_post_with_no_file_is_told_how_to_send_one(api):
    for kind in ("multipart", "json"):
        response = api.post(WORKLOADS, {"name": "x"}, format=kind)
        assert (response.status_code, response.json()["errors"][0]["field"]) == (400, "file")


def test_no_text_of_a_request_is_stored(upload):
    record = {"prompt": "a secret", "prompt_len": 5, "output_len": 2, "arrival_time": 0}
    broken = [record | {"prompt_len": "a secret"}, "a secret"]
    named = record | {"prefix_id": "a secret", "prefix_tokens": 2}
    for content in (json_lines([record, *broken]), json_lines([named]), bench_result()):
        assert upload(content).status_code == 201
    for stored in Upload.objects.all():
        assert "secret" not in repr(vars(stored)) + repr(vars(stored.traffic()))


def test_only_its_owner_deletes_an_upload(api, user_api, upload, simulate):
    id_ = upload(TIMED, client=user_api("owner")).json()["id"]
    url = f"{WORKLOADS}{id_}/"
    assert [client.delete(url).status_code for client in (api, user_api("other"))] == [401, 403]
    assert user_api("owner").delete(url).status_code == 204
    assert simulate(id=id_).json()["errors"][0]["field"] == "workload.id"


def test_a_stranger_from_another_machine_must_log_in(api, upload):
    api.defaults["REMOTE_ADDR"] = "192.0.2.1"
    assert upload(TIMED).status_code == api.get(WORKLOADS).status_code == 401
    assert api.get("/workloads/").status_code == 302


def test_an_upload_can_be_given_another_pace(upload):
    timed, lengths = (upload(content).json()["id"] for content in (TIMED, LENGTHS))
    assert WorkloadSpec(id=timed, speedup=4).build().arrival_s[-1] == 17.5
    assert WorkloadSpec(id=lengths, rate=2).build().arrival_s[-1] == pytest.approx(2)
    assert WorkloadSpec(id=timed, concurrency=3).build().concurrency == 3


@pytest.mark.parametrize(
    "content, pace, advice",
    [
        (LENGTHS, {}, "Give a `rate` or a `concurrency`"),
        (LENGTHS, {"speedup": 2}, "no arrival times"),
        (TIMED, {"rate": 4}, "`speedup` to change its rate: 70 makes it 4"),
    ],
    ids=range(3),
)
def test_a_pace_that_does_not_suit_the_trace_gets_advice(upload, simulate, content, pace, advice):
    response = simulate(id=upload(content).json()["id"], **pace)
    assert response.status_code == 400
    assert advice in response.json()["detail"]


def test_a_benchmark_stands_beside_its_prediction_only_at_its_own_pace(upload, simulate):
    id_ = upload(bench_result(request_rate="inf", max_concurrency=2)).json()["id"]
    assert WorkloadSpec(id=id_).build().concurrency == 2
    answer = simulate(id=id_).json()
    assert answer["measured"]["ttft_ms"]["p50"] == 20
    assert "measured figures are for acme/tiny" in answer["warnings"][-1]
    assert "measured" not in simulate(id=id_, concurrency=3).json()


def test_a_stand_in_can_be_simulated_or_uploaded_after_its_trace_is_gone(api, upload, simulate):
    url = f"{WORKLOADS}{upload(bursty_text()).json()['id']}/"
    response = api.get(f"{url}stand-in/")
    api.delete(url)
    metrics = simulate(stand_in=response.json(), num_requests=120, rate=30).json()["metrics"]
    assert metrics["completed"] == 120
    answer = upload(response.content, num_requests=2500).json()
    assert (answer["format"], answer["num_requests"]) == ("traffic-stand-in", 2500)


def test_every_answer_to_a_question_has_a_field_on_the_form_and_a_line_in_the_manual(api):
    form = api.get("/workloads/").content.decode()
    manual = (Path(__file__).parents[2] / "docs" / "workloads.md").read_text()
    for name in ReadOptions.model_fields.keys() - {"seed", "name"}:
        assert f'name="{name}"' in form
        assert f"`{name}`" in manual or f"--{name.replace('_', '-')}" in manual
