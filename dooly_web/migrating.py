"""Brings the database's tables, permissions and groups up to date, wherever a kill left them."""

from typing import Any

from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor


class _Executor(MigrationExecutor):
    def apply_migration(self, *args: Any, **kwargs: Any) -> Any:
        """Django records a migration that makes an index only after it has committed it."""
        # SQLite can turn its checks off, as a migration needs, only outside a transaction.
        with connection.constraint_checks_disabled(), transaction.atomic():
            return super().apply_migration(*args, **kwargs)


def migrate() -> None:
    executor = _Executor(connection)
    newest = executor.loader.graph.leaf_nodes()
    if executor.migration_plan(newest):
        executor.migrate(newest, fake_initial=True)  # Tables may be there, but not on record.
    # Its receivers make the permissions and groups that are missing. With nothing to migrate too,
    # for the last start may have ended just before them.
    emit_post_migrate_signal(verbosity=0, interactive=False, db=connection.alias)
