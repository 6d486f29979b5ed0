"""The sum of the shipped signatures, against whole steps timed on an H100."""

import io
import json
from pathlib import Path

import pytest
from django.core.management import call_command

from profiling.latency import shipped

RECORDING = Path(__file__).parent / "data" / "h100-llama-3.1-8b-timed-steps.json.xz"

pytestmark = pytest.mark.slow


def test_the_parts_add_up_to_a_decode_step_and_to_a_prefill_step(db):
    shipped.load()
    call_command("validate", str(RECORDING), "--json", stdout=(out := io.StringIO()))
    [recording] = json.loads(out.getvalue())["recordings"]
    gpu = {(kind["mode"], kind["tokens"]): kind["phases"]["gpu"] for kind in recording["steps"]}
    for kind in [("decode", "17-64"), ("no graph", "4097-8192")]:
        assert gpu[kind]["predicted_ms"] == pytest.approx(gpu[kind]["measured_ms"], rel=0.1)
