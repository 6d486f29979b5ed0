import re
from collections.abc import Iterable, Mapping
from typing import Any

from django import template
from django.utils.html import escape
from django.utils.safestring import mark_safe

from profiling.costs import engines
from profiling.latency.models import Run, Trace

register = template.Library()

PREFIXES = {"Gi": 2**30, "T": 1e12}


@register.filter
def scaled(value: float, prefix: str) -> float:
    return value / PREFIXES[prefix]


@register.filter
def percentage(share: float, decimals: int) -> str:
    return f"{share:.{decimals}%}"


@register.filter
def figures(facts: Mapping[str, Any]) -> list[str]:
    """The plain numbers among a sweep's facts, those one level down included."""
    flat: dict[str, Any] = {}
    for name, value in facts.items():
        flat |= value if isinstance(value, dict) else {name: value}
    return [f"{name} {value:,}" for name, value in flat.items() if type(value) in (int, float)]


@register.filter
def with_code(text: str) -> str:
    """A message for the terminal, with what it has between backticks set as code."""
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)))


@register.filter
def engine_title(name: str, version: str = "") -> str:
    return engines.release(name, version)


@register.filter
def release(row: Run | Trace) -> str:
    return engines.release(row.engine, row.engine_version)


@register.filter
def releases(traces: Iterable[Trace]) -> str:
    return ", ".join(dict.fromkeys(map(release, traces)))
