"""`dooly simulate`, `compare` and `select`, here and on a server."""

import json
import socket
from functools import partial

import httpx
import pytest
from django.core.management import CommandError, call_command

from simulation.management import query
from tests.web.bodies import comparison, config, simulation, synthetic

SPACE = {"model": ["acme/tiny"], "attention_backend": ["FLASH_ATTN"], "replicas": [1]}
BODIES = {
    "simulate": simulation(),
    "compare": comparison(config(), config(replicas=2)),
    "select": {"space": SPACE, "workload": synthetic()},
}
MET, MISSED = ({"slo": {"ttft_ms": {"p99": ms}}} for ms in (10_000, 0.001))


@pytest.fixture
def dooly(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dooly_web.command.prepare_database", lambda: None)

    def run(name, body, *options):
        """The exit code, what was printed, and the error."""
        (tmp_path / "spec.json").write_text(json.dumps(body))
        try:
            call_command(name, str(tmp_path / "spec.json"), *options)
        except CommandError as error:
            return error.returncode, capsys.readouterr().out, str(error)
        return 0, capsys.readouterr().out, ""

    return run


@pytest.mark.parametrize("name", BODIES)
def test_a_missed_slo_is_exit_code_3_and_the_answer_is_still_printed(tiny, dooly, name):
    assert [dooly(name, BODIES[name] | slo)[0] for slo in ({}, MET, MISSED)] == [0, 0, 3]
    code, printed, error = dooly(name, BODIES[name] | MISSED, "--json")
    assert (code, json.loads(printed)["status"]) == (3, "done") and "0.001 ms" in error


def test_a_comparison_is_missed_by_any_of_its_configurations(tiny, dooly):
    mixed = comparison(config(), config(gpu="H1"))
    code, printed, _ = dooly("compare", mixed | MET)
    assert code == 3 and "A meets p99 TTFT" in printed and "B: config.gpu: Unknown" in printed
    assert dooly("compare", mixed)[0] == 0
    assert dooly("compare", comparison(config(gpu="H1")) | MET)[0] == 1


def test_compare_gives_the_apis_answer(api, dooly):
    served = api.post("/api/v1/comparisons/", BODIES["compare"]).json()
    assert (
        json.loads(dooly("compare", BODIES["compare"], "--json")[1])["results"] == served["results"]
    )


@pytest.mark.parametrize("name", BODIES)
def test_a_server_answers_for_its_own_models(server, dooly, name):
    llama = json.dumps(BODIES[name]).replace("acme/tiny", "meta-llama/Meta-Llama-3.1-8B")
    code, printed, _ = dooly(name, json.loads(llama) | MISSED, "--server", f"{server.url}/")
    assert code == 3 and "TTFT" in printed
    code, _, error = dooly(name, BODIES[name], "--server", server.url)
    assert code == 1 and "Unknown model" in error


def test_long_work_on_a_server_is_followed_with_the_token(dooly, monkeypatch):
    states = [{"status": "queued"}, {"status": "running"}]
    states.append({"status": "failed", "error": {"detail": "It does not fit."}})
    seen = []

    def answer(request):
        seen.append((request.method, request.url.path, request.headers["Authorization"]))
        return httpx.Response(200, json={"id": "7"} | states.pop(0))

    monkeypatch.setenv("DOOLY_TOKEN", "abc")
    monkeypatch.setattr(query, "POLL_S", 0)
    monkeypatch.setattr(
        httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(answer))
    )
    assert dooly("simulate", simulation(), "--server", "http://127.0.0.1") == (
        1,
        "",
        "It does not fit.",
    )
    followed = [("GET", "/api/v1/simulations/7/", "Token abc")] * 2
    assert seen == [("POST", "/api/v1/simulations/", "Token abc"), *followed]


def test_what_is_not_a_dooly_server_gets_a_clear_error(server, dooly):
    def error(url):
        return dooly("simulate", simulation(), "--server", url)[2]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert error(f"http://127.0.0.1:{closed.getsockname()[1]}").startswith("Cannot reach")
    assert "http://" in error(server.url.removeprefix("http://"))
    assert "not as Dooly's API does" in error(f"{server.url}/elsewhere")
