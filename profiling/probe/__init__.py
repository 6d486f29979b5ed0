"""Traces models and times their operations. Runs on a GPU host, without Django."""

from typing import Any

Json = dict[str, Any]
