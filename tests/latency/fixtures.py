"""Puts the made-up model and its measurements in the database."""

import json
import lzma

from profiling.costs import formats
from profiling.costs.configuration import Configuration
from profiling.latency import shipped
from profiling.latency.models import (
    Gpu,
    Measurement,
    Run,
    ServedModel,
    Signature,
    Sweep,
    Trace,
    mark_changed,
)
from profiling.latency.planner import make_plan
from profiling.latency.results import Importer
from tests.latency.made_up import SGLANG, results, trace

TINY = Configuration("acme/tiny", "H100-SXM")
ON_SGLANG = Configuration.of(TINY.model, TINY.gpu, "sglang")
_seeded = {}


def add_model(name=TINY.model, **shape):
    config = {"model_type": "tiny", "num_attention_heads": 8}
    model, _ = ServedModel.objects.get_or_create(name=name, defaults={"config": config})
    record = formats.parse_versioned(formats.TraceRecord, "dooly-trace", trace(**shape))
    model.add_trace(record, auto_dtype=True)
    return model


def measure(*configurations, limits=None, fresh=False, **options):
    """Plan, pretend to measure, and store."""
    plan = make_plan(configurations, *[limits] if limits else [], fresh=fresh)
    importer = Importer()
    for line in results(plan.as_json(), **options):
        importer.add(line)
    return plan


def write_lines(path, lines):
    data = "".join(json.dumps(line) + "\n" for line in lines).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(data) if path.suffix == ".xz" else data)
    return path


def seed():
    """The GPU catalog, and acme/tiny measured on H100-SXM with FLASH_ATTN.

    Hundreds of tests start so, and copying the rows is ten times as fast as making them.
    """
    is_empty = not Gpu.objects.exists()
    if is_empty and _seeded:
        for table, rows in _seeded.items():
            table.objects.bulk_create(rows)
        mark_changed()
        return
    shipped.load_gpus()
    add_model()
    measure(TINY)
    if is_empty:
        tables = Gpu, ServedModel, Signature, Trace, Trace.signatures.through, Run, Sweep
        _seeded.update({table: list(table.objects.all()) for table in (*tables, Measurement)})


def seed_sglang(name=TINY.model, slowdown=1.0, **shape):
    """Measured on H100-SXM with fa3. Its trace is vLLM's, so that any mix-up could happen."""
    add_model(name, **shape, **SGLANG)
    configuration = Configuration.of(name, TINY.gpu, "sglang")
    measure(configuration, run=f"sglang-{name}", slowdown=slowdown)
