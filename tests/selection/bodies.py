"""Requests for selections."""

from simulation.planning.spec import SelectionSpec
from simulation.selecting.models import Selection

SELECTIONS = "/api/v1/selections/"
WIDE = "acme/wide"
LLAMA = "meta-llama/Meta-Llama-3.1-8B"


def space(**axes):
    usual = {"gpu": ["H100-SXM"], "attention_backend": ["FLASH_ATTN"], "tensor_parallel_size": [1]}
    axes = {"model": [WIDE], **usual, "replicas": [1, 2, 4], **axes}
    return {name: values for name, values in axes.items() if values is not None}


def traffic(**changes):
    """One batch, which is quick."""
    return sustained(**{"num_requests": 200, "sustained": False} | changes)


def sustained(**changes):
    return {"synthetic": {"rate": 40, "input_tokens": 1000, "output_tokens": 20, **changes}}


def body(**changes):
    return {"space": space(), "workload": traffic(), **changes}


def select(**changes):
    spec = SelectionSpec.model_validate(body(**changes))
    return Selection(spec=spec.as_json()).finish()["result"]


def ttft(candidate):
    return candidate["metrics"]["ttft_ms"]["p99"]


def by_replicas(answer):
    return {each["config"]["replicas"]: each for each in answer["candidates"]}
