"""Whether a default search's safe choice holds, and how many replicas it wastes.

    python -m benchmarks.verdicts [--rates 20 200 500] [--preset chat] [--model NAME]

Each choice is checked by plain simulations of every replica, on other seeds. It exits with 1 if a
choice does not hold, or has over 15% more replicas than the fewest that do, and more than one more.
"""

import argparse
import sys
import time
from typing import Any

from benchmarks.scratch import scratch_database
from simulation.config import Config
from simulation.deployment import resolve
from simulation.planning.spec import SelectionSpec
from simulation.predict import predict_deployment
from simulation.traffic.spec import WorkloadSpec

REQUESTS, SEEDS = 60_000, (1, 2, 3)
MOST_WASTE = 1.15


def holds(config: dict[str, Any], traffic: dict[str, Any], limit_ms: float) -> bool:
    deployment = resolve(Config.model_validate(config))
    for seed in SEEDS:
        batch = traffic | {"num_requests": REQUESTS, "seed": seed}
        requests = WorkloadSpec.model_validate({"synthetic": batch}).build()
        metrics = predict_deployment(deployment, requests, with_band=False).metrics
        if metrics["overloaded"] or metrics["ttft_ms"]["p99"] > limit_ms:
            return False
    return True


def check(space: dict[str, Any], traffic: dict[str, Any], limit_ms: float) -> bool:
    from simulation.selecting.models import Selection

    body = {
        "space": space,
        "workload": {"synthetic": traffic},
        "slo": {"ttft_ms": {"p99": limit_ms}},
    }
    started = time.process_time()
    answer = Selection(spec=SelectionSpec.model_validate(body).as_json()).finish()["result"]
    title = f"{traffic['rate']:g} a second on {space.get('gpu', ['any GPU'])[0]}"
    title += f", {time.process_time() - started:.0f} s of CPU"
    if not (safe := answer["cheapest_safe"]):
        print(f"{title}: no safe choice.", flush=True)
        return False
    config = safe["config"]
    chosen = fewest = config["replicas"]
    is_sound = holds(config, traffic, limit_ms)
    while fewest > 1 and holds(config | {"replicas": fewest - 1}, traffic, limit_ms):
        fewest -= 1
    print(
        f"{title}: {chosen} x {config['gpu']}, TP {config['tensor_parallel_size']}, "
        f"{config['attention_backend']}, {safe['source']}, "
        + (f"holds. The fewest that do: {fewest}." if is_sound else "DOES NOT HOLD."),
        flush=True,
    )
    return is_sound and chosen <= max(MOST_WASTE * fewest, fewest + 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="meta-llama/Meta-Llama-3.1-8B")
    parser.add_argument("--preset", default="chat")
    parser.add_argument("--rates", type=float, nargs="+", default=[20, 200, 500])
    parser.add_argument("--ttft-ms", type=float, default=500, help="the bound on p99")
    options = parser.parse_args()
    with scratch_database():
        passed = [
            check({"model": [options.model], **gpu}, traffic, options.ttft_ms)
            for rate in options.rates
            for traffic in [{"preset": options.preset, "rate": rate}]
            for gpu in ({"gpu": ["H100-SXM"]}, {})
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
