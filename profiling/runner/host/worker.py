"""The Celery worker of a GPU host. It runs one order at a time on each GPU."""

import logging
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from django.core.files import locks
from django.core.management import CommandError
from pydantic import ValidationError

from profiling.costs.formats import digest
from profiling.probe.provenance import host_cpu
from profiling.runner import broker, messages
from profiling.runner.host import machine
from profiling.runner.host.execution import Execution
from profiling.runner.host.outbox import Outbox
from profiling.runner.messages import Device, Heartbeat, Order

WATCH_S = 10.0

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self.name, self.say = name, say
        self.devices = {device.uuid: device for device in machine.devices()}
        self.id = digest([socket.gethostname(), name, sorted(self.devices)])[:32]
        self.about = Heartbeat(
            host=self.id,
            session=uuid.uuid4().hex,
            name=name,
            cpu=host_cpu()[:200] or "unknown",
            engines=machine.engines(),
            backends=machine.backends(),
            gpus=[],
        )
        self.executions: dict[str, tuple[Execution, threading.Thread]] = {}  # By GPU.
        self.seen: set[uuid.UUID] = set()
        self.app = broker.celery_app()
        self.outbox = Outbox(self.app, self.heartbeat)

    def heartbeat(self) -> Heartbeat:
        gpus = [device.model_copy() for device in self.devices.values()]
        return self.about.model_copy(update={"gpus": gpus})

    def run(self) -> None:
        """Take orders until SIGINT or SIGTERM."""
        with ExitStack() as stack:
            for device in self.devices.values():
                claim = stack.enter_context(self.lock_path(device, "worker").open("a"))
                if not locks.lock(claim, locks.LOCK_EX | locks.LOCK_NB):
                    raise CommandError(f"Another worker here already has the {device.name}.")
            self.app.task(self.start, name=messages.START_TASK, shared=False, typing=False)
            self.app.task(self.stop, name=messages.STOP_TASK, shared=False, typing=False)
            threading.Thread(target=self.watch, name="watch", daemon=True).start()
            self.outbox.thread.start()
            stack.callback(self.outbox.close)
            stack.callback(self.stop_all)
            # Both tasks return at once, so a stop never waits behind the work that it stops.
            broker.consume(self.app, broker.orders_queue(self.id))

    def lock_path(self, device: Device, purpose: str) -> Path:
        name = self.id if device.name == "CPU" else digest(device.uuid)[:32]
        return Path(tempfile.gettempdir(), f"dooly-{purpose}-{name}.lock")

    def start(self, text: str) -> None:
        try:
            order = Order.model_validate_json(text)
        except ValidationError as error:
            logger.warning("Dropped an order. Is the server's version another? %.500s", error)
            return
        device = self.devices.get(order.gpu)
        is_new = order.session == self.about.session and order.assignment not in self.seen
        if not is_new or device is None or device.assignment:
            return  # The server takes back an assignment that no heartbeat shows.
        self.seen.add(order.assignment)
        device.assignment = order.assignment
        lock, every = self.lock_path(device, "timing"), list(self.devices.values())
        execution = Execution(order, device, lock, self.outbox.put, every)
        thread = threading.Thread(target=self.execute, args=(execution,), daemon=True)
        self.executions[device.uuid] = execution, thread
        thread.start()

    def execute(self, execution: Execution) -> None:
        device, plan = execution.device, execution.order.plan or {}
        work = f"Signatures to measure: {len(plan.get('tasks', []))}" if plan else "Tracing a model"
        self.say(f"{device.name}: {work}.")
        try:
            ended = execution.run()
            if not execution.stopped:
                self.outbox.put(ended)
            outcome = f"Ended with status {ended.status}"
            self.say(f"{device.name}: {'Stopped' if execution.stopped else outcome}.")
        finally:
            device.assignment = None
            self.outbox.wake.set()

    def stop(self, assignment: str) -> None:
        for execution, _ in self.executions.values():
            if str(execution.order.assignment) == assignment and not execution.stopped:
                threading.Thread(target=execution.stop, daemon=True).start()

    def stop_all(self) -> None:
        for execution, thread in self.executions.values():
            execution.stop()
            thread.join(10)

    def watch(self) -> None:
        """Look for other users of the GPUs, but never while anything here is being timed."""
        while True:
            for device in self.devices.values():
                if any(each.assignment for each in self.devices.values()):
                    break
                warning = machine.other_use(device)
                if device.assignment:  # It may have seen the probe.
                    break
                if warning and not device.warning:
                    self.say(f"{device.name}: {warning} Nothing is measured until it is free.")
                device.warning = warning
            time.sleep(WATCH_S)
