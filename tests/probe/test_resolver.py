import pytest
import torch

from profiling.probe.errors import ProbeError
from profiling.probe.tracing import program, signing, tracer
from profiling.probe.tracing.labels import both
from profiling.probe.tracing.resolver import resolve

CPU = torch.device("cpu")
STATE = {}


@torch.library.custom_op("test_probe::recall", mutates_args=())
def recall(x: torch.Tensor) -> torch.Tensor:
    return x * STATE["memory"]


recall.register_fake(lambda x: torch.empty_like(x))


class Reader(torch.nn.Module):
    def forward(self, x):
        return recall(x)


class Memory(torch.nn.Module):
    """Its operator reads state that only this module sets up, two levels above the operator."""

    def __init__(self):
        super().__init__()
        self.slots = 5
        self.memory = torch.nn.Parameter(torch.ones(8))
        self.reader = Reader()

    def forward(self, x):
        STATE["memory"] = self.memory
        try:
            return self.reader(x.relu())
        finally:
            del STATE["memory"]


class Scale(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return (x * self.by).tanh()


def units_of(*layers):
    model = torch.nn.Sequential(*layers)

    def run(tokens, requests, begin_head):
        return model(torch.empty(tokens, 8, device="meta"))

    graph = tracer.trace(model, run)
    return graph, resolve(graph)


def linear():
    return torch.nn.Linear(8, 8, bias=False)


def test_an_operation_that_fails_alone_climbs_to_the_first_module_that_runs():
    _, units = units_of(linear(), Memory(), Scale(2.0))
    assert [unit.kind for unit in units] == ["operator", "module", "fused"]
    assert units[1].call.path == "1"
    signature = signing.sign_module(units[1])["signature"]
    assert signature["op"] == "Memory"
    assert signature["dims"] == {"inputs": [["tokens", 8]], "weights": [[8]]}
    assert signature["attrs"]["slots"] == 5


def test_an_operation_that_runs_in_no_module_fails_by_name():
    with pytest.raises(ProbeError, match=r"cannot be timed alone \(test_probe\.recall.* in 1:"):
        units_of(linear(), Reader())


def test_every_operation_that_does_work_is_in_exactly_one_unit():
    graph, units = units_of(Scale(2.0), linear(), Memory(), Scale(3.0), Scale(4.0), linear())
    placed = [node for unit in units for node in unit.nodes if not node.is_free]
    assert placed == [node for node in graph.nodes if not node.is_free]


def sign(unit):
    return signing.sign_stateless(unit, lambda module: None, compiled=True)


def test_a_written_program_computes_what_the_model_does():
    _, [unit] = units_of(Scale(2.0), Scale(3.0))
    written = sign(unit)["recipe"]["program"]
    [x] = program.random_inputs(written, both(5), CPU)
    [result] = program.load(written, CPU)(x)
    assert torch.equal(result, Scale(3.0)(Scale(2.0)(x)))


def test_a_constant_changes_no_signature_but_another_operation_does():
    signatures = [
        sign(units_of(*layers)[1][0])["signature"]
        for layers in ([Scale(2.0)], [Scale(3.0)], [Scale(2.0), Scale(2.0)])
    ]
    assert signatures[0] == signatures[1] != signatures[2]
