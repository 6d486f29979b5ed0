"""Splits a forward pass into units that can each be run, and so timed, on their own.

A matrix product or an engine's own kernel is a unit. The small operations between them form one
unit, because the compiler fuses them. An operation that fails alone takes with it the nearest
enclosing module that runs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from profiling.probe.errors import not_modelled
from profiling.probe.tracing import program
from profiling.probe.tracing.graph import Graph, ModuleCall, Node, Value
from profiling.probe.tracing.tracer import FIRST_SIZES

CPU = torch.device("cpu")


@dataclass
class Unit:
    kind: Literal["operator", "fused", "module", "collective"]
    nodes: list[Node]
    outputs: list[Value]
    call: ModuleCall | None = None


def _has_cpu_kernel(node: Node) -> bool:
    keys = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CompositeExplicitAutograd
    return any(node.op.has_kernel_for_dispatch_key(key) for key in keys)


def _fails_alone(node: Node, graph: Graph) -> str | None:
    """Why an operator cannot run from its description, if it cannot.

    The trial never uses a GPU, so that a model resolves alike on every machine. A kernel that
    exists only for the GPU and then fails there fails the profile.
    """
    if node.op.namespace == "aten":
        return None
    for leaf in tree_leaves((node.args, node.kwargs)):
        if isinstance(leaf, str) and leaf and leaf in graph.module_paths:
            return f"it looks up the module {leaf}"
    try:
        written = program.write([node], node.outputs)
        if _has_cpu_kernel(node):
            program.load(written, CPU)(*program.random_inputs(written, FIRST_SIZES, CPU))
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _module_runs(call: ModuleCall) -> bool:
    state = [*call.module.parameters(), *call.module.buffers()]
    device = state[0].device if state else CPU

    def make(value: Value) -> torch.Tensor:
        return program.random_tensor(program.tensor_spec(value), FIRST_SIZES, device)

    try:
        args, kwargs = tree_map_only(Value, make, (call.args, call.kwargs))
        with torch.no_grad():
            call.module(*args, **kwargs)
    except Exception:
        return False
    return True


def _climb(node: Node, reason: str) -> ModuleCall:
    for call in node.calls():
        if _module_runs(call):
            return call
    place = f" in {node.call.path}" if node.call and node.call.path else ""
    raise not_modelled(f"an operation that cannot be timed alone ({node.op}{place}: {reason})")


def _stateful_calls(graph: Graph, is_apart: Callable[[Node], bool]) -> set[ModuleCall]:
    calls: set[ModuleCall] = set()
    for node in graph.nodes:
        if is_apart(node) or not calls.isdisjoint(node.calls()):
            continue
        if reason := _fails_alone(node, graph):
            calls.add(_climb(node, reason))
    return calls


def _fuse(nodes: list[Node], last_read: dict[Value, int], end: int) -> Iterator[Unit]:
    """Keep the operations that do work and the views they read; return what is read later."""
    work = [node for node in nodes if not node.is_free]
    needed = {value for node in work for value in node.inputs}
    kept = set(work)
    for node in reversed(nodes):
        if node.is_free and needed.intersection(node.outputs) and node.inputs:
            kept.add(node)
            needed.update(node.inputs)
    made = dict.fromkeys(value for node in work for value in node.outputs)
    outputs = [value for value in made if last_read.get(value.base, -1) >= end]
    if work:
        yield Unit("fused", [node for node in nodes if node in kept], outputs)


def resolve(
    graph: Graph,
    is_collective: Callable[[Node], bool] = lambda _: False,
    stands_alone: Callable[[Node], bool] = lambda _: False,
) -> list[Unit]:
    """Return the units in order. Every operation that does work is in exactly one.

    An operator that `stands_alone` keeps state, which its bench knows how to give it.
    """
    stateful = _stateful_calls(graph, lambda node: is_collective(node) or stands_alone(node))
    last_read = {value.base: at for at, node in enumerate(graph.nodes) for value in node.inputs}
    last_read.update((value.base, len(graph.nodes)) for value in graph.results)

    def owner(node: Node) -> ModuleCall | Node | str:
        if is_collective(node):
            return node
        if enclosing := [call for call in node.calls() if call in stateful]:
            return enclosing[-1]
        alone = node.op.namespace != "aten" or node.op.overloadpacket in flop_registry
        return node if alone else node.stage

    units: list[Unit] = []
    modules: dict[ModuleCall, Unit] = {}
    end = 0
    for key, group in groupby(graph.nodes, owner):
        nodes = list(group)
        end += len(nodes)
        if isinstance(key, str):
            units.extend(_fuse(nodes, last_read, end))
        elif isinstance(key, Node):
            units.append(
                Unit("collective" if is_collective(key) else "operator", nodes, key.outputs)
            )
        elif key in modules:  # a collective interrupted it
            modules[key].nodes.extend(nodes)
        else:
            modules[key] = Unit("module", nodes, [], key)
            units.append(modules[key])
    return units
