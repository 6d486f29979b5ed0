"""Has the probe make a configuration's trace, in a process of its own, and stores it."""

import atexit
import json
import re
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.db import transaction

from profiling.costs import formats
from profiling.costs.configuration import Configuration, trace_settings
from profiling.costs.engines import release
from profiling.costs.errors import BadData, CannotAnswer, TraceNeeded
from profiling.costs.records import Trace
from profiling.costs.stores import default_store
from profiling.costs.traces import describe, find_trace, install_hint, stored_trace
from profiling.latency.environments import installed_version
from profiling.latency.models import ServedModel
from profiling.probe import engines as installed

TIMEOUT_S = 900
BROKEN_INSTALLATION = re.compile(
    r"^(ImportError|ModuleNotFoundError)|is not installed: pip|is installed; the probe supports"
)

_one_at_a_time = threading.Lock()  # A trace takes a core and over a gigabyte.


def why_not_trace(engine: str, version: str) -> str:
    """Empty if this machine can. An empty version is any."""
    if not installed.is_offered(engine):
        return install_hint(engine)
    is_installed = not version or version == installed_version(engine)
    return "" if is_installed else f"It needs {release(engine, version)}."


def ensure_trace(configuration: Configuration) -> Trace:
    """The trace, made first if need be, which takes up to a minute or two."""
    try:
        return find_trace(configuration)
    except TraceNeeded:
        with _one_at_a_time:
            model = ServedModel.serving(configuration.model)
            if not stored_trace(model.record, configuration, default_store()):
                _trace(model, configuration)
    return find_trace(configuration)


def _trace(model: ServedModel, configuration: Configuration) -> None:
    _, field = describe(configuration)
    done = _run_probe(model, configuration)
    reason = (done.stderr.strip().splitlines() or ["the probe gave no reason"])[-1][:2000]
    if done.returncode not in (0, 1):  # Killed, so it may work another time.
        raise CannotAnswer(f"Tracing {model} ended with status {done.returncode}: {reason}", field)
    store_trace(model, configuration, None if done.returncode else done.stdout, reason)


def store_trace(
    model: ServedModel, configuration: Configuration, output: str | None, reason: str = ""
) -> None:
    """Store the trace that the probe printed or, without one, the engine's reason for refusing."""
    wanted, field = describe(configuration)
    if output is None and BROKEN_INSTALLATION.search(reason):  # No fault of the model's.
        engine = release(configuration.engine)
        raise CannotAnswer(f"{engine} is not fit to trace {model}: {reason}", "engine")
    with transaction.atomic():
        row = ServedModel.objects.select_for_update().filter(pk=model.pk).first()
        if row is None or row.config != model.config:
            raise CannotAnswer(f"{model} was changed while it was being traced.", "model")
        if output is not None:
            row.add_trace(_parse(output), auto_dtype=configuration.dtype == "auto")
            return
        if field == "model" and not row.traces.exists():
            row.status, row.error = ServedModel.Status.FAILED, reason
        else:
            row.refusals[wanted] = reason
        row.save()


def trace_command(path: Path, settings: Mapping[str, Any]) -> list[str]:
    """Prints the trace of the config at `path`, with a Configuration's `settings`."""
    chosen = {"engine": settings["engine"], **trace_settings(settings)}
    flags = [
        f"--{name.replace('_', '-')}{'' if v is True else f'={v}'}" for name, v in chosen.items()
    ]
    return [*installed.probe_command(settings["engine"]), "trace", str(path), *flags]


def _run_probe(model: ServedModel, configuration: Configuration) -> subprocess.CompletedProcess:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(model.config))
        try:
            return _run(trace_command(path, configuration.settings))
        except subprocess.TimeoutExpired:
            raise CannotAnswer(f"Tracing {model} took over {TIMEOUT_S} s.", "model") from None


def _run(command: list[str]) -> subprocess.CompletedProcess:
    """Like subprocess.run, whose child would outlive a server that stops while a thread waits."""
    pipe, exiting = subprocess.PIPE, threading.Lock()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, errors="replace"
    ) as probe:

        @atexit.register
        def end() -> None:
            exiting.acquire()  # For good: the work must resume at the next start, and not fail.
            probe.kill()
            probe.wait()

        try:
            output = probe.communicate(timeout=TIMEOUT_S)
        finally:
            with exiting:
                atexit.unregister(end)
                probe.kill()
    return subprocess.CompletedProcess(command, probe.returncode, *output)


def _parse(output: str) -> formats.TraceRecord:
    try:
        return formats.parse_versioned(formats.TraceRecord, "dooly-trace", json.loads(output))
    except (ValueError, BadData) as error:
        raise CannotAnswer(f"The probe's trace cannot be read: {error}", "model") from None
