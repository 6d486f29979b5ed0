"""A request that is too large, sent to the real server."""

import json
import socket
from http.client import HTTPConnection, HTTPResponse

import pytest
from django.conf import settings
from playwright.sync_api import expect

from simulation.api import answers

LIMIT = settings.MAX_REQUEST_BYTES
FORM, JSON = "multipart/form-data; boundary=b", "application/json"
MIB = bytes(2**20)


def refusal(response):
    assert response.headers["Content-Type"] == JSON
    return response.status, answers.Error.model_validate(json.load(response)).detail


def answer_to_headers(server, text):
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(text.encode())
        response = HTTPResponse(connection)
        response.begin()
        return refusal(response)


@pytest.mark.parametrize("more", ["", "Expect: 100-continue\r\n"])
@pytest.mark.parametrize(
    ("path", "kind", "cause"),
    [
        ("/api/v1/workloads/", FORM, "The upload is over 512 MiB"),
        ("/workloads/", FORM, "The upload is over 512 MiB"),
        ("/api/v1/simulations/", JSON, "The request is over 256 MiB"),
    ],
)
def test_it_is_refused_before_its_body_is_sent(server, path, kind, cause, more):
    headers = f"Host: localhost\r\nContent-Type: {kind}\r\nContent-Length: {LIMIT + 1}\r\n{more}"
    status, detail = answer_to_headers(server, f"POST {path} HTTP/1.1\r\n{headers}\r\n")
    assert status == 413 and detail.startswith(cause)


@pytest.mark.parametrize("length", [{"Content-Length": str(LIMIT + 2**24)}, {}])
def test_a_client_that_sends_everything_first_gets_the_answer_too(server, length):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    body = (MIB for _ in range(LIMIT // len(MIB) + 16))
    connection.request("POST", "/api/v1/workloads/", body, {"Content-Type": FORM, **length})
    assert refusal(connection.getresponse())[0] == 413
    assert server.call("/healthz")[0] == 200


def test_what_else_waitress_refuses_has_the_one_shape(server):
    long = f"GET /api/v1/gpus/ HTTP/1.1\r\nHost: localhost\r\nX-Long: {'a' * 300_000}\r\n\r\n"
    assert answer_to_headers(server, long)[0] == 431
    assert answer_to_headers(server, "POST / HTTP/1.1\r\nContent-Length: x\r\n\r\n")[0] == 400


def test_the_pages_show_the_error(page, tmp_path):
    with open(tmp_path / "large.csv", "wb") as file:
        file.truncate(LIMIT + 1)
    page.goto("/workloads/")
    page.locator("#upload [name=file]").set_input_files(file.name)
    page.locator("#upload button.primary").click()
    expect(page.locator("#answer")).to_contain_text("The upload is over 512 MiB")
    page.goto("/")
    page.locator("#file").set_input_files(file.name)
    expect(page.locator("#upload-problem")).to_contain_text("The upload is over 512 MiB")
    assert all("413" in line for line in page.errors)
    page.errors.clear()
