"""A real server, real workers and the real probe, on PostgreSQL and Redis, with things killed."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.services import Redis, postgres, until
from tests.serving import DOOLY, Server, environment

CPU = {
    "name": "CPU",
    "device_names": ["CPU"],
    "compute_capability": 0,
    "memory_bytes": 2**34,
    "bandwidth_bytes_per_s": 1e10,
    "flops_per_s": 1e11,
    "price_per_hour": 0,
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"only": ["linear"], "limits": {"tokens": 32, "requests": 4}}

pytestmark = pytest.mark.slow


@contextmanager
def worker(folder, name, broker):
    """With a home of its own, and no word of the database."""
    variables = {"GATE": str(folder / f"{name}.gate"), "PROBE_MODULE": "profiling.probe"}
    env = environment(folder / name, CELERY_BROKER_URL=broker, CUDA_VISIBLE_DEVICES="", **variables)
    command = [sys.executable, "-m", "tests.runner.gated_worker", "worker", "--name", name]
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_every_point_is_stored_once_though_a_worker_the_broker_and_the_server_die(tmp_path):
    with ExitStack() as stack:
        database, broker = stack.enter_context(postgres()), stack.enter_context(Redis())
        services = {"DATABASE_URL": database, "CELERY_BROKER_URL": broker.url}
        services["DOOLY_HOST_TIMEOUT_S"] = "10"
        doomed = stack.enter_context(worker(tmp_path, "doomed", broker.url))
        survivor = stack.enter_context(worker(tmp_path, "survivor", broker.url))

        with Server(tmp_path, **services) as server:
            token = subprocess.check_output(
                [*DOOLY, "token", "admin"], env=environment(tmp_path, **services), text=True
            )

            def call(path, body=None):
                status, answer = server.call(path, body, Authorization=f"Token {token.strip()}")
                assert status < 300, answer
                return answer

            def finished():
                return [task["host"] for task in call(url)["plan"] if task["status"] == "done"]

            until(lambda: call("/api/v1/hosts/?online=true")["count"] == 2)
            call("/api/v1/gpus/", CPU)
            on_gpu = call("/api/v1/jobs/", {"config": {"model": MODEL, "gpu": "L4"}, **SMALL})
            job = call("/api/v1/jobs/", {"config": {"model": MODEL, "gpu": "CPU"}, **SMALL})
            url = f"/api/v1/jobs/{job['id']}/"
            until(lambda: sorted(finished()) == ["doomed", "survivor"])
            doomed.kill()
            broker.__exit__()
            until(lambda: "The broker" in (call(url)["waiting_for"] or ""))
            (tmp_path / "survivor.gate").touch()

        with Server(tmp_path, **services) as server, broker:
            until(lambda: call(url)["finished"])
            job = call(url)
            assert job["status"] == "done", job["log"]
            assert sorted(finished()) == ["doomed", *["survivor"] * 4]
            assert "A host with L4" in call(f"/api/v1/jobs/{on_gpu['id']}/")["waiting_for"]
            survivor.terminate()
            assert survivor.wait() == 0
            until(lambda: call("/api/v1/hosts/?online=true")["count"] == 0)

        with psycopg.connect(database) as connection:
            points = connection.execute(
                """SELECT g.name, s.signature_id, m.at::text FROM latency_measurement m
                JOIN latency_sweep s ON s.id = m.sweep_id JOIN latency_run r ON r.id = s.run_id
                JOIN latency_gpu g ON g.id = r.gpu_id WHERE r.device_name = 'CPU'"""
            ).fetchall()
    assert len(points) == len(set(points)) == sum(task["points"] for task in job["plan"])
    assert {point[:2] for point in points} == {("CPU", task["signature"]) for task in job["plan"]}
    assert not list(tmp_path.rglob("*.sqlite3"))
