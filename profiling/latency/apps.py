from django.apps import AppConfig
from django.conf import settings

from profiling.costs import stores
from profiling.probe import engines


class LatencyConfig(AppConfig):
    name = "profiling.latency"
    verbose_name = "Latency database"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from profiling.latency.database import Database  # Models cannot be imported sooner.

        stores.set_default(Database())
        engines.environments = settings.DOOLY_HOME / "engines"
