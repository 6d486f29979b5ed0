"""SGLang's completions route, over a running engine."""

from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion

from profiling.probe import Json
from profiling.probe.engines.sglang.session import Session
from profiling.probe.serving import http_bench
from profiling.probe.serving.session import Served


class HttpBench(http_bench.HttpBench):
    parts_at = "made"  # Text goes through the detokenizer's process, and token ids do not.
    session: Session

    def __init__(self, session: Session) -> None:
        super().__init__(session, session.front_end.tokenizer)

    async def _app(self) -> Any:
        managers = self.session.front_end, self.session.engine.template_manager
        http_server.set_global_state(http_server._GlobalState(*managers, scheduler_info={}))
        http_server.app.state.openai_serving_completion = OpenAIServingCompletion(*managers)
        return http_server.app

    def _naming(self, index: int) -> Json:
        return {"rid": self.session.name(index)}

    def _serve(self, requests: list[Json], concurrency: int, stall_ms: float = 0.0) -> Served:
        self.session.as_text = True
        try:
            return super()._serve(requests, concurrency, stall_ms)
        finally:
            self.session.as_text = False
