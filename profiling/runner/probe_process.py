"""Runs a plan in the probe, a process of its own, so that a CUDA fault ends only that."""

import json
import subprocess
import tempfile
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import IO, Any

from profiling.probe import engines


class ProbeStopped(Exception):
    """The probe ended before its plan did."""


def run_plan(plan: Mapping[str, Any], log: IO[Any] | None = None) -> Generator[Any, None, None]:
    """Each result line, decoded, as it is written. Closing the iterator ends the probe.

    The probe's own messages go to `log`, or else to this process's stderr.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        path.write_text(json.dumps(plan))
        command = [*engines.probe_command(plan["engine"]), "run", str(path)]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as probe:
            assert probe.stdout is not None
            try:
                for line in probe.stdout:
                    if line.strip() and line.endswith(b"\n"):  # A crash may tear the last.
                        yield _decode(line)
            except BaseException:
                _end(probe)
                raise
        if probe.returncode:
            raise ProbeStopped(f"The probe ended with status {probe.returncode}.")


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise ProbeStopped(f"The probe wrote a line that is not JSON: {line[:200]!r}") from None


def _end(probe: subprocess.Popen) -> None:
    probe.terminate()
    try:
        probe.wait(10)
    except subprocess.TimeoutExpired:
        probe.kill()
