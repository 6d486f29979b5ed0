"""A database that the release 0d55fc3 made, opened by this server."""

import csv
import io
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from simulation.comparing.exports import NOT_KEPT
from simulation.comparing.keeping import ONE_BATCH
from simulation.specs import ComparisonSpec
from tests.serving import Server
from tests.upgrade import RELEASED
from tests.web.bodies import COMPARISONS

SAVED = RELEASED["comparisons"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("upgraded")
    with closing(sqlite3.connect(home / "dooly.sqlite3")) as database:
        database.executescript(RELEASED["sql"])
        database.execute("UPDATE simulation_comparison SET created = datetime('now')")
        database.execute("UPDATE simulation_simulation SET created = datetime('now')")
        database.execute("UPDATE selecting_selection SET created = datetime('now')")
        database.commit()
    with Server(home) as running:
        yield running


def exported(server, name, file):
    status, content = server.call(f"{COMPARISONS}{SAVED[name]['answer']['id']}/export/{file}/")
    assert status == 200, content
    return content if file.endswith("json") else rows(content.decode())


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("name", SAVED)
def test_a_comparison_opens_with_its_results_and_the_settings_that_it_had(server, name):
    then = SAVED[name]["answer"]
    everything = exported(server, name, "results.json")
    for result, old in zip(everything["results"], then["results"], strict=True):
        assert result == old | {"requests": result["requests"]}
    assert len(everything["charts"]["plots"][0]["ttft_ms"]) > 100
    spec = ComparisonSpec.model_validate(everything["spec"])
    assert [(each.front_end, each.sampling) for each in spec.configs[:2]] == [
        ("engine", "greedy"),
        ("http", "greedy"),
    ]
    summary = exported(server, name, "summary.csv")
    for row, old in zip(summary, rows(SAVED[name]["summary.csv"]), strict=True):
        del old["label"]  # It names what differs from today's defaults.
        assert old.items() <= row.items()
    for path in (then["url"], f"{then['url']}load/", f"{COMPARISONS}{then['id']}/load/", "/saved/"):
        assert server.call(path)[0] == 200, path


@pytest.mark.parametrize("name", ["", "Synthetic", "Uploaded"])
def test_requests_that_can_be_reproduced_are_the_releases(server, name):
    assert exported(server, name, "requests.csv") == rows(SAVED[name]["requests.csv"])


def test_a_stored_workload_opens_as_it_was_read(server):
    (upload,) = server.call("/api/v1/workloads/")[1]["results"]
    figures = ("num_requests", "input_tokens", "duration_s", "cached_tokens", "num_sessions")
    assert [upload[name] for name in figures] == [220, 46_090, 10.95, 0, 0]
    for path in (f"/workloads/{upload['id']}/", f"/api/v1/workloads/{upload['id']}/stand-in/"):
        assert server.call(path)[0] == 200, path


def test_the_upgrade_stores_them_once(server):
    assert server.output.count("Storing the requests") == 4
    stored = """SELECT count(data) FROM simulation_details d
        JOIN simulation_comparison c ON c.id = d.comparison_id WHERE c.name != ''"""
    with closing(sqlite3.connect(server.home / "dooly.sqlite3")) as database:
        assert database.execute(stored).fetchone() == (4,)


@pytest.mark.parametrize("name", ["Stale", "Upload deleted"])
def test_requests_that_are_lost_are_said_to_be_and_no_others_stand_in(server, name):
    found = [(r["config"], r["ttft_ms"], r["note"]) for r in exported(server, name, "requests.csv")]
    assert found == [("A", "", NOT_KEPT), ("B", "", NOT_KEPT)]
    notes = {f"A: {NOT_KEPT}", f"B: {NOT_KEPT}"}
    assert notes <= set(exported(server, name, "results.json")["warnings"])
    assert notes == set(exported(server, name, "perfetto.json")["otherData"]["warnings"])


def test_verdicts_that_were_of_one_batch_say_so_until_it_runs_again(server):
    assert ONE_BATCH not in exported(server, "Uploaded", "results.json")["warnings"]
    old = exported(server, "Synthetic", "results.json")
    assert ONE_BATCH in old["warnings"] and ONE_BATCH.encode() in server.call(old["url"])[1]
    status, again = server.call(COMPARISONS, old["spec"])
    assert status == 201 and ONE_BATCH.encode() not in server.call(again["url"])[1]
    assert again["results"][0]["metrics"]["ttft_ms"] == old["results"][0]["metrics"]["ttft_ms"]


def test_simulations_and_searches_open_unchanged(server):
    for route, then in RELEASED["others"].items():
        now = server.call(f"{route}{then['id']}/")[1]
        assert now == then | {key: now[key] for key in ("created", "data_changed")}
        assert server.call(then.get("url", route))[0] == 200


def test_no_stored_error_sends_its_reader_to_the_other_dooly(server):
    with closing(sqlite3.connect(server.home / "dooly.sqlite3")) as database:
        (result,) = database.execute(
            "SELECT result FROM simulation_comparison WHERE spec LIKE '%acme/new%'"
        ).fetchone()
        errors = database.execute("SELECT error FROM latency_servedmodel").fetchall()
    assert "pip install vllm==0.26.0" in result and "dooly[" not in f"{result}{errors}"


def test_the_page_draws_its_charts_once_the_upload_is_gone(page):
    page.goto(SAVED["Upload deleted"]["answer"]["url"])
    expect(page.locator("#upload-problem")).to_contain_text("has been deleted")
    expect(page.locator("#distributions .chart svg").first).to_be_visible()
    page.locator("#against-load").scroll_into_view_if_needed()
    expect(page.locator("#load .chart svg").first).to_be_visible()
