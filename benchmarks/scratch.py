"""A database for one benchmark."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import django


@contextmanager
def scratch_database() -> Iterator[None]:
    """Sets Django up on an empty home, so that only the shipped data counts."""
    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith(("DOOLY_", "DATABASE_URL"))]:
            del os.environ[name]
        os.environ.update(DOOLY_HOME=home, DJANGO_SETTINGS_MODULE="dooly_web.settings")
        django.setup()
        from dooly_web.command import prepare_database

        prepare_database()
        yield
