"""Recordings of a made-up engine: the simulator, with costs that a test may change."""

import json
from dataclasses import replace
from pathlib import Path

from simulation.config import Config
from simulation.core.simulator import simulate
from simulation.deployment import resolve
from simulation.traffic.spec import WorkloadSpec

CONFIG = Config(model="acme/tiny", gpu="H100-SXM", front_end="engine")
LENGTHS = {
    "input_tokens": {"distribution": "uniform", "min": 20, "max": 3000},
    "output_tokens": {"distribution": "uniform", "min": 1, "max": 60},
}


def workload(num_requests=60, **pace):
    synthetic = {**LENGTHS, "num_requests": num_requests, **(pace or {"rate": 40})}
    return WorkloadSpec.model_validate({"synthetic": synthetic}).build()


def run_of(requests, config=CONFIG, change=lambda costs: {}):
    deployment = resolve(config)
    costs = deployment.step_costs()
    result = simulate(
        requests, deployment.settings, replace(costs, **change(costs)), log_steps=True
    )
    columns = {
        "input_tokens": result.input_tokens,
        "output_tokens": result.output_tokens,
        "arrival_s": result.arrival_s,
        "ttft_ms": result.ttft_from_sent_ms,
        "e2e_ms": (result.finish_s - result.sent_s) * 1e3,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    (log,) = result.step_logs
    return {
        "concurrency": requests.concurrency,
        "requests": [dict(zip(columns, row, strict=True)) for row in rows],
        "steps": [
            {
                "scheduled_s": float(step["scheduled_s"]),
                "done_s": float(step["done_s"]),
                "batch": log.batch(index).tolist(),
            }
            for index, step in enumerate(log.steps)
        ],
    }


def recording(runs=None, **changes):
    return {
        "model": CONFIG.model,
        "gpu": "NVIDIA H100 80GB HBM3",
        "engine": "vllm",
        "engine_version": resolve(CONFIG).config.engine_version,
        "attention_backend": "FLASH_ATTN",
        "sampling": "temperature",
        "runs": runs or {"chat": run_of(workload())},
        **changes,
    }


def write(document, name="made.json"):
    Path(name).write_text(json.dumps(document))
    return name
