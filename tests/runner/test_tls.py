"""Every connection to a `rediss://` broker verifies its certificate and its name."""

import subprocess
from contextlib import ExitStack

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from kombu import pools
from kombu.exceptions import OperationalError

from dooly_web.home import broker_url
from profiling.runner import broker
from profiling.runner.coordinator import Coordinator
from simulation.selecting.sharing import QUEUE, TASK
from simulation.selecting.worker import worker_app
from tests.services import Redis, free_port, program

NAMES = {"right": "IP:127.0.0.1", "misnamed": "DNS:redis.example"}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """Its certificate's file, and the URL of a Redis for each certificate that it has signed."""
    folder = tmp_path_factory.mktemp("tls")

    def certify(name, *words):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = [program("openssl"), "req", "-x509", *key, *files, *words]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    certify("ca", "-addext", "keyUsage=critical,keyCertSign")
    urls = {}
    with ExitStack() as stack:
        for name, subject in NAMES.items():
            leaf = ["-addext", f"subjectAltName={subject}", "-addext", "basicConstraints=CA:FALSE"]
            certify(name, "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
            port = free_port()
            options = ["--tls-port", port, "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", folder / f"{name}.pem"]
            stack.enter_context(Redis(*options, "--tls-key-file", folder / f"{name}.key"))
            urls[name] = f"rediss://127.0.0.1:{port}/0"
        yield folder / "ca.pem", urls


@pytest.fixture
def use(authority, settings, monkeypatch):
    ca, urls = authority

    def use(name, trusted_by=None):
        query = f"?ssl_ca_certs={ca}" if trusted_by == "url" else ""
        if trusted_by == "system":
            monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        pools.reset()  # They hold connections that another test's trust let through.
        # redis-py shares one context between connections with the same options.
        monkeypatch.setattr(
            "redis.connection.get_shared_ssl_context", lambda build, *_: build(), raising=False
        )
        monkeypatch.setenv("CELERY_BROKER_URL", urls[name] + query)
        settings.HOST_BROKER_URL = broker_url()

    return use


def connect(connection):
    with connection:
        connection.ensure_connection(max_retries=0)
        return connection.default_channel.client.ping()


CONNECTIONS = {
    "reports": lambda: connect(Coordinator().app.connection_for_write()),
    "orders": lambda: connect(broker.celery_app().connection_for_read().clone()),
    "searches": lambda: connect(worker_app().connection_for_read()),
    "invitations": lambda: broker.celery_app().send_task(TASK, ["x"], queue=QUEUE),
}


@pytest.mark.parametrize("trusted_by", ["url", "system"])
@pytest.mark.parametrize("purpose", CONNECTIONS)
def test_a_trusted_certificate_with_the_right_name_is_accepted(use, purpose, trusted_by):
    use("right", trusted_by)
    assert CONNECTIONS[purpose]()


@pytest.mark.parametrize(
    ("name", "trusted_by", "cause"),
    [
        ("right", None, "unable to get local issuer"),
        ("misnamed", "url", "mismatch"),
        ("misnamed", "system", "mismatch"),
    ],
)
@pytest.mark.parametrize("purpose", CONNECTIONS)
def test_any_other_is_refused(use, purpose, name, trusted_by, cause):
    use(name, trusted_by)
    with pytest.raises(OperationalError, match=cause):
        CONNECTIONS[purpose]()


@pytest.mark.parametrize("command", ["worker", "search-worker"])
def test_a_worker_says_why_it_does_not_trust_the_broker(use, monkeypatch, command):
    monkeypatch.setattr("dooly_web.command.prepare_database", lambda: None)
    monkeypatch.setattr("profiling.runner.host.machine.devices", list)
    use("right")
    with pytest.raises(CommandError, match="Cannot reach the broker.*certificate verify failed"):
        call_command(command)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("ssl_cert_reqs=none", "always verified"),
        ("ssl_cert_reqs=CERT_NONE", "always verified"),
        ("ssl_cert_reqs=required&ssl_check_hostname=False", "always verified"),
        ("ssl_ca_certs=absent.pem", "Cannot read absent.pem"),
    ],
)
def test_a_url_that_would_not_verify_is_refused_without_its_password(monkeypatch, query, cause):
    monkeypatch.setenv("CELERY_BROKER_URL", f"rediss://:secret@127.0.0.1/0?{query}")
    with pytest.raises(ImproperlyConfigured, match=cause) as refusal:
        broker_url()
    assert "secret" not in str(refusal.value)
