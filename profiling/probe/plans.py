"""Runs a plan in worker processes, and gives a line for each signature as it finishes."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from profiling.probe import Json, engines, provenance, shares
from profiling.probe.errors import ProbeError
from profiling.probe.results import failed

_PLAN_KEYS = ("gpu", "device_names", "engine", "engine_version", "models", "tasks")
_TASK_KEYS = ("signature", "model", "recipe", "limits")


def check(plan: Any) -> Json:
    if not isinstance(plan, dict) or plan.get("format") != "dooly-plan":
        raise ProbeError('not a plan: expected an object with "format": "dooly-plan"')
    if plan.get("version") != 1:
        raise ProbeError(f"plan version {plan.get('version')!r} is not supported; this reads 1")
    missing = [name for name in _PLAN_KEYS if name not in plan]
    for task in plan.get("tasks", []):
        missing += [f"a task's {name}" for name in _TASK_KEYS if name not in task]
    if missing:
        raise ProbeError(f"the plan lacks {missing[0]}")
    return plan


def adapter(plan: Json) -> engines.Adapter:
    return engines.Adapter(plan.get("engine", "vllm"))


def check_machine(plan: Json) -> Json:
    """Describes this machine. Refuses a plan, to measure or to record, that is for another."""
    engine = adapter(plan)
    version = engine.version(measuring=True)
    if (wanted := plan.get("engine_version", version)) != version:
        name = engine.name
        raise ProbeError(f"the plan is for {name} {wanted}, but this machine has {name} {version}")
    machine = provenance.describe()
    if machine["device_name"] not in plan["device_names"]:
        found = "no GPU" if machine["device_name"] == "CPU" else machine["device_name"]
        raise ProbeError(f"the plan is for {plan['gpu']}, but this machine has {found}")
    return machine


def needed(tasks: list[Json], machine: Json) -> list[Json]:
    """Leave out what another engine has measured with the very libraries of this machine."""

    def is_lent(task: Json) -> bool:
        libraries = task.get("unless_libraries")
        return bool(libraries and libraries.items() <= machine["libraries"].items())

    return [task for task in tasks if not is_lent(task)]


def header(plan: Json) -> Json:
    """The first line of the results."""
    machine = check_machine(plan)
    about = {name: plan[name] for name in ("gpu", "engine", "engine_version")}
    if load := os.environ.get(provenance.NEIGHBOURS_VARIABLE):
        about["neighbours"] = load
    run = uuid.uuid4().hex
    return {"format": "dooly-results", "version": 1, "run": run, **about, "provenance": machine}


def _stop(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # an engine and compilers are in its group
    process.wait()


def _run_round(plan: Json, round_: list[list[Json]]) -> Iterator[Json]:
    lines: queue.Queue[str | None] = queue.Queue()

    def read(process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            if line.endswith("\n"):
                lines.put(line)
        _stop(process)
        lines.put(None)

    # The processes already use the cores, so their compilers need no pools of their own.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ, "PYTHONPATH": engines.python_path()}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lock = os.environ.get("DOOLY_GPU_LOCK", str(folder / "lock"))
        for number, tasks in enumerate(round_):
            share = folder / f"{number}.json"
            share.write_text(json.dumps({**plan, "tasks": tasks, "speeds": str(folder / "speeds")}))
            command = [sys.executable, "-m", "profiling.probe.worker", str(share), lock]
            process = subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, env=env, start_new_session=True
            )
            stack.callback(_stop, process)
            threading.Thread(target=read, args=(process,), daemon=True).start()
        for _ in round_:
            yield from map(json.loads, iter(lines.get, None))


def run(plan: Json, tasks: list[Json], processes: int) -> Iterator[Json]:
    """One line for each task. What a dead process left is tried again while that gains any."""
    left = {shares.key(task["signature"]): task for task in tasks}
    while left:
        before = len(left)
        for round_ in shares.deal(list(left.values()), processes):
            for line in _run_round(plan, round_):
                del left[shares.key(line["signature"])]
                yield line
        if len(left) == before:
            yield from (failed(task, "the process measuring it died") for task in left.values())
            return
