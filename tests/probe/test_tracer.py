import pytest
import torch

from profiling.probe.errors import ProbeError
from profiling.probe.tracing import tracer
from profiling.probe.tracing.labels import evaluate, label
from tests.probe.configs import LLAMA


def trace(module, width=8, **options):
    def run(tokens, requests, begin_head):
        return module(torch.empty(tokens, width, device="meta"))

    return tracer.trace(module, run, **options)


class Heads(torch.nn.Module):
    def forward(self, x):
        return x.reshape(-1, 2).exp()


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.exp() if x.shape[0] < 200 else x.sin()


class Padding(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x, x[:1]])


def test_a_dimension_can_be_a_product():
    assert trace(Heads()).results[0].shape == ("4*tokens", 2)
    assert evaluate(label("4*tokens"), {"tokens": 5}) == 20


def test_the_second_trace_catches_a_model_that_depends_on_the_size():
    with pytest.raises(ProbeError, match="other operations"):
        trace(Branching())


def test_a_dimension_that_is_no_product_is_refused():
    with pytest.raises(ProbeError, match=r"\(tokens \+ 1\) is not in proportion"):
        trace(Padding())


def test_a_size_of_one_is_refused_because_it_would_become_a_constant():
    with pytest.raises(ProbeError, match="at least 2 tokens"):
        trace(Heads(), hints={"tokens": 1, "requests": 2})


@pytest.fixture(scope="module")
def labels_at(vllm):
    from profiling.probe.engines.vllm.tracing import trace_pass, traceable

    with traceable(LLAMA) as (_, model):

        def labels_at(tokens, requests):
            graph = trace_pass(model, {"tokens": tokens, "requests": requests})
            return [(n.name, [v.shape for v in n.inputs + n.outputs]) for n in graph.nodes]

        yield labels_at


def test_vllms_llama_is_labelled_by_model_tokens_and_requests(labels_at):
    products = [shapes for name, shapes in labels_at(131, 7) if name == "mm"]
    assert products[0] == [("tokens", 4096), (4096, 6144), ("tokens", 6144)]
    assert products[-1] == [("requests", 4096), (4096, 1024), ("requests", 1024)]


@pytest.mark.parametrize(
    "tokens, requests",
    [(128, 7), (4096, 7), (131, 131), (128, 128), (4096, 32)],
    ids=["head size", "hidden size", "requests", "head size and requests", "hidden size and heads"],
)
def test_labels_stay_right_when_the_token_count_equals(labels_at, tokens, requests):
    assert labels_at(tokens, requests) == labels_at(131, 7)
