"""Records workloads on vLLM."""

from pathlib import Path

from profiling.probe import Json, text_only
from profiling.probe.serving import recording
from profiling.probe.serving.session import Session


def record(spec: Json, out: Path) -> None:
    def start(folder: str) -> Session:
        from profiling.probe.engines.vllm import session

        fixed = {"skip_tokenizer_init": True, "load_format": "dummy"}
        chosen = {**spec["engine_args"], "attention_backend": spec["attention_backend"]}
        engine = session.Session(folder, chosen | fixed | text_only.engine_args(spec["config"]))
        if chosen.get("load_format") == "auto":
            engine.call("fill_fp8_weights")
        return engine

    recording.record(spec, out, start)
