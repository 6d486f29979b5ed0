"""Reads and checks the JSON files of a checkpoint, from a folder or the Hub. It needs no Django.

Only these files are ever read, and nothing that they name is run.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from profiling.costs import formats, quantization
from profiling.costs.errors import BadData
from profiling.latency import hub

Json = dict[str, Any]
Files = dict[str, Json]  # By name, without ".json".
Number = Annotated[float, Field(strict=True)]

MAX_BYTES = 2**20
MAX_LAYERS = 1000


def _check_config(config: Any) -> Json:
    """Refuse what is plainly no model. The engine reads the rest, with its own defaults."""
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadData('A config.json is a JSON object with a "model_type".')
    part = config.get("text_config") or config
    if not isinstance(part, dict):
        raise BadData('"text_config" must be an object.')
    for key in ("num_hidden_layers", "n_layer"):
        layers = part.get(key, 1)
        if type(layers) is not int or not 1 <= layers <= MAX_LAYERS:
            raise BadData(f'"{key}" must be a whole number from 1 to {MAX_LAYERS}.')
    return config


class _Sampling(formats.Record):
    """What both engines take from a generation_config.json, within the bounds that they accept.

    Neither reads `do_sample`.
    """

    temperature: Number = Field(default=1, ge=0)
    top_p: Number = Field(default=1, gt=0, le=1)
    top_k: Number = Field(default=0, ge=-1, lt=2**31, multiple_of=1)
    min_p: Number = Field(default=0, ge=0, le=1)
    repetition_penalty: Number = Field(default=1, gt=0)


def _check_generation_config(given: Any) -> Json:
    """Without its nulls, which the engines pass over."""
    if not isinstance(given, dict):
        raise BadData("A generation_config.json is a JSON object.")
    kept = {key: value for key, value in given.items() if value is not None}
    taken = formats.parse(_Sampling, kept)
    return kept | ({"top_k": int(taken.top_k)} if "top_k" in kept else {})


_CHECKS: Mapping[str, Callable[[Any], Json]] = {
    "config": _check_config,
    "hf_quant_config": quantization.check_file,
    "generation_config": _check_generation_config,
}
KINDS = tuple(_CHECKS)


def check(kind: str, given: Any) -> Json:
    """The content of that file, fit to be stored."""
    try:
        text = json.dumps(given)
    except RecursionError:
        raise BadData(f"The {kind} is nested too deeply.") from None
    _check_size(kind, len(text))
    if r"\u0000" in text:
        raise BadData(f"The {kind} holds a NUL character.")

    def finite(constant: str) -> float:
        if constant == "NaN":
            raise BadData(f"The {kind} holds NaN.")
        return -3.4e38 if constant.startswith("-") else 3.4e38

    # Real configs hold Infinity, which no database takes as JSON. The largest float acts alike.
    return _CHECKS[kind](json.loads(text, parse_constant=finite))


def _check_size(kind: str, size: int) -> None:
    if size > MAX_BYTES:
        raise BadData(f"The {kind}.json may hold at most {MAX_BYTES:,} bytes.")


def _parse(kind: str, data: bytes) -> Any:
    _check_size(kind, len(data))
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadData(f"The {kind} is not valid JSON: {error}") from None


def read_file(kind: str, path: Path) -> Json:
    try:
        with path.open("rb") as file:
            return check(kind, _parse(kind, file.read(MAX_BYTES + 1)))
    except OSError as error:
        raise BadData(f"{path}: {error.strerror}") from None
    except BadData as error:
        raise BadData(f"{path}: {error}") from None


def read(path: Path) -> Files:
    """A config and the files beside it, whose names begin as its own does: a_config.json has
    a_generation_config.json.
    """
    files = {"config": read_file("config", path)}
    for kind in KINDS[1:] if path.name.endswith("config.json") else ():
        beside = path.with_name(f"{path.name.removesuffix('config.json')}{kind}.json")
        if beside.exists() or beside.is_symlink():  # A broken link is an error, not an absence.
            files[kind] = read_file(kind, beside)
    return files


def fetch(name: str, given: Files) -> Files:
    """Those given, and the Hub's for the rest."""
    files = dict(given)
    for kind in KINDS:
        is_needless = kind == "hf_quant_config" and files["config"].get("quantization_config")
        if kind in files or is_needless:
            continue
        if (data := hub.fetch(name, f"{kind}.json")) is None:
            if kind == "config":
                raise BadData(f"{name} is on the Hub, but has no config.json.")
            continue
        try:
            content = _parse(kind, data)
            says_nothing = isinstance(content, dict) and not quantization.names_a_method(content)
            if not (kind == "hf_quant_config" and says_nothing):
                files[kind] = check(kind, content)
        except BadData as error:
            raise BadData(f"The Hub's {kind}.json for {name}: {error}") from None
    return files
