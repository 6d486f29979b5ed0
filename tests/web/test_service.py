"""The `dooly` command and its server, as an operator meets them."""

import json
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from simulation.management.commands.serve import set_access
from tests.serving import DOOLY, PATIENCE_S, Server, environment
from tests.web.bodies import SIMULATIONS

ROOT = Path(__file__).parents[2]
PRODUCTION = {"DOOLY_ALLOWED_HOSTS": "dooly.example", "DOOLY_HTTPS": "1"}

pytestmark = pytest.mark.slow


def llama(num_requests):
    config = {"model": "meta-llama/Meta-Llama-3.1-8B", "gpu": "H100-SXM"}
    return {"config": config, "workload": {"synthetic": {"num_requests": num_requests}}}


def dooly(home, *words, command=DOOLY, **variables):
    env = environment(home, **variables)
    return subprocess.run([*command, *words], env=env, capture_output=True, text=True)


def wait_for(server, url, status):
    deadline = time.monotonic() + PATIENCE_S
    while (answer := server.call(url)[1])["status"] != status:
        assert time.monotonic() < deadline and answer["status"] in ("queued", "running"), answer
        time.sleep(0.1)
    return answer


def test_a_new_installation_is_ready_and_private(server):
    assert server.call("/healthz") == (200, {"status": "ready"})
    assert re.search(r"user admin.*: \S{20}", server.output)
    assert stat.S_IMODE((server.home / "secret_key").stat().st_mode) == 0o600
    status, page = server.call("/nothing/")
    assert status == 404 and b"DEBUG" not in page


def test_sigterm_stops_the_server_and_its_work_resumes_at_the_next_start(home):
    with Server(home) as first:
        status, answer = first.call(SIMULATIONS, llama(300_000))
        assert status == 202
        url = f"{SIMULATIONS}{answer['id']}/"
        wait_for(first, url, "running")
        first.process.send_signal(signal.SIGTERM)
        assert first.process.wait(PATIENCE_S) == 0
    with Server(home) as second:
        assert "password" not in second.output
        assert wait_for(second, url, "done")["metrics"]["completed"] == 300_000


def test_the_production_set_up_passes_djangos_checks_and_asks_for_a_token(home):
    check = ["check", "--deploy", "--fail-level", "WARNING"]
    checked = dooly(home, *check, command=[sys.executable, ROOT / "manage.py"], **PRODUCTION)
    assert checked.returncode == 0, checked.stderr
    with Server(home, **PRODUCTION) as server:
        proxied = {"Host": "dooly.example", "X-Forwarded-Proto": "https"}
        token = {"Authorization": f"Token {dooly(home, 'token', 'admin').stdout.strip()}"}
        assert server.call("/healthz")[0] == 200
        assert server.call(SIMULATIONS, llama(10), **proxied)[0] == 401
        assert server.call(SIMULATIONS, llama(10), **proxied, **token)[0] == 201


def test_a_port_in_use_is_reported(server):
    port = server.url.rpartition(":")[2]
    done = dooly(server.home, "serve", "--port", port)
    assert done.returncode == 1
    assert f"Cannot listen on 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize(
    ("words", "variables", "status", "cause"),
    [
        (["simulat"], {}, 2, "unknown command"),
        (["simulate", "absent.json"], {}, 1, "Cannot read absent.json"),
        (["token", "nobody"], {}, 1, "no user 'nobody'"),
        (["serve"], {"DOOLY_REQUIRE_LOGIN": "yes"}, 1, "must be 0 or 1"),
        (["serve"], {"DATABASE_URL": "mysql:x"}, 1, "postgresql://"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(server, words, variables, status, cause):
    done = dooly(server.home, *words, **variables)
    assert done.returncode == status
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_the_readmes_request_is_answered_from_measurements(server):
    body = re.search(r"-d '(.*?)'", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    status, answer = server.call(SIMULATIONS, json.loads(body))
    assert (status, answer["source"], answer["metrics"]["completed"]) == (201, "measured", 1000)


def test_on_any_other_address_even_a_local_client_needs_a_login(settings):
    settings.REQUIRE_LOGIN, settings.ALLOWED_HOSTS = None, []
    set_access("192.0.2.1", "192.0.2.1")
    assert settings.REQUIRE_LOGIN is True
    settings.REQUIRE_LOGIN = False
    set_access("192.0.2.1", "192.0.2.1")
    assert settings.REQUIRE_LOGIN is False
