"""Gives the tests a DOOLY_HOME of their own, and a real server and browser."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import django
import pytest
from django.db import transaction

from profiling.costs.shipped import DATA
from profiling.probe.versions import TRY_VARIABLE
from tests.serving import Server, chromium, environment

SHARED = Path(__file__).resolve().parents[2] / "shared"
PREPARE = "import django; django.setup(); import dooly_web.command as c; c.prepare_database()"
SLOW_FIXTURES = {"vllm", "browser", "prepared_home", "shipped_data"}

# On import, because the conftest.py of a folder may load, and import models, before any hook runs.
HOME = tempfile.mkdtemp(prefix="dooly-tests-")
for name in [name for name in os.environ if name.startswith(("DOOLY_", "CELERY_"))]:
    if name != TRY_VARIABLE:
        del os.environ[name]
os.environ.update(DOOLY_HOME=HOME, DJANGO_SETTINGS_MODULE="dooly_web.settings")
# The tests already keep every core busy, and idle BLAS threads spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
django.setup()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that no core is left with a long one at the end."""
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of public traces, model configs and recordings beside the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"{SHARED} is absent")
    return SHARED


@pytest.fixture(scope="session")
def vllm_variables():
    import huggingface_hub.constants  # noqa: F401 (it reads HF_HUB_OFFLINE once, for all tests)

    from profiling.probe.engines.vllm import environment

    with patch.dict(os.environ):
        before = set(os.environ.items())
        environment.prepare()
        return dict(os.environ.items() - before)


@pytest.fixture(scope="module")
def vllm(vllm_variables):
    """Sets vLLM up as on an H100. No test imports it, or its scheduler, without this."""
    with patch.dict(os.environ, vllm_variables):
        yield


@pytest.fixture(scope="module")
def shipped_data(django_db_setup, django_db_blocker):
    """Loaded once, in a transaction that lasts for this module. With `db`, a test's changes end."""
    from profiling.latency import shipped

    with django_db_blocker.unblock(), transaction.atomic():
        shipped.load(DATA)
        yield
        transaction.set_rollback(True)


@pytest.fixture(scope="session")
def prepared_home(tmp_path_factory):
    """Makes a home with the shipped data and no user, by a copy: loading takes ten seconds."""
    first = tmp_path_factory.mktemp("prepared")
    subprocess.run([sys.executable, "-c", PREPARE], env=environment(first), check=True)

    def make():
        home = tmp_path_factory.mktemp("home")
        for path in first.glob("dooly.sqlite3*"):
            shutil.copy(path, home)
        return home

    return make


@pytest.fixture
def home(prepared_home):
    return prepared_home()


@pytest.fixture(scope="session")
def server(prepared_home):
    """A new installation, which holds the shipped data."""
    with Server(prepared_home()) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    """While it is open Django refuses queries, so a module that uses it uses no `db`."""
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, server):
    """A tab on that server. The test fails if `page.errors`, its console's, is not left empty."""
    with browser.new_context(base_url=server.url, viewport={"width": 1440, "height": 900}) as tabs:
        tabs.grant_permissions(["clipboard-read", "clipboard-write"])
        tab = tabs.new_page()
        tab.errors = []
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
        yield tab
        assert tab.errors == []
