"""Which measurements serve another engine, or another version of one, as its own.

A plain matrix product runs none of an engine's code: torch hands it to cuBLAS. So on one GPU, with
the same torch and CUDA, it is the same kernel whoever asks. Nothing else is shared.
"""

from collections.abc import Iterable, Mapping

from profiling.costs.records import Run, Sweep

PLAIN_OPERATIONS = ("linear",)
LIBRARIES = ("torch", "cuda")

Libraries = Mapping[str, str | None]


def libraries_of(runs: Iterable[Run]) -> Libraries | None:
    """The versions that all of these runs had. None if they differ, or one does not say."""
    found = {tuple(run.libraries.get(name) for name in LIBRARIES) for run in runs}
    if len(found) != 1 or not all(versions := found.pop()):
        return None
    return dict(zip(LIBRARIES, versions, strict=True))


def usable(sweeps: Iterable[Sweep], libraries: Libraries | None) -> list[Sweep]:
    return [
        sweep
        for sweep in sweeps
        if libraries
        and sweep.signature.op in PLAIN_OPERATIONS
        and libraries_of([sweep.run]) == libraries
    ]
