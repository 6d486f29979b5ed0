"""Starts vLLM for a recording."""

from profiling.probe import Json, text_only
from profiling.probe.engines.vllm.session import Session


def start(folder: str, config: Json, engine_args: Json) -> Session:
    fixed = {"load_format": "dummy", **text_only.engine_args(config)}
    session = Session(folder, engine_args | fixed)
    if engine_args.get("load_format") == "auto":
        session.call("fill_fp8_weights")
    return session
