"""`dooly install-engine`"""

from argparse import ArgumentParser
from typing import Any

from dooly_web.command import DatabaseCommand
from profiling.costs.engines import ENGINES
from profiling.latency import installing, tasks
from profiling.latency.environments import installed_version
from profiling.probe import engines


class Command(DatabaseCommand):
    help = "Install an engine into an environment of its own, to trace new models with. No GPU."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("engine", choices=ENGINES)

    def handle(self, *, engine: str, **_: Any) -> None:
        title = ENGINES[engine].title
        if not engines.is_offered(engine):
            self.say(f"Installing {title} into {engines.own_environment(engine)}: about 10 GB.")
            installing.install(ENGINES[engine], self.say)
        self.say(f"{title} {installed_version(engine)} is installed.")
        for model in tasks.reopen_untraced():
            self.say(f"Tracing {model}")
            tasks.trace_model(model.pk)
            model.refresh_from_db()
            self.say(f"  {model.error or 'Traced.'}")
