"""A search spread over workers."""

import subprocess

import pytest

from simulation import tasks
from simulation.selecting import sharing, worker
from simulation.selecting.models import Selection, Share
from tests.selection.bodies import LLAMA, SELECTIONS, body, select, space
from tests.services import Redis, free_port, until
from tests.serving import DOOLY, Server, environment


@pytest.fixture
def run(api, slow, settings):
    """Runs a search as the server's worker does, and returns its candidates."""
    settings.SEARCH_WORKERS = 1

    def run(**changes):
        tasks.run_queued("selecting.Selection", api.post(SELECTIONS, body(**changes)).json()["id"])
        assert not Share.objects.exists()
        return (Selection.objects.get().result or {}).get("candidates")

    return run


@pytest.mark.parametrize(("replicas", "shares"), [([1, 2, 4], 3), (None, 1)])
def test_a_workers_results_are_used_and_equal_the_servers_own(run, monkeypatch, replicas, shares):
    done = []

    def invite(selection):
        done.append(worker.join(str(selection.id)))
        for share in Share.objects.all():
            for trial in share.trials:
                trial["warnings"].append("From a worker.")
            share.save()

    monkeypatch.setattr(sharing, "invite", invite)
    given = {"space": space(replicas=replicas), "slo": {"ttft_ms": {"p99": 500}}}
    candidates = run(**given)
    assert done == [shares] and {each["warnings"].pop() for each in candidates} == {
        "From a worker."
    }
    assert candidates == select(**given)["candidates"]


def test_the_server_does_what_a_dead_worker_took(run, monkeypatch):
    monkeypatch.setattr(sharing, "invite", lambda _: Share.objects.update(is_taken=True))
    assert run() == select()["candidates"]


def test_the_server_searches_alone_when_the_broker_is_down(run, settings, caplog):
    settings.HOST_BROKER_URL = f"redis://127.0.0.1:{free_port()}/0"
    assert run() == select()["candidates"] and "searches alone" in caplog.text


def test_cancelling_withdraws_the_shares(run, monkeypatch):
    monkeypatch.setattr(sharing, "invite", tasks.cancel)
    assert run() is None and worker.join(str(Selection.objects.get().id)) == 0


@pytest.mark.slow
def test_a_worker_process_joins_a_servers_search_through_redis(home):
    axes = space(model=[LLAMA], replicas=[*range(1, 9)], engine_args={"max_num_seqs": [64, 256]})
    given = body(space=axes, workload={"synthetic": {"preset": "chat", "num_requests": 6000}})
    log = home / "worker.log"
    with Redis() as redis, log.open("w") as output:
        variables = {"CELERY_BROKER_URL": redis.url, "DOOLY_SEARCH_WORKERS": "1"}
        how = {"env": environment(home, **variables), "stdout": output, "stderr": output}
        with (
            Server(home, **variables) as server,
            subprocess.Popen([*DOOLY, "search-worker"], **how) as worker,
        ):
            try:
                until(lambda: "Waiting" in log.read_text() or worker.poll() is not None)
                # The first search has the worker fit its models, which the server may outrun.
                for _ in range(3):
                    path = f"{SELECTIONS}{server.call(SELECTIONS, given)[1]['id']}/"
                    until(lambda path=path: server.call(path)[1]["status"] in ("done", "failed"))
                    assert len(server.call(path)[1]["candidates"]) == 16
                    if "shares of selection" in log.read_text():
                        break
                assert "shares of selection" in log.read_text()
                worker.terminate()
                assert worker.wait(60) == 0
            finally:
                worker.kill()
