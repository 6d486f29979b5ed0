from django.apps import AppConfig

from profiling.costs import stores


class LatencyConfig(AppConfig):
    name = "profiling.latency"
    verbose_name = "Latency database"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from profiling.latency.database import Database  # Models cannot be imported sooner.

        stores.set_default(Database())
