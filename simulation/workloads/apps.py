from django.apps import AppConfig

from simulation.traffic import uploads


class WorkloadsConfig(AppConfig):
    name = "simulation.workloads"

    def ready(self) -> None:
        from simulation.workloads.models import Upload  # Models cannot be imported sooner.

        uploads.set_finder(lambda key: Upload.objects.filter(pk=key).first())
