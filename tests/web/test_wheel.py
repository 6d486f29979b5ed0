"""The wheel, installed with only its own dependencies, and the other ways to build it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving import Server

ROOT = Path(__file__).parents[2]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")

pytestmark = pytest.mark.slow


def uv(*words):
    env = os.environ | {"UV_SYSTEM_CERTS": "1"}
    subprocess.run([sys.executable, "-m", "uv", *map(str, words), "--quiet"], env=env, check=True)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
    uv("build", source, "--out-dir", folder, "--python", sys.executable)  # By way of an sdist.
    shutil.rmtree(source)
    return next(folder.glob("dooly_sim-*.whl"))


def installed_files(requirement, folder):
    uv("pip", "install", requirement, "--no-deps", "--target", folder, "--python", sys.executable)
    return {path.relative_to(folder) for path in folder.rglob("*") if "dist-info" not in str(path)}


def test_a_git_url_installs_what_the_wheel_does(wheel, source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=All"]):
        subprocess.run([*git, *words], check=True)
    found = installed_files(f"git+{source.as_uri()}", tmp_path / "git")
    assert found == installed_files(wheel, tmp_path / "wheel")


def test_what_docker_is_given_installs_what_the_wheel_does(wheel, source, tmp_path):
    ignored, *rules = (ROOT / ".dockerignore").read_text().split()
    assert ignored == "*"
    given = tmp_path / "context"
    given.mkdir()
    for path in [path for rule in rules if rule[0] == "!" for path in source.glob(rule[1:])]:
        path.rename(given / path.name)
    assert installed_files(given, tmp_path / "image") == installed_files(wheel, tmp_path / "wheel")


def test_the_wheel_serves_its_pages_files_and_data_without_torch(wheel, tmp_path):
    uv("venv", tmp_path / "venv", "--python", sys.executable)
    uv("pip", "install", "--python", tmp_path / "venv", wheel)
    subprocess.run([tmp_path / "venv/bin/dooly", "--version"], cwd=tmp_path, check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    with Server(tmp_path, command=[tmp_path / "venv/bin/dooly"], cwd=tmp_path) as server:
        status, page = server.call("/")
        assert status == 200
        assert page.count(b'"badge source measured"') == 3
        files = ["dooly.css", "simulation/explore.js", "plotly/plotly.min.js", "admin/css/base.css"]
        pages = ["/workloads/", "/coverage/", "/reuse/", "/api/schema/", "/api/docs/", "/login/"]
        for path in [*pages, *(f"/static/{name}" for name in files)]:
            assert server.call(path)[0] == 200, path
