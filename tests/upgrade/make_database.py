"""Writes a database as a release leaves it, and the files that the release exported from it.

Run it with the release's code: `PYTHONPATH=CHECKOUT DOOLY_HOME=NEW python make_database.py FILE`.
"""

import json
import lzma
import os
import sys
from pathlib import Path

import django


def main(path):
    from django.core.files.uploadedfile import SimpleUploadedFile
    from django.core.management import call_command
    from django.db import connection
    from rest_framework.test import APIClient

    from profiling.latency.models import ServedModel
    from profiling.latency.tracing import INSTALL_HINT
    from tests.latency import fixtures
    from tests.web.bodies import COMPARISONS, SIMULATIONS, comparison, config, simulation

    call_command("migrate", verbosity=0)
    fixtures.seed()
    api, saved = APIClient(HTTP_HOST="localhost"), {}

    def upload():
        rows = "".join(f"{i / 20},{100 + i},{1 + i % 9}\n" for i in range(220))
        file = SimpleUploadedFile("a.csv", f"arrival_s,input_tokens,output_tokens\n{rows}".encode())
        return {"id": api.post("/api/v1/workloads/", {"file": file}, "multipart").json()["id"]}

    def save(name, **changes):
        configs = config(), config(front_end="http", args={"max_num_seqs": 1}), config(gpu="H1")
        body = comparison(*configs, name=name, slo={"ttft_ms": {"p99": 50}}, **changes)
        answer = api.post(COMPARISONS, body).json()
        saved[name] = {"answer": answer} | {
            file: b"".join(api.get(f"{COMPARISONS}{answer['id']}/export/{file}/")).decode()
            for file in ("summary.csv", "requests.csv")
        }
        return answer

    save("Stale")
    fixtures.measure(fixtures.TINY, fresh=True, run="run-2", slowdown=2, date="2026-02-01T00:00Z")
    save("")
    save("Synthetic")
    save("Uploaded", workload=upload())
    gone = upload()
    assert api.get(save("Upload deleted", workload=gone)["url"] + "load/").status_code == 200
    assert api.delete(f"/api/v1/workloads/{gone['id']}/").status_code == 204
    ServedModel.objects.create(name="acme/new", config={}, status="failed", error=INSTALL_HINT)
    untraced = api.post(COMPARISONS, comparison(config(model="acme/new"))).json()
    assert INSTALL_HINT in json.dumps(untraced)
    search = {"space": {"model": ["acme/tiny"], "gpu": ["H100-SXM"], "replicas": [1, 2]}}
    search |= {"workload": simulation()["workload"], "slo": {"ttft_ms": {"p99": 500}}}
    others = {
        route: api.post(route, body).json()
        for route, body in {
            SIMULATIONS: simulation(include_requests=True),
            "/api/v1/selections/": search,
        }.items()
    }
    sql = "\n".join(connection.connection.iterdump())
    content = {"sql": sql, "comparisons": saved, "others": others}
    Path(path).write_bytes(lzma.compress(json.dumps(content).encode()))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "dooly_web.settings"
    django.setup()
    main(sys.argv[1])
