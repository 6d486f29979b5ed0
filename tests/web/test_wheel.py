"""The wheel, installed with only its own dependencies, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.serving import Server

ROOT = Path(__file__).parents[2]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def uv(*words):
    env = os.environ | {"UV_SYSTEM_CERTS": "1"}
    subprocess.run([sys.executable, "-m", "uv", *map(str, words), "--quiet"], env=env, check=True)


def test_the_wheel_serves_its_pages_files_and_data_without_torch(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE)
    uv("build", source, "--out-dir", tmp_path, "--python", sys.executable)  # By way of an sdist.
    shutil.rmtree(source)
    uv("venv", tmp_path / "venv", "--python", sys.executable)
    uv("pip", "install", "--python", tmp_path / "venv", *tmp_path.glob("dooly_sim-*.whl"))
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
