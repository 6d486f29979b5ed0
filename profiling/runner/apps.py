from django.apps import AppConfig
from django.db.models.signals import post_migrate


class RunnerConfig(AppConfig):
    name = "profiling.runner"
    verbose_name = "Profiling"

    def ready(self) -> None:
        from profiling.runner.groups import create_groups

        post_migrate.connect(create_groups, sender=self)
