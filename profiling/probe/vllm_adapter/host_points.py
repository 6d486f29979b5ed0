"""The earlier home of `profiling.probe.serving.host_points`."""

from profiling.probe.serving.host_points import (
    STEP_PHASES,
    Sample,
    delivery_samples,
    points,
    request_samples,
    shape,
    step_samples,
)

__all__ = [
    "STEP_PHASES",
    "Sample",
    "delivery_samples",
    "points",
    "request_samples",
    "shape",
    "step_samples",
]
