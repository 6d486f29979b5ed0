"""What the environment says of an installation: the folder of its state, its key, its database."""

import os
import secrets
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import dj_database_url
from django.core.exceptions import ImproperlyConfigured
from platformdirs import user_data_dir

# In the query of a broker's URL.
VERIFYING = {"ssl_cert_reqs": ("required", "CERT_REQUIRED"), "ssl_check_hostname": ("true", "True")}
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def open_home() -> Path:
    """Return $DOOLY_HOME, created for its owner alone if it is new."""
    home = Path(os.environ.get("DOOLY_HOME") or user_data_dir("dooly")).expanduser().absolute()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot create DOOLY_HOME {home}: {error.strerror}.") from None
    if not os.access(home, os.W_OK):
        raise ImproperlyConfigured(f"Cannot write to DOOLY_HOME {home}.")
    return home


def secret_key(home: Path) -> str:
    """Return this installation's key, made at first use and readable by its owner alone."""
    path = home / "secret_key"
    if not path.exists():
        # Linking a finished file means that processes that start together agree on one key.
        with tempfile.NamedTemporaryFile("w", dir=home) as draft:
            draft.write(secrets.token_urlsafe(50))
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, path)
            except FileExistsError:
                return path.read_text().strip()
    return path.read_text().strip()


def switch(name: str) -> bool | None:
    """An environment variable that is 0, 1 or not set."""
    value = os.environ.get(name)
    if value not in (None, "", "0", "1"):
        raise ImproperlyConfigured(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1" if value else None


def whole_number(name: str, default: int, least: int) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal() or not least <= int(value) <= 10**6:
        raise ImproperlyConfigured(f"{name} must be a whole number, {least} or more: {value!r}.")
    return int(value)


def broker_url() -> str | None:
    """Redis if $CELERY_BROKER_URL is set, and else None, for a folder in the home folder."""
    url = os.environ.get("CELERY_BROKER_URL") or None
    if url and not url.startswith(("redis://", "rediss://")):
        raise ImproperlyConfigured("CELERY_BROKER_URL must start with redis:// or rediss://.")
    for key, value in parse_qsl((url or "").partition("?")[2]):
        if key in VERIFYING and value not in VERIFYING[key]:
            raise ImproperlyConfigured(
                f"CELERY_BROKER_URL has {key}={value}, but the broker's certificate is always "
                "verified. To trust a private authority, give ssl_ca_certs=FILE instead."
            )
        if key in TLS_FILES and not os.access(value, os.R_OK):
            raise ImproperlyConfigured(f"Cannot read {value}, the {key} of CELERY_BROKER_URL.")
    return url


def database(home: Path) -> dict[str, Any]:
    """PostgreSQL if $DATABASE_URL is set, and else SQLite in the home folder."""
    if url := os.environ.get("DATABASE_URL"):
        if not url.startswith(("postgres://", "postgresql://")):
            raise ImproperlyConfigured("DATABASE_URL must start with postgresql://, or be unset.")
        try:
            return dict(dj_database_url.parse(url, conn_max_age=600, conn_health_checks=True))
        except ValueError as error:
            raise ImproperlyConfigured(f"DATABASE_URL cannot be read: {error}") from None
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": home / "dooly.sqlite3",
        "CONN_MAX_AGE": None,
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
            # A transaction that starts as a reader fails at once if it later meets a writer.
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
        },
        # In memory, a test server's threads would share one connection.
        "TEST": {"NAME": home / "test.sqlite3"},
    }
