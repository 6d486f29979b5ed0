"""Installs an engine into an environment of its own, in the home folder, to trace with."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uv
from django.core.files import locks

from profiling.costs.engines import Engine
from profiling.costs.errors import CannotAnswer
from profiling.probe import engines

_FOR_THE_PROBE = ("numba", "pydantic", "scipy")
_FAILED = "Failed: "


def _file(engine: Engine, suffix: str) -> Path:
    folder = engines.own_environment(engine.name)
    folder.parent.mkdir(exist_ok=True)
    return folder.with_suffix(suffix)


@contextmanager
def _turn(engine: Engine) -> Iterator[bool]:
    """Whether no other process or thread is installing it. None can start meanwhile."""
    with _file(engine, ".lock").open("w") as lock:
        yield locks.lock(lock, locks.LOCK_EX | locks.LOCK_NB)


def install(engine: Engine, say: Callable[[str], None] = lambda _: None) -> None:
    """It takes minutes, and goes on from where an earlier try stopped."""
    folder, program = engines.own_environment(engine.name), uv.find_uv_bin()
    steps = (
        ["venv", "--allow-existing", "--python", sys.executable, folder],
        ["pip", "install", "--python", folder, engine.requirement, *_FOR_THE_PROBE],
    )
    with _file(engine, ".lock").open("w") as lock:
        locks.lock(lock, locks.LOCK_EX)
        with _file(engine, ".log").open("w", buffering=1) as log:

            def report(line: str) -> None:
                print(line, file=log)
                say(line)

            for words in steps:
                if reason := _run([program, *map(str, words)], report):
                    print(_FAILED + reason, file=log)
                    raise CannotAnswer(f"{engine.title} could not be installed: {reason}", "engine")
        (folder / engines.INSTALLED).touch()


def _run(command: list[str], report: Callable[[str], None]) -> str:
    """The end of what it printed, if it failed."""
    printed, pipe = [], subprocess.PIPE
    variables = {"UV_SYSTEM_CERTS": "1"} | os.environ | {"NO_COLOR": "1"}
    with subprocess.Popen(
        command, stdout=pipe, stderr=subprocess.STDOUT, text=True, errors="replace", env=variables
    ) as process:
        for line in process.stdout or ():
            printed.append(line.strip())
            report(line.strip())
    return " ".join(printed[-6:] or ["uv gave no reason"])[-600:] if process.returncode else ""


def state(engine: Engine) -> dict[str, Any]:
    log = _file(engine, ".log")
    with _turn(engine) as is_idle:
        latest = "".join(log.read_text().splitlines()[-1:]) if log.exists() else ""
    if not is_idle:
        status = "installing"
    elif engines.is_offered(engine.name):
        status, latest = "installed", ""
    else:
        status = "failed" if latest.startswith(_FAILED) else "missing"
    message = latest.removeprefix(_FAILED) if status != "missing" else ""
    return {"name": engine.name, "title": engine.title, "status": status, "message": message}
