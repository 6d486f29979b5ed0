"""What one forward pass did, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from profiling.probe.tracing.labels import Dim, Sizes, shape_at


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Views of one buffer share a `base`."""

    shape: tuple[Dim, ...]
    stride: tuple[Dim, ...]
    dtype: torch.dtype
    is_weight: bool
    view_of: Value | None = None

    @property
    def base(self) -> Value:
        return self.view_of or self

    def num_bytes(self, sizes: Sizes) -> int:
        return math.prod(shape_at(self.shape, sizes)) * self.dtype.itemsize


@dataclass(frozen=True)
class Size:
    """An integer argument that depends on the request."""

    dim: Dim


@dataclass(eq=False)
class ModuleCall:
    path: str
    module: torch.nn.Module
    args: Any
    kwargs: Any
    parent: ModuleCall | None


@dataclass(eq=False)
class Node:
    """One operator call. Tensors among its arguments are `Value`s."""

    op: torch._ops.OpOverload
    args: Any
    kwargs: Any
    outputs: list[Value]
    call: ModuleCall | None
    stage: str

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]

    @property
    def is_free(self) -> bool:
        """Whether it launches nothing: it only allocates, or views what is there."""
        if self.op._schema.is_mutable:
            return False
        allocates = self.op.namespace == "aten" and "empty" in self.name
        return allocates or bool(self.outputs) and all(out.view_of for out in self.outputs)

    def calls(self) -> Iterator[ModuleCall]:
        """The call that it ran in, then each call that encloses that."""
        call = self.call
        while call is not None:
            yield call
            call = call.parent


@dataclass
class Graph:
    nodes: list[Node]
    results: list[Value]
    module_paths: frozenset[str]
