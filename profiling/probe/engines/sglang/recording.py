"""Records workloads on SGLang."""

from pathlib import Path

from profiling.probe import Json
from profiling.probe.engines.sglang.kernels import compile_ahead
from profiling.probe.serving import recording
from profiling.probe.serving.session import Session


def record(spec: Json, out: Path) -> None:
    def start(folder: str) -> Session:
        compile_ahead(spec["config"])
        from profiling.probe.engines.sglang import session

        chosen = {**spec["engine_args"], "attention_backend": spec["attention_backend"]}
        return session.Session(folder, {**chosen, "skip_tokenizer_init": True})

    recording.record(spec, out, start)
