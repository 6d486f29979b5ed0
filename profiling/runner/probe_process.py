"""Runs the probe, a process of its own, so that a CUDA fault ends only that."""

import json
import subprocess
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from profiling.latency import tracing
from profiling.probe import engines


class ProbeStopped(Exception):
    """The probe ended before its plan did."""


@contextmanager
def started(work: Mapping[str, Any], is_trace: bool, **options: Any) -> Iterator[subprocess.Popen]:
    """The probe at work on a plan, or on the trace of a `config` with the other settings."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json" if is_trace else "plan.json")
        path.write_text(json.dumps(work["config"] if is_trace else work))
        if is_trace:
            command = tracing.trace_command(path, work)
        else:
            command = [*engines.probe_command(str(work.get("engine"))), "run", str(path)]
        options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, errors="replace", **options) as probe:
            try:
                yield probe
            except BaseException:
                stop(probe)
                raise


def run_plan(plan: Mapping[str, Any]) -> Generator[Any, None, None]:
    """Each result line, decoded, as it is written. Closing the iterator ends the probe."""
    with started(plan, is_trace=False) as probe:
        for line in probe.stdout or ():
            if line.strip() and line.endswith("\n"):  # A crash may tear the last.
                yield _decode(line)
    if probe.returncode:
        raise ProbeStopped(f"The probe ended with status {probe.returncode}.")


def _decode(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise ProbeStopped(f"The probe wrote a line that is not JSON: {line[:200]!r}") from None


def stop(probe: subprocess.Popen) -> None:
    probe.terminate()
    try:
        probe.wait(10)
    except subprocess.TimeoutExpired:
        probe.kill()
