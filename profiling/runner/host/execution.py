"""Carries out one order in a process of the probe, and reports what that writes."""

import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO

from profiling.costs.collectives import gpus_needed
from profiling.runner import probe_process
from profiling.runner.host import machine
from profiling.runner.messages import Device, Ended, Log, Order, Report, Result

NOT_STARTED = 127
LEAVING_S = 10.0
MOST_LOG_LINES = 2000
LONGEST_LOG_LINE = 2000


class Execution:
    def __init__(
        self,
        order: Order,
        device: Device,
        timing_lock: Path,
        report: Callable[[Report], None],
        neighbours: Sequence[Device] = (),
    ) -> None:
        """A plan with collectives takes as many of the host's other GPUs as they need."""
        needed = max(map(gpus_needed, (order.plan or {}).get("tasks", [])), default=1)
        alike = [each for each in neighbours if each.name == device.name and each is not device]
        self.devices = [device, *sorted(alike, key=lambda each: bool(each.warning))][:needed]
        self.order, self.device, self.timing_lock, self.report = order, device, timing_lock, report
        self.process: Popen[str] | None = None
        self.stopped = False
        self.last_log_line = ""
        self.run_id: str | None = None
        self.log_numbers = count(1)

    def run(self) -> Ended:
        measures = self.order.trace is None
        if measures and (warning := self.other_use()):
            return Ended(assignment=self.order.assignment, status=NOT_STARTED, warning=warning)
        try:
            status, output = self.run_probe()
        except OSError as error:
            status, output, self.last_log_line = NOT_STARTED, None, str(error)
        return Ended(
            assignment=self.order.assignment,
            status=status,
            reason=self.last_log_line,
            trace=output,
            warning=self.other_use() if measures else None,
            run=self.run_id,
        )

    def other_use(self) -> str | None:
        """A probe's own processes can take a moment to leave the GPU, so it waits for that."""
        deadline = time.monotonic() + LEAVING_S
        while True:
            found = [machine.other_use(device) for device in self.devices]
            if not any(found) or self.stopped or time.monotonic() >= deadline:
                break
            time.sleep(1)
        for device, warning in zip(self.devices, found, strict=True):
            device.warning = warning
        return next(filter(None, found), None)

    def stop(self) -> None:
        self.stopped = True
        if self.process:
            probe_process.stop(self.process)

    def run_probe(self) -> tuple[int, str | None]:
        trace = self.order.trace
        # A trace sees no GPU, so that every machine makes the same one.
        indices = [str(each.index) for each in self.devices if each.index is not None]
        visible = "" if trace else ",".join(indices)
        env = {"DOOLY_GPU_LOCK": str(self.timing_lock), **os.environ}
        env |= {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        env.pop("CELERY_BROKER_URL", None)
        work = trace.model_dump() if trace else self.order.plan or {}
        # In a session of its own: Ctrl-C is for the worker, which then stops it.
        options = {"stderr": PIPE, "env": env, "start_new_session": True}
        with probe_process.started(work, bool(trace), **options) as process:
            self.process = process
            if self.stopped:
                process.terminate()
            assert process.stdout
            reader = threading.Thread(target=self.read_log, args=(process.stderr,), daemon=True)
            reader.start()
            output = process.stdout.read() if trace else None
            if not trace:
                self.read_results(process.stdout)
            reader.join()
        return process.returncode, output

    def read_results(self, lines: IO[str]) -> None:
        header = None
        for text in lines:
            try:
                line = json.loads(text)
            except ValueError:
                line = None
            if not isinstance(line, dict):
                self.log(f"Not a result: {text[:200]}")
            elif header is None:
                header, self.run_id = line, str(line.get("run"))[:200]
            else:
                self.report(Result(assignment=self.order.assignment, header=header, line=line))

    def read_log(self, lines: IO[str]) -> None:
        for line in lines:
            if line.strip():
                self.last_log_line = line.strip()[:LONGEST_LOG_LINE]
                self.log(self.last_log_line)

    def log(self, text: str) -> None:
        number = next(self.log_numbers)
        if number <= MOST_LOG_LINES:
            text = text if number < MOST_LOG_LINES else "The rest of this log is left out."
            self.report(Log(assignment=self.order.assignment, number=number, text=text))
