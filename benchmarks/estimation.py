"""What reuse saves, and how far estimates lie from measurements: python -m benchmarks.estimation

A step's time is the GPU's: every signature of the model, times its calls, without collectives.
"""

import os
from collections.abc import Iterator

import django
import numpy as np

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dooly_web.settings")
django.setup()

from dooly_web.command import prepare_database  # noqa: E402
from profiling.costs import snapshot  # noqa: E402
from profiling.costs.configuration import Configuration  # noqa: E402
from profiling.costs.coverage import Part, coverage_of  # noqa: E402
from profiling.costs.errors import CannotAnswer  # noqa: E402
from profiling.costs.regression import Floats  # noqa: E402
from profiling.costs.snapshot import Snapshot  # noqa: E402
from profiling.latency import suites  # noqa: E402
from profiling.latency.reuse import reuse_among, traced_configurations  # noqa: E402

# Rows of [cached tokens, new tokens, requests].
STEPS = {
    "decode 1": [[1024, 1, 1]],
    "decode 16": [[1024, 1, 16]],
    "decode 64": [[2048, 1, 64]],
    "decode 256": [[1024, 1, 256]],
    "prefill 512": [[0, 512, 1]],
    "prefill 2k": [[0, 2048, 1]],
    "prefill 8k": [[0, 2048, 4]],
    "mixed": [[1024, 1, 32], [1024, 992, 1]],
}
POINTS = [
    {
        "batch": batch,
        "mode": "full" if all(new == 1 for _, new, _ in batch) else "none",
        "tokens": sum(new * count for _, new, count in batch),
        "requests": sum(count for *_, count in batch),
    }
    for batch in STEPS.values()
]

Errors = dict[Configuration, Floats]  # Relative and signed, one for each step.


def gpu_parts(configuration: Configuration, known: Snapshot) -> list[Part]:
    return [
        part
        for part in coverage_of(configuration, known).parts()
        if part.operation.signature.axis != "host" and not part.operation.is_collective
    ]


def step_ms(parts: list[Part]) -> Floats:
    return np.sum([op.calls * origin.model.predict(POINTS) for op, origin in parts], axis=0)


def measured(gpu: str, known: Snapshot) -> Iterator[tuple[Configuration, list[Part]]]:
    """Each wholly measured configuration on FLASH_ATTN."""
    for configuration in traced_configurations(gpu):
        if configuration.attention_backend != "FLASH_ATTN":
            continue
        try:
            parts = gpu_parts(configuration, known)
        except CannotAnswer:
            continue
        if all(origin.source == "measured" for _, origin in parts):
            yield configuration, parts


def model_left_out(gpu: str, known: Snapshot) -> Errors:
    """With each model's signatures removed from every GPU, those that it shares included."""
    errors: Errors = {}
    by_signatures: dict[frozenset[str], Snapshot] = {}
    for configuration, parts in measured(gpu, known):
        own = frozenset(origin.id for _, origin in parts)
        if own not in by_signatures:
            by_signatures[own] = known.without(lambda sweep, own=own: sweep.signature_id in own)
        estimated = gpu_parts(configuration, by_signatures[own])
        errors[configuration] = step_ms(estimated) / step_ms(parts) - 1
    return errors


def gpu_left_out(gpu: str, source: str, known: Snapshot) -> Errors:
    """With only the measurements of `source`."""
    rest = known.without(lambda sweep: sweep.run.gpu.name != source)
    return {
        configuration: step_ms(gpu_parts(configuration, rest)) / step_ms(parts) - 1
        for configuration, parts in measured(gpu, known)
    }


def mean_error(errors: Errors) -> float:
    return float(np.abs(list(errors.values())).mean())


def show(title: str, errors: Errors) -> None:
    print(f"\n{title}\n{'':48}" + "".join(f"{name:>12}" for name in [*STEPS, "mean"]))
    for configuration, each in errors.items():
        name = f"{configuration.model} x{configuration.tensor_parallel_size}"
        print(f"{name:48}" + "".join(f"{e:+12.1%}" for e in each) + f"{np.abs(each).mean():12.1%}")
    summary = f"{mean_error(errors):.1%}" if errors else "nothing is measured"
    print(f"Mean absolute error over {len(errors)} configurations: {summary}")


def main() -> None:
    prepare_database()
    known = snapshot.current()
    reuse = reuse_among(suites.paper("H100-SXM"), known)
    print(
        f"The paper's models: {len(reuse.rows)} configurations, {len(reuse.signatures)} unique "
        f"signatures, {reuse.spent_seconds:.0f} s against {reuse.afresh_seconds:.0f} s afresh, "
        f"{reuse.saving:.1%} saved"
    )
    show("H100-SXM, each model estimated from the others", model_left_out("H100-SXM", known))
    show("H200-SXM, scaled from H100-SXM", gpu_left_out("H200-SXM", "H100-SXM", known))


if __name__ == "__main__":
    main()
