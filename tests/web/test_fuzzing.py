"""Requests generated from the OpenAPI schema, sent to a server of this test's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving import DOOLY, Server, environment

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance"
# For a longer run: FUZZ="--phases=coverage,fuzzing,stateful --max-examples=100 --seed=2"
OPTIONS = os.environ.get("FUZZ", "--phases=fuzzing --max-examples=12 --seed=1").split()
FETCHES_NOTHING = {"HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}

pytestmark = pytest.mark.slow


def test_schemathesis_finds_no_server_error_and_no_answer_that_breaks_the_schema(home):
    with Server(home, **FETCHES_NOTHING) as server:
        token = subprocess.check_output([*DOOLY, "token", "admin"], env=environment(home))
        command = [Path(sys.executable).with_name("schemathesis"), "run", *OPTIONS]
        command += [f"{server.url}/api/schema/", f"--checks={CHECKS}", "--request-timeout=120"]
        command += ["--header", f"Authorization: Token {token.decode().strip()}"]
        command += ["--suppress-health-check=all", "--generation-database=none", "--no-shrink"]
        hooks = str(Path(__file__).with_name("fuzzing_hooks.py"))
        variables = os.environ | {"SCHEMATHESIS_HOOKS": hooks, "no_proxy": "*"}
        run = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        assert "Traceback" not in server.output
