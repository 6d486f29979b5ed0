"""The names that `profiling.probe.configs` had here."""

from profiling.probe.configs import (
    SMALL_VOCABULARY,
    Config,
    model_folder,
    narrow,
    narrow_cache_bytes,
    shallow,
    small_vocabulary,
)

__all__ = [
    "SMALL_VOCABULARY",
    "Config",
    "model_folder",
    "narrow",
    "narrow_cache_bytes",
    "shallow",
    "small_vocabulary",
]
