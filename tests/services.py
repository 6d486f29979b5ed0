"""PostgreSQL and Redis servers of the tests' own, on loopback, with their files in a new folder.

`python -m tests.services [PYTEST ARGUMENTS]` runs the tests that use the database on PostgreSQL.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
import redis

from tests.serving import PATIENCE_S


def until(condition):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    """Debian keeps PostgreSQL's programs off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = debian[-1] if debian else shutil.which(name)
    if not found:
        pytest.skip(f"{name} is not installed")
    return str(found)


def wait_for_answer(process, ask, refusal):
    def answers():
        assert process.poll() is None, f"{process.args[0]} ended."
        try:
            ask()
        except refusal:
            return False
        return True

    until(answers)


@contextmanager
def postgres():
    """Yields the URL of an empty database."""
    initdb, server, port = program("initdb"), program("postgres"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = None
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, user := "postgres")
        how = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        options = ["--username=dooly", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([initdb, *options, "data"], check=True, **how)
        settings = [f"--port={port}", "--listen_addresses=127.0.0.1", "--fsync=off"]
        settings += ["--unix_socket_directories=", "--log_min_messages=panic"]
        url = f"postgresql://dooly@127.0.0.1:{port}/postgres"
        with subprocess.Popen([server, "-D", "data", *settings], **how) as process:
            try:
                wait_for_answer(process, lambda: psycopg.connect(url).close(), psycopg.Error)
                yield url
            finally:
                process.send_signal(signal.SIGINT)


class Redis:
    """It saves nothing, so killing it loses every message."""

    def __init__(self, *options):
        self.port, self.options = free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", "", *map(str, self.options)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for_answer(self.process, redis.Redis.from_url(self.url).ping, redis.RedisError)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class OnlyDatabaseTests:
    def pytest_collection_modifyitems(self, config, items):
        def uses_database(item):
            named = {"db", "transactional_db"} & set(item.fixturenames)
            return named or item.get_closest_marker("django_db")

        config.hook.pytest_deselected(items=[item for item in items if not uses_database(item)])
        items[:] = filter(uses_database, items)


if __name__ == "__main__":
    with postgres() as os.environ["DATABASE_URL"]:
        status = pytest.main(sys.argv[1:], plugins=[OnlyDatabaseTests()])
    sys.exit(status)
