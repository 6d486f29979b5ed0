"""Finds a configuration's trace, or has the probe make it in a process of its own."""

import atexit
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from django.db import transaction

from profiling.latency import formats, snapshot
from profiling.latency.configuration import Configuration
from profiling.latency.engines import VLLM, engine_named, release
from profiling.latency.environments import installed_version
from profiling.latency.errors import BadData, CannotAnswer, TraceNeeded
from profiling.latency.models import ServedModel, Trace
from profiling.probe import engines as installed

PROBE = [sys.executable, "-m", "profiling.probe"]
TIMEOUT_S = 900
PLAIN = "its default settings"  # On vLLM, as a key of a model's refusals.
BROKEN_INSTALLATION = re.compile(
    r"^(ImportError|ModuleNotFoundError)|is not installed: pip|is installed; the probe supports"
)

_one_at_a_time = threading.Lock()  # A trace takes a core and over a gigabyte.


def install_hint(engine: str) -> str:
    known = engine_named(engine)
    return f"Tracing needs {known.title} but no GPU. {known.install}"


INSTALL_HINT = install_hint(VLLM.name)


def can_trace() -> bool:
    """With vLLM."""
    return installed.is_offered(VLLM.name)


def has_engine(engine: str) -> bool:
    return can_trace() if engine == VLLM.name else installed.is_offered(engine)


def probe_for(engine: str) -> list[str]:
    """The command that starts the probe where this engine is."""
    elsewhere = os.environ.get(installed.python_variable(engine))
    return installed.probe_command(engine) if elsewhere else PROBE


def find_trace(configuration: Configuration, *, elsewhere: bool = False) -> Trace:
    """Raises TraceNeeded if `ensure_trace` could help, and CannotAnswer if it could not.

    With `elsewhere` another machine will trace, so this one need not have the engine.
    """
    model, engine = ServedModel.named(configuration.model), engine_named(configuration.engine)
    configuration.check()
    if reason := model.weights_refusal:
        raise CannotAnswer(reason, "model")
    if trace := _stored(model, configuration):
        return trace
    wanted, field = _describe(configuration)
    # Another engine, or another version, may build what the usual one could not.
    is_usual = engine == VLLM and not configuration.engine_version
    has_failed = model.status == ServedModel.Status.FAILED and is_usual
    if has_failed and not (elsewhere and model.error == INSTALL_HINT):
        raise CannotAnswer(f"{model} could not be traced: {model.error}", "model")
    _check_heads_divide(model, configuration.tensor_parallel_size)
    if reason := model.refusals.get(wanted):
        raise CannotAnswer(f"{model} cannot run with {wanted}: {reason}", field)
    missing, version = f"{model} has not been traced with {wanted}.", configuration.engine_version
    if elsewhere or has_engine(engine.name) and _is_installed(engine.name, version):
        raise TraceNeeded(missing, field)
    held = {*model.traces.filter(engine=engine.name).values_list("engine_version", flat=True)}
    if version and version not in held:
        raise CannotAnswer(
            f"{missing} The database holds {', '.join(sorted(held)) or 'no other version'}. "
            f"A job can trace it on a worker that has {release(engine.name, version)}.",
            "engine_version",
        )
    hint = f"It needs {release(engine.name, version)}." if has_engine(engine.name) else None
    raise CannotAnswer(f"{missing} {hint or install_hint(engine.name)}", field)


def _is_installed(engine: str, version: str) -> bool:
    return not version or version == installed_version(engine)


def ensure_trace(configuration: Configuration) -> Trace:
    """The trace, made first if need be, which takes up to a minute or two."""
    try:
        return find_trace(configuration)
    except TraceNeeded:
        with _one_at_a_time:
            model = ServedModel.named(configuration.model)
            if not _stored(model, configuration):
                _trace(model, configuration)
    return find_trace(configuration)


def _stored(model: ServedModel, configuration: Configuration) -> Trace | None:
    """Of several versions, the one asked for, or else the best measured, or else the first."""
    engine, dtype = configuration.engine, configuration.dtype
    traces = model.traces.filter(
        engine=engine,
        tensor_parallel_size=configuration.tensor_parallel_size,
        enforce_eager=configuration.enforce_eager,
        dtype=model.auto_dtype(engine) if dtype == "auto" else dtype,
    )
    by_version = {trace.engine_version: trace for trace in traces.order_by("-shipped", "id")}
    if configuration.engine_version:
        return by_version.get(configuration.engine_version)
    measured = snapshot.current().versions(engine, configuration.gpu) if len(by_version) > 1 else ()
    return next((by_version[v] for v in (*measured, *by_version) if v in by_version), None)


def _describe(configuration: Configuration) -> tuple[str, str]:
    """The engine and settings that shape a trace, and the first that is not the default."""
    plain = Configuration(configuration.model, configuration.gpu)
    changed = {
        name: f"{name}={str(getattr(configuration, name)).lower()}"
        for name in ("tensor_parallel_size", "dtype", "enforce_eager")
        if getattr(configuration, name) != getattr(plain, name)
    }
    if configuration.engine != plain.engine or configuration.engine_version:
        name = "engine_version" if configuration.engine == plain.engine else "engine"
        changed[name] = release(configuration.engine, configuration.engine_version)
    return " and ".join(changed.values()) or PLAIN, next(iter(changed), "model")


def _check_heads_divide(model: ServedModel, size: int) -> None:
    """The commonest refusal, which need not wait for the engine."""
    text = model.config.get("text_config") or model.config
    heads = text.get("num_attention_heads") if isinstance(text, dict) else None
    if isinstance(heads, int) and heads % size:
        raise CannotAnswer(
            f"The {heads} attention heads of {model} cannot be split over {size} GPUs.",
            "tensor_parallel_size",
        )


def _trace(model: ServedModel, configuration: Configuration) -> None:
    _, field = _describe(configuration)
    done = _run_probe(model, configuration)
    reason = (done.stderr.strip().splitlines() or ["the probe gave no reason"])[-1][:2000]
    if done.returncode not in (0, 1):  # Killed, so it may work another time.
        raise CannotAnswer(f"Tracing {model} ended with status {done.returncode}: {reason}", field)
    store_trace(model, configuration, None if done.returncode else done.stdout, reason)


def store_trace(
    model: ServedModel, configuration: Configuration, output: str | None, reason: str = ""
) -> None:
    """Store the trace that the probe printed or, without one, the engine's reason for refusing."""
    wanted, field = _describe(configuration)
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


def trace_options(
    tensor_parallel_size: int, dtype: str, enforce_eager: bool, engine: str = VLLM.name
) -> list[str]:
    options = [f"--tensor-parallel-size={tensor_parallel_size}", f"--dtype={dtype}"]
    options += [] if engine == VLLM.name else [f"--engine={engine}"]
    return [*options, "--enforce-eager"] if enforce_eager else options


def _run_probe(model: ServedModel, configuration: Configuration) -> subprocess.CompletedProcess:
    engine, size = configuration.engine, configuration.tensor_parallel_size
    options = trace_options(size, configuration.dtype, configuration.enforce_eager, engine)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(model.config))
        try:
            return _run([*probe_for(engine), "trace", str(path), *options])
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
