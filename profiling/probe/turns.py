"""Lets several processes compile at once, and time one at a time.

Most of a profile's time goes on imports and compilers, while the GPU idles. The lock is a file's,
so a process that dies gives it up.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """Starts out warming up. No process gets the GPU alone until all have ended that."""

    def __init__(self, path: str) -> None:
        self.file = open(path, "a")  # noqa: SIM115 (the lock lasts as long as the process)
        fcntl.flock(self.file, fcntl.LOCK_SH)

    def end_warm_up(self) -> None:
        fcntl.flock(self.file, fcntl.LOCK_UN)

    def wait_for_warm_up(self) -> None:
        with self.alone():
            pass

    @contextmanager
    def alone(self) -> Iterator[None]:
        fcntl.flock(self.file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.file, fcntl.LOCK_UN)
