"""What is installed beside each engine, which may have a Python of its own."""

import json
import subprocess
import sys
from functools import cache

from profiling.probe.engines import python_of


def installed_version(engine: str) -> str:
    """Empty if this machine lacks the engine."""
    return package_versions(engine, engine).get(engine, "")


def package_versions(engine: str, *packages: str) -> dict[str, str]:
    """Of those among `packages` that the engine's environment has."""
    python = python_of(engine) or sys.executable
    return _package_versions(python, packages)


@cache
def _package_versions(python: str, packages: tuple[str, ...]) -> dict[str, str]:
    script = (
        "import importlib.metadata as m, json, sys;"
        "print(json.dumps({p: d.version for p in sys.argv[1:] for d in m.distributions(name=p)}))"
    )
    try:
        found = json.loads(subprocess.check_output([python, "-c", script, *packages], timeout=60))
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {name: version.split("+")[0] for name, version in found.items()}
