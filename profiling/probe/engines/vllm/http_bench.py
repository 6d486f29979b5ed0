"""vLLM's completions route, over a running engine."""

from typing import Any

from vllm.entrypoints.openai.api_server import build_app, init_app_state
from vllm.entrypoints.openai.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from profiling.probe.engines.vllm.session import Session
from profiling.probe.serving import http_bench


class HttpBench(http_bench.HttpBench):
    def __init__(self, session: Session) -> None:
        self.engine = session.engine
        super().__init__(session, self.engine.get_tokenizer())

    async def _app(self) -> Any:
        engine = self.engine
        words = [engine.model_config.model, "--served-model-name", "model"]
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
        args.model, tasks = engine.model_config.model, await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        await init_app_state(engine, app.state, args, tasks)
        return app
