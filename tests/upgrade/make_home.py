"""Writes the database that a release leaves after some use, and what the release answered from it.

Run it with the release's code: `PYTHONPATH=CHECKOUT DOOLY_HOME=NEW python make_home.py FILE`.
So that FILE is small, the release gets only the shipped data of one configuration, unless
`--all-data` follows. With `--only-bundle`, FILE holds only the bundle and a step's time from it.
"""

import json
import lzma
import os
import sys
from pathlib import Path

import django

LLAMA, H100 = "meta-llama/Meta-Llama-3.1-8B", "H100-SXM"
OWN_MODEL, OWN_GPU = "acme/tuned", "Lab GPU"
STEP = [(0, 512)] + [(1024, 1)] * 32
LONG_PROMPTS = {"synthetic": {"num_requests": 60, "input_tokens": 1024, "output_tokens": 20}}


def read_lines(path):
    return [json.loads(line) for line in lzma.open(path, "rt")]


def cut_shipped_data(folder):
    """Llama on an H100, with both samplers: later releases withdraw the sweep of one."""
    from django.db import transaction

    from profiling.latency import shipped
    from profiling.latency.planner import make_plan
    from tests.latency.fixtures import Configuration, write_lines

    (llama,) = (e for e in read_lines(shipped.DATA / "models.jsonl.xz") if e["name"] == LLAMA)
    write_lines(folder / "models.jsonl.xz", [llama | {"traces": llama["traces"][:1]}])
    with transaction.atomic():
        shipped.load(folder)
        plan = make_plan([Configuration(LLAMA, H100, sampling=s) for s in ("greedy", "top_p")])
        needed = [task["signature"] for task in plan.as_json()["tasks"]]
        transaction.set_rollback(True)
    for path in sorted(shipped.DATA.glob("measurements/h100-?.jsonl.xz")):
        lines = [line for line in read_lines(path) if line.get("signature") in (None, *needed)]
        held = [line.get("signature") for line in lines]
        needed = [each for each in needed if each not in held]  # Later files measure them again.
        after = [*lines[1:], {}]
        kept = [one for one, two in zip(lines, after, strict=True) if "type" in one | two]
        if kept:
            write_lines(folder / "measurements" / path.name, kept)
    shipped.DATA = folder


def profile_own_model(api):
    """A real trace, and real sweeps on the user's own GPU: both are Llama's under other names."""
    from profiling.latency import shipped
    from profiling.latency.models import ServedModel
    from profiling.latency.results import Importer

    config = ServedModel.objects.get(name=LLAMA).config
    assert api.post("/api/v1/models/", {"name": OWN_MODEL, "config": config}).status_code == 201
    gpu = api.get(f"/api/v1/gpus/{H100}/").json()
    gpu |= {"name": OWN_GPU, "device_names": [OWN_GPU], "price_per_hour": 0.75}
    assert api.post("/api/v1/gpus/", gpu).status_code == 201
    importer = Importer()
    for path in sorted(shipped.DATA.glob("measurements/h100-?.jsonl.xz")):
        for line in read_lines(path):
            if "format" in line:
                line |= {"run": f"own-{line['run']}", "gpu": OWN_GPU}
                line["provenance"] |= {"device_name": OWN_GPU, "host_cpu": "Lab CPU"}
            importer.add(line if "format" in line else line | {"model": OWN_MODEL})


def exclude_points():
    """The last point of a shipped sweep, of an own one, and of a shipped one that is withdrawn."""
    from profiling.latency.curation.changes import set_excluded
    from profiling.latency.models import Measurement, Sweep

    norms = Sweep.objects.filter(signature__op="rms_norm")
    sweeps = {
        "shipped": norms.filter(run__gpu__name=H100, profiled_for=LLAMA).first(),
        "own": norms.filter(run__gpu__name=OWN_GPU).first(),
        "withdrawn": Sweep.objects.filter(
            shipped=True, profiled_for=LLAMA, signature__attrs__sampling="top_p"
        ).first(),
    }
    excluded = {}
    for why, sweep in sweeps.items():
        if point := sweep and sweep.measurements.last():
            set_excluded(Measurement.objects.filter(id=point.id), True, who="ada", why=why)
            excluded[why] = {"signature": sweep.signature_id, "run": sweep.run_id, "at": point.at}
    return excluded


def export_bundle(path):
    from django.core.management import call_command

    from simulation.step_model import StepModel

    call_command("export", path)
    step = StepModel(path, OWN_MODEL, OWN_GPU).step(STEP)
    return {"bundle": lzma.decompress(path.read_bytes()).decode(), "step": step._asdict()}


def save_work(api, user_api):
    """`api` is a guest's."""
    from django.core.files.uploadedfile import SimpleUploadedFile

    from profiling.latency.curation.changes import set_retired
    from profiling.latency.models import Run, ServedModel
    from profiling.latency.tracing import INSTALL_HINT
    from tests.latency import fixtures
    from tests.web.bodies import COMPARISONS, SIMULATIONS, comparison, config, simulation

    fixtures.add_model()
    fixtures.measure(fixtures.TINY)
    saved = {}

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
    set_retired(Run.objects.filter(id="run-1"), True, who="ada", why="too fast")
    save("")
    save("Synthetic")
    save("Uploaded", workload=upload())
    gone = upload()
    assert api.get(save("Upload deleted", workload=gone)["url"] + "load/").status_code == 200
    assert api.delete(f"/api/v1/workloads/{gone['id']}/").status_code == 204
    ServedModel.objects.create(name="acme/new", config={}, status="failed", error=INSTALL_HINT)
    untraced = api.post(COMPARISONS, comparison(config(model="acme/new"))).json()
    assert INSTALL_HINT in json.dumps(untraced)
    search = {"space": {"model": ["acme/tiny"], "gpu": [H100], "replicas": [1, 2]}}
    search |= {"workload": simulation()["workload"], "slo": {"ttft_ms": {"p99": 500}}}
    others = {
        route: api.post(route, body).json()
        for route, body in {
            SIMULATIONS: simulation(include_requests=True),
            "/api/v1/selections/": search,
        }.items()
    }
    real = config(model=OWN_MODEL, gpu=OWN_GPU), config(model=LLAMA)
    own = user_api.post(COMPARISONS, comparison(*real, name="Ada's", workload=LONG_PROMPTS)).json()
    job = user_api.post("/api/v1/jobs/", {"config": config(gpu="L4")}).json()
    assert (own["results"][0]["source"], job["status"]) == ("measured", "queued")
    return {"comparisons": saved, "others": others, "own": own, "job": job}


def main(path, *flags):
    from django.conf import settings
    from django.contrib.auth.models import Group, User
    from django.core.management import call_command
    from django.db import connection
    from rest_framework.authtoken.models import Token
    from rest_framework.test import APIClient

    from dooly_web.celery import app
    from profiling.latency import shipped

    assert app.conf.broker_write_url.startswith("memory:")  # What is queued stays in this process.
    call_command("migrate", verbosity=0)
    if "--all-data" not in flags:
        cut_shipped_data(settings.DOOLY_HOME / "data")
    shipped.load()
    user = User.objects.create_user("ada")
    user.groups.add(Group.objects.get(name="Operator"))
    token = Token.objects.create(user=user, key="0" * 40).key
    api = APIClient(HTTP_HOST="localhost", HTTP_AUTHORIZATION=f"Token {token}")
    profile_own_model(api)
    assert api.patch(f"/api/v1/gpus/{H100}/", {"price_per_hour": 1.25}).status_code == 200
    content = {"excluded": exclude_points()} | export_bundle(settings.DOOLY_HOME / "bundle.json.xz")
    if "--only-bundle" not in flags:
        content |= save_work(APIClient(HTTP_HOST="localhost"), api)
        content |= {"token": token, "sql": "\n".join(connection.connection.iterdump())}
    Path(path).write_bytes(lzma.compress(json.dumps(content).encode(), preset=9))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "dooly_web.settings"
    django.setup()
    main(*sys.argv[1:])
