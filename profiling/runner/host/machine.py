"""What this machine has: its GPUs, who else is using them, its engines and its backends."""

import csv
import os
import shutil
import subprocess

from profiling.costs.engines import ENGINES
from profiling.latency.environments import installed_version, package_versions
from profiling.runner.messages import Device

MIB = 2**20
IDLE_MIB = 1024  # More than a driver or a desktop takes.


class DriverError(Exception):
    """nvidia-smi is installed, but failed."""


def _query(option: str) -> list[list[str]]:
    command = ["nvidia-smi", option, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(f"nvidia-smi failed: {error}") from None
    if done.returncode:
        raise DriverError(f"nvidia-smi failed: {(done.stdout + done.stderr).strip()[:300]}")
    return [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if row]


def _number(cell: str) -> int:
    return int(cell) if cell.isdecimal() else 0  # Some GPUs answer [N/A].


def devices() -> list[Device]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves or, with none, the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = None if visible is None else [name.strip() for name in visible.split(",")]
    rows = _query("--query-gpu=index,uuid,name,memory.total") if shutil.which("nvidia-smi") else []
    gpus = [
        Device(uuid=uuid, name=name, index=int(index), memory_bytes=_number(memory) * MIB)
        for index, uuid, name, memory in rows
        if wanted is None
        or index in wanted
        or any(each.startswith("GPU-") and uuid.startswith(each) for each in wanted)
    ]
    return gpus or [Device(uuid="CPU", name="CPU")]


def other_use(device: Device) -> str | None:
    """A warning if anything is using this GPU. Ask only while the probe is not."""
    if device.name == "CPU":
        return None
    try:
        processes = _query("--query-compute-apps=gpu_uuid,pid")
        memory = _query("--query-gpu=uuid,memory.used")
    except DriverError as error:
        return " ".join(str(error).split())[:200]
    pids = [row[1] for row in processes if row[0] == device.uuid]
    used = sum(_number(row[1]) for row in memory if row[0] == device.uuid)
    if not pids and used <= IDLE_MIB:  # A container sees others' memory, but not their processes.
        return None
    who = f"pid {', '.join(pids[:5])}; " if pids else ""
    return f"Another process is using the GPU ({who}{used:,} MiB)."


def engines() -> dict[str, str]:
    """Each engine's version, from its own environment."""
    return {name: version for name in ENGINES if (version := installed_version(name))}


def backends() -> list[str]:
    return [
        backend
        for name in engines()
        for backend, package in ENGINES[name].packages.items()
        if package in package_versions(name, *ENGINES[name].packages.values())
    ]
