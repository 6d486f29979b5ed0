"""What it takes to measure a collective, and NVIDIA's figures until then. See data/NOTICE."""

import csv
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from profiling.costs.errors import CannotAnswer
from profiling.costs.fits import Point
from profiling.costs.formats import Operation, SignatureFields
from profiling.costs.records import Gpu
from profiling.probe.engines import Adapter

FIGURES = Path(__file__).parent / "data" / "all-reduce.csv"
CREDIT = "NVIDIA's aiconfigurator-core 0.12.0"
WORLD_SIZES = (2, 4, 8)
STAND_INS = {True: "A100-SXM-80GB", False: "L40S"}  # By whether the GPU has NVLink.


@cache
def _rows() -> dict[tuple[str, int], list[dict[str, str]]]:
    rows = defaultdict(list)
    with FIGURES.open(newline="") as file:
        for row in csv.DictReader(file):
            rows[row["gpu"], int(row["num_gpus"])].append(row)
    return dict(rows)


@dataclass(frozen=True)
class Figures:
    """The published curve that serves a collective."""

    signature: SignatureFields
    gpu: str
    world_size: int
    exact: bool  # An all-reduce, on the GPU and at the size that were asked for.

    def __str__(self) -> str:
        version = _rows()[self.gpu, self.world_size][0]["vllm_version"]
        return f"the all-reduce over {self.world_size} {self.gpu} with vLLM {version}, in {CREDIT}"

    def points(self) -> list[Point]:
        rows = _rows()[self.gpu, self.world_size]
        elements = np.array([int(row["elements"]) for row in rows])
        times = np.array([float(row["latency_ms"]) for row in rows])
        dims = self.signature.dims
        width = dims["width"] * (2 if self.signature.attrs.get("dtype") == "float32" else 1)
        if self.signature.op == "all_gather":
            width *= dims["world_size"]
        if self.signature.op != "all_reduce":
            # An all-reduce is a reduce-scatter and then an all-gather, which move as much.
            times = (times + times.min()) / 2
        sizes = np.unique(np.maximum(elements // width, 1))
        return [
            {"at": {self.signature.axis: int(size)}, "median_ms": float(ms)}
            for size, ms in zip(sizes, np.interp(sizes * width, elements, times), strict=True)
        ]


def is_collective(signature: SignatureFields) -> bool:
    return signature.op in ("all_reduce", "all_gather", "reduce_scatter")


def gpus_needed(task: Mapping[str, Any]) -> int:
    """How many GPUs of one host a plan's task takes."""
    recipe = task["recipe"]
    exchanges = isinstance(recipe, dict) and recipe.get("kind") == "collective"
    return int(task["signature"]["dims"]["world_size"]) if exchanges else 1


def can_measure(operation: Operation, engine: str, gpus: int) -> bool:
    """Whether a host with this many like GPUs can."""
    if not operation.is_collective:
        return True
    return Adapter(engine).measures_collectives and operation.signature.dims["world_size"] <= gpus


def check_world_size(size: int) -> None:
    if size > WORLD_SIZES[-1]:
        raise CannotAnswer(
            f"Collectives over more than {WORLD_SIZES[-1]} GPUs are not modelled.",
            "tensor_parallel_size",
        )


def figures_for(signature: SignatureFields, gpu: Gpu) -> Figures:
    asked = signature.dims["world_size"]
    check_world_size(asked)
    world_size = next(size for size in WORLD_SIZES if size >= asked)
    name = gpu.name if (gpu.name, world_size) in _rows() else STAND_INS[gpu.nvlink]
    exact = (signature.op, name, world_size) == ("all_reduce", gpu.name, asked)
    return Figures(signature, name, world_size, exact)
