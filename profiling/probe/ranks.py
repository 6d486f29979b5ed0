"""Measures the collectives of one world size, in a process for each rank.

A rank that fails leaves the others waiting for ever, so the worker only watches over them. It ends
them all, gives up that one signature, and starts new ones for the rest.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from profiling.probe import Json
from profiling.probe.engines import Adapter
from profiling.probe.errors import ProbeError, describe_error
from profiling.probe.results import failed, measured
from profiling.probe.turns import Turns

PATIENCE_S = 900.0  # for the ranks to connect, and then for each signature
_POLL_S = 0.2
# The ranks share one machine, so nothing of theirs needs to listen beyond it.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def check_gpus(world_size: int) -> None:
    """With no GPU at all the plan is for the CPU, where a rank is only a process."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else None
    if count is not None and count < world_size:
        raise ProbeError(f"it takes {world_size} GPUs, and this machine shows {count}")
    names = {torch.cuda.get_device_name(rank) for rank in range(world_size if count else 0)}
    if len(names) > 1:
        raise ProbeError(
            f"the first {world_size} GPUs differ ({', '.join(sorted(names))}): "
            "choose like ones with CUDA_VISIBLE_DEVICES"
        )


def _publish(path: Path, data: Any) -> None:
    """The file is whole as soon as it has its name."""
    scratch = path.with_suffix(f".{os.getpid()}")
    scratch.write_text(json.dumps(data))
    scratch.replace(path)


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


class _Group:
    """Running ranks. They report by files in a folder: `connected`, each task's number, `error`."""

    def __init__(self, share: Json, world_size: int, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _publish(self.folder / "share", share)
        self.processes = []
        for rank in range(world_size):
            command = [sys.executable, "-m", __name__, str(self.folder), str(rank), str(world_size)]
            process = stack.enter_context(subprocess.Popen(command, env=_LOOPBACK | os.environ))
            stack.callback(process.kill)
            self.processes.append(process)

    def wait_for(self, name: str) -> Any:
        report, error = self.folder / name, self.folder / "error"
        deadline = time.monotonic() + PATIENCE_S
        while True:
            statuses = [process.poll() for process in self.processes]
            if report.exists():
                return _read(report)
            for rank, status in enumerate(statuses):
                if status is not None and status < 0:
                    raise ProbeError(f"rank {rank} was killed by signal {-status}")
            if any(statuses) or None not in statuses:
                raise ProbeError(_read(error) if error.exists() else "a rank's process died")
            if time.monotonic() > deadline:
                raise ProbeError(f"the ranks did not answer for {PATIENCE_S:.0f} s")
            time.sleep(_POLL_S)


def measure(share: Json, turns: Turns) -> Iterator[Json]:
    """A line for each task. The lock is held throughout, since there is nothing to compile."""
    tasks = list(share["tasks"])
    turns.end_warm_up()
    with turns.alone():
        while tasks:
            with ExitStack() as stack:
                try:
                    world_size = tasks[0]["signature"]["dims"]["world_size"]
                    check_gpus(world_size)
                    group = _Group({**share, "tasks": tasks}, world_size, stack)
                    group.wait_for("connected")
                except Exception as error:
                    yield from (failed(task, describe_error(error)) for task in tasks)
                    return
                try:
                    for number in range(len(tasks)):
                        yield group.wait_for(str(number))
                        del tasks[0]
                except ProbeError as error:
                    yield failed(tasks.pop(0), str(error))


def _play(folder: Path, rank: int, world_size: int) -> None:
    import torch.distributed as dist

    from profiling.probe.sweeps.collective_bench import CollectiveBench

    def report(name: object, data: Any) -> None:
        dist.barrier(group.cpu_group)  # No rank has failed so far.
        if rank == 0:
            _publish(folder / str(name), data)
        dist.barrier(group.cpu_group)  # None fails on the next task before this one is reported.

    share = _read(folder / "share")
    group = Adapter(share["engine"]).communicator(rank, world_size, (folder / "store").as_uri())
    report("connected", True)
    benches = []
    for number, task in enumerate(share["tasks"]):
        benches.append(bench := CollectiveBench(task, group))
        kernels, start = bench.warm_up(), time.monotonic()
        sweep = bench.sweep()
        report(number, measured(task, sweep, time.monotonic() - start, kernels))


def main(folder: str, rank: str, world_size: str) -> None:
    status = 0
    try:
        _play(Path(folder), int(rank), int(world_size))
    except Exception as error:
        traceback.print_exception(error)
        status = 1
        if not (first := Path(folder, "error")).exists():  # The others fail because of the first.
            _publish(first, describe_error(error))
    sys.stderr.flush()
    os._exit(status)  # A communicator's destructor may wait for ranks that have gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
