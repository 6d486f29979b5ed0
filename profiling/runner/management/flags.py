"""The flags with which `dooly profile` and `dooly export` name configurations."""

from argparse import ArgumentTypeError, _ActionsContainer
from collections.abc import Mapping
from typing import Any

from profiling.costs.configuration import SETTINGS
from profiling.costs.engines import ENGINES, VLLM


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_engine(group: _ActionsContainer) -> None:
    group.add_argument("--engine", choices=ENGINES, help=f"default: {VLLM.name}")
    group.add_argument("--engine-version", metavar="VERSION", help="default: the one measured")


def add_settings(group: _ActionsContainer) -> None:
    for name, setting in SETTINGS.items():
        flag = "--" + name.replace("_", "-")
        if setting.default is False:
            group.add_argument(flag, action="store_const", const=[True])
        elif setting.choices:
            group.add_argument(flag, nargs="+", action="extend", choices=setting.choices)
        else:
            group.add_argument(flag, nargs="+", action="extend", type=count, metavar="N")


def given_settings(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: options[name] for name in SETTINGS if options[name]}
