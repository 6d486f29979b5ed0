"""The `dooly` command: the management commands of Dooly's own apps."""

import os
import sys
from importlib.metadata import version

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import get_commands, load_command_class

OWN_PACKAGES = ("dooly_web", "profiling", "simulation")
USER_COMMANDS = ("changepassword", "createsuperuser")


def main() -> int:
    """Exit with 0 on success, 1 on a refusal or failure, 2 on wrong usage, 3 on a missed SLO."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(version("dooly-sim"))
        return 0
    os.environ["DJANGO_SETTINGS_MODULE"] = "dooly_web.settings"
    try:
        django.setup()
    except ImproperlyConfigured as error:
        print(f"dooly: {error}", file=sys.stderr)
        return 1

    apps = {
        command: app
        for command, app in sorted(get_commands().items())
        if app.startswith(OWN_PACKAGES) or command in USER_COMMANDS
    }
    if name in ("-h", "--help", "help"):
        print(usage(apps))
        return 0
    if name not in apps:
        print(f"dooly: unknown command {name!r}\n\n{usage(apps)}", file=sys.stderr)
        return 2
    try:
        if name in USER_COMMANDS:
            from dooly_web.command import prepare_database

            prepare_database()
        load_command_class(apps[name], name).run_from_argv(["dooly", name, *arguments])
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, `head` perhaps, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def usage(apps: dict[str, str]) -> str:
    lines = [
        f"  {name:<17}{load_command_class(app, name).help.partition(chr(10))[0]}"
        for name, app in apps.items()
    ]
    return "\n".join(["usage: dooly COMMAND [--help]", "", *lines])
