"""`dooly import`, killed with SIGKILL while it writes."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from profiling.costs.files import read_text
from profiling.latency.shipped import DATA
from tests.latency.fixtures import write_lines
from tests.serving import DOOLY, environment

# The command, killed once it has saved its fifth sweep.
DOOMED = """
import itertools, os, signal
from django.db.models.signals import post_save
from dooly_web.cli import main

saved = itertools.count(1)

def count(sender, **_):
    if sender.__name__ == "Sweep" and next(saved) == 5:
        os.kill(os.getpid(), signal.SIGKILL)

post_save.connect(count)
main()
"""
TABLES = ("latency_run", "latency_signature", "latency_sweep", "latency_measurement")

pytestmark = pytest.mark.slow


def dooly(home, *words):
    done = subprocess.run([*DOOLY, *words], env=environment(home), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kill_at_the_fifth_sweep(home, *words):
    command = [sys.executable, "-c", DOOMED, *words]
    assert subprocess.run(command, env=environment(home)).returncode == -signal.SIGKILL


def rows(home):
    """How many each table holds, once the database has proved to be whole."""
    with closing(sqlite3.connect(home / "dooly.sqlite3")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []
        return {t: database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in TABLES}


@pytest.fixture
def results(tmp_path):
    """A shipped results file under new run ids, and its number of sweeps."""
    smallest = min(DATA.glob("measurements/*.xz"), key=lambda path: path.stat().st_size)
    lines = [json.loads(line) for line in read_text(smallest).splitlines()]
    for header in filter(lambda line: "run" in line, lines):
        header["run"] = f"again-{header['run']}"[:32]
    sweeps = [line for line in lines if line.get("type") != "failed"]
    return write_lines(tmp_path / "results.jsonl", sweeps), sum("points" in s for s in sweeps)


def test_a_killed_import_stores_nothing_and_can_be_run_again(tmp_path, results):
    path, sweeps = results
    kill_at_the_fifth_sweep(tmp_path, "import", path)  # In the first load of the shipped data.
    assert rows(tmp_path)["latency_sweep"] == 0

    trace = tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n100,10\n")
    dooly(tmp_path, "import", trace)
    before = rows(tmp_path)
    assert before["latency_sweep"] > 0
    kill_at_the_fifth_sweep(tmp_path, "import", path)
    assert rows(tmp_path) == before

    assert f"in {sweeps} sweeps." in dooly(tmp_path, "import", path)
    assert rows(tmp_path)["latency_sweep"] == before["latency_sweep"] + sweeps
