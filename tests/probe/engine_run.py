"""Runs vLLM's real front end and scheduler over an idle worker, and writes what the probe saw."""

import json
import sys
from pathlib import Path

from profiling.probe.engines.vllm import environment
from profiling.probe.tracing.engine_operations import engine_operations
from tests.probe.configs import TINY

REQUEST = {"input_tokens": 100, "output_tokens": 3, "prefix_id": 1, "prefix_tokens": 64}


def main(folder):
    environment.prepare()
    from profiling.probe.engines.vllm import host_bench
    from profiling.probe.serving import recording

    chosen = {"enforce_eager": False, "dtype": "bfloat16"}
    facts = {"model_runner": "v2", "num_layers": 2, "vocab_size": 8, "kv_layers": []}
    operations = engine_operations(chosen | facts, [])
    limits = {"context": 2048, "requests": 64}
    tasks = [
        {**entry, "recipe": {**entry["recipe"], "engine_args": chosen}, "limits": limits}
        for entry in operations
        if entry["signature"]["axis"] == "host"
    ]
    [sample] = (task for task in tasks if task["stage"] == "sample")
    signature = {**sample["signature"], "attrs": {"sampling": "temperature+top_p"}}
    tasks.append({**sample, "stage": "sample with top_p", "signature": signature})
    with host_bench.running(tasks, TINY, worker_cls="tests.probe.idle_worker.IdleWorker") as bench:
        sweeps = {task["stage"]: vars(s) for task, s in zip(tasks, bench.sweeps(), strict=True)}
        (folder / "sweeps.json").write_text(json.dumps(sweeps))
        runs = {"in turn": {"concurrency": 1, "requests": [REQUEST] * 2}}
        spec = {"model": "tiny", "attention_backend": "FLASH_ATTN", "engine_args": {}, "runs": runs}
        recording.serve_all(spec, bench.session, folder / "recording.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
