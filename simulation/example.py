"""The comparison that the first page opens on."""

import json
import uuid
from contextlib import suppress

from django.db import IntegrityError, transaction

from profiling.costs.engines import VLLM
from profiling.latency.models import revision
from simulation.models import Comparison, Work
from simulation.specs import ComparisonSpec

MODEL = "meta-llama/Meta-Llama-3.1-8B"
GPU = "H100-SXM"
SPEC = {
    "configs": [
        {"model": MODEL, "gpu": GPU, "attention_backend": backend} for backend in VLLM.backends
    ],
    "workload": {"synthetic": {"preset": "chat", "rate": 12}},
    "slo": {"ttft_ms": {"p99": 500}, "tpot_ms": {"p99": 25}},
}


def example() -> Comparison:
    """It runs once for each revision of the latency database."""
    spec = ComparisonSpec.model_validate(SPEC).as_json()
    key = uuid.uuid5(uuid.NAMESPACE_URL, revision() + json.dumps(spec))
    if stored := Comparison.objects.filter(id=key, status=Work.Status.DONE).first():
        return stored
    comparison = Comparison(id=key, spec=spec, is_example=True)
    comparison.finish()
    with suppress(IntegrityError), transaction.atomic():  # Two first visits may race to store it.
        comparison.save()
    return comparison
