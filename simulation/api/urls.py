"""The API's routes, under /api/v1/."""

from django.urls import path
from rest_framework.routers import SimpleRouter

from profiling.runner.api import HostViewSet
from simulation.api import jobs, views

router = SimpleRouter()
router.register("simulations", views.SimulationViewSet, basename="api-simulation")
router.register("comparisons", views.ComparisonViewSet, basename="api-comparison")
router.register("hosts", HostViewSet, basename="api-host")
router.register("jobs", jobs.JobViewSet, basename="api-job")

urlpatterns = [*router.urls, path("checks/", views.check, name="api-check")]
