"""The name that `profiling.probe.engine_operations` had here."""

from profiling.probe.engine_operations import engine_operations

__all__ = ["engine_operations"]
