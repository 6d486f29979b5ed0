"""Makes the databases that a kill leaves, starts on each, and prints what it then holds.

A kill keeps what was committed, so a copy that another connection takes stands for one.
`python -m tests.upgrade.killed_starts STRIDE` tries every STRIDEth; 1 takes a minute or two.
"""

import json
import os
import sqlite3
import sys
from contextlib import closing

import django
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from tests.upgrade import left_by


def content(database):
    tables = "SELECT name FROM sqlite_master WHERE name NOT LIKE 'sqlite_%'"
    grants = """SELECT g.name || ' ' || p.codename FROM auth_group g, auth_permission p,
        auth_group_permissions WHERE group_id = g.id AND permission_id = p.id"""
    queries = {
        "tables and indexes": tables,
        "migrations": "SELECT app || name FROM django_migrations",
        "permissions": "SELECT codename FROM auth_permission",
        "grants": grants,
    }
    return {name: sorted(row[0] for row in database.execute(sql)) for name, sql in queries.items()}


def open_database():
    return closing(sqlite3.connect(connection.settings_dict["NAME"]))


def copies_during(start):
    """Of each state that is committed."""
    copies, version = [], None
    with open_database() as watcher:

        def copy_if_changed(execute, *arguments):
            nonlocal version
            if version != (version := watcher.execute("PRAGMA data_version").fetchone()):
                watcher.backup(copy := sqlite3.connect(":memory:"))
                copies.append(copy)
            return execute(*arguments)

        with connection.execute_wrapper(copy_if_changed):
            start()
    return copies


def restore(copy):
    from django.contrib.contenttypes.models import ContentType

    connection.close()
    ContentType.objects.clear_cache()
    with open_database() as database:
        copy.backup(database)


def start_as_released():
    """What `manage.py migrate` did at 0d55fc3, with the migrations that it had."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(left_by("0d55fc3")["sql"])
        had = database.execute("SELECT app, name FROM django_migrations").fetchall()
    MigrationExecutor(connection).migrate(had)
    emit_post_migrate_signal(verbosity=0, interactive=False, db=connection.alias)


def main(stride):
    from dooly_web.migrating import migrate

    ours = copies_during(migrate)
    with open_database() as database:
        whole = content(database)
    restore(ours[0])
    released = copies_during(start_as_released)

    # Whatever the stride: each step in making the groups, and tables that are not on record.
    by_groups = {rows(c, "auth_group", "auth_group_permissions"): c for c in reversed(released)}
    by_groups[0, 0] = [c for c in released if rows(c, "auth_permission") == (0,)][-1]
    unrecorded = next(c for c in released if rows(c, "latency_gpu", absent=None) == (0,))
    tried = {*ours[::-stride], *released[::-stride], *by_groups.values(), unrecorded}
    differing = []
    for copy in tried:
        restore(copy)
        migrate()
        with open_database() as database:
            differing += [name for name, found in content(database).items() if found != whole[name]]
    print(json.dumps({"tried": len(tried), "differing": differing, "grants": whole["grants"]}))


def rows(database, *tables, absent=0):
    there = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    return tuple(
        database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        if table in there
        else absent
        for table in tables
    )


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "dooly_web.settings"
    django.setup()
    main(int(sys.argv[1]))
