"""Waitress, made to refuse a request in the API's own shape."""

import json
import socket
from contextlib import suppress
from typing import Any

import waitress
from django.conf import settings
from waitress.channel import HTTPChannel
from waitress.task import ErrorTask

from dooly_web.errors import describe


def too_large(content_type: str) -> str:
    if content_type.lower().startswith("multipart/"):
        return (
            f"The upload is over {settings.MAX_REQUEST_BYTES / 2**20:,.0f} MiB. Compress the file, "
            "or load it on the server with `dooly import`."
        )
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE / 2**20
    return f"The request is over {limit:,.0f} MiB. Upload its workload as a file."


class _Refusal(ErrorTask):
    """The answer to a request that does not reach Django."""

    def execute(self) -> None:
        error, message = self.request.error, f"{self.request.error.reason}."
        if error.code == 413:
            message = too_large(self.request.headers.get("CONTENT_TYPE", ""))
        body = json.dumps(describe(message)).encode()
        self.status = f"{error.code} {error.reason}"
        self.response_headers.append(("Content-Type", "application/json"))
        self.set_close_on_finish()
        self.content_length = len(body)
        self.channel.has_refused = True
        self.write(body)


class _Channel(HTTPChannel):
    """Most clients read only once they have sent everything, and closing on them loses the answer.

    So after a refusal it drops what comes, until the client closes or falls idle.
    """

    error_task_class = _Refusal
    has_refused = is_draining = False

    def send_continue(self) -> None:
        if not self.request.error:  # Waitress would ask for a body that it has already refused.
            super().send_continue()

    def received(self, data: bytes) -> bool:
        return not self.is_draining and super().received(data)

    def handle_close(self) -> None:
        if self.has_refused and not self.is_draining:
            self.is_draining, self.will_close = True, False
            with suppress(OSError):
                return self.socket.shutdown(socket.SHUT_WR)
        super().handle_close()


def create_server(application: Any, listener: socket.socket) -> Any:
    server: Any = waitress.create_server(
        application,
        sockets=[listener],
        threads=8,
        clear_untrusted_proxy_headers=False,  # The settings say which of them to believe.
        max_request_body_size=settings.MAX_REQUEST_BYTES + 1,  # The least that it refuses.
        recv_bytes=2**18,
    )
    server.channel_class = _Channel
    return server
