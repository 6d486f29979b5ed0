"""How far a signature's points reach, once some are out of use. It needs no Django."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from profiling.probe.sweeps import batches

At = Mapping[str, Any]

WIDEST_GAP = 4  # A sweep's sizes at most double, so one lost point never leaves a wider ratio.
# Attention and host costs are sampled at random, and hardly tell apart what lies below these.
_SMALL = {"tokens": 16, "requests": 4, "context": 256, "new_requests": 4, "new_tokens": 256}
_UNITS = {"context": "tokens of context"}


class Gap(NamedTuple):
    words: str
    # On a curve, the sizes on either side.
    above: int = 0
    below: int = 0


class Reach(NamedTuple):
    limits: Mapping[str, int]  # The furthest along each dimension.
    gaps: tuple[Gap, ...] = ()  # Within those limits, smallest first.

    def lacks(self, needed: Mapping[str, int]) -> str:
        """In words, the first range up to these limits with no point in use. Empty if none."""
        furthest = max(needed.values(), default=1)
        gaps = [gap.words for gap in self.gaps if gap.above < furthest]
        short = [
            f"above {reached:,} {_unit(name)}"
            for name, limit in needed.items()
            if (reached := self.limits.get(name, 0)) < limit
        ]
        return next(iter(gaps + short), "")

    def covered(self, limits: Mapping[str, int]) -> dict[str, int] | None:
        """What a sweep to these limits may skip. None if it must start again."""
        before = self.gaps[0].above if self.gaps else np.inf
        covered = {name: int(min(self.limits.get(name, 0), before)) for name in limits}
        return covered if any(covered.values()) else None


def remaining(
    axis: str, stated: Mapping[str, int], used: Sequence[At], unused: Sequence[At]
) -> Reach:
    """Of sweeps that state these limits, without their excluded and retired points."""
    kept, lost = _by_kind(used), _by_kind(unused)
    limits = {} if axis == "host" else dict(stated)  # A straight line has none.
    for name in limits:
        furthest, was = _furthest(kept, name), _furthest(lost, name)
        if was > furthest:
            limits[name] = int(furthest)
    if axis in ("tokens", "requests"):
        here, gone = ({at[axis] for at in points} for points in (used, unused))
        return Reach(limits, tuple(_gaps_in_curve(here, gone, axis)))
    return Reach(limits, tuple(_gaps_in_sample(kept, lost, limits)))


def _by_kind(points: Sequence[At]) -> dict[str, list[At]]:
    """Their sizes, by the kind of step in words. Each kind is fitted on its own."""
    kinds: dict[str, list[At]] = defaultdict(list)
    for at in points:
        sizes = {name: size for name, size in at.items() if name in _SMALL}
        steps = "steps"
        if "batch" in at:
            sizes = batches.reach(at["batch"])
            steps = "decodes" if sizes["tokens"] == sizes["requests"] else "prefills"
        mode = at.get("mode")
        kinds[f"{steps} in graph mode {mode}" if mode else steps].append(sizes)
    return kinds


def _furthest(kinds: Mapping[str, list[At]], name: str) -> float:
    return max((sizes.get(name, 0) for kind in kinds.values() for sizes in kind), default=0)


def _gaps_in_curve(kept: set[int], lost: set[int], axis: str) -> Iterator[Gap]:
    """A sweep may be sparse by design, so a gap is only where a point was lost."""
    for low, high in pairwise([0, *sorted(kept)]):
        if high > WIDEST_GAP * low and any(low < size < high for size in lost):
            where = f"between {low:,} and" if low else "below"
            yield Gap(f"{where} {high:,} {axis}", low, high)


def _gaps_in_sample(
    kept: Mapping[str, list[At]], lost: Mapping[str, list[At]], limits: Mapping[str, int]
) -> Iterator[Gap]:
    """Where a lost point has no other of its kind near it. The limits account for the furthest."""
    for kind, points in lost.items():
        inside = [
            at for at in points if all(at[name] <= limits[name] for name in limits.keys() & at)
        ]
        if inside and kind not in kept:
            yield Gap(f"for {kind}")
            continue
        for name, small in _SMALL.items() if inside else ():
            here, gone = (
                np.array([max(at.get(name, 0), small) for at in some])
                for some in (kept[kind], inside)
            )
            ratios = np.maximum(gone[:, None] / here, here / gone[:, None]).min(axis=1)
            if ratios.max() > WIDEST_GAP:
                yield Gap(f"for {kind} near {gone[ratios.argmax()]:,.0f} {_unit(name)}")


def _unit(name: str) -> str:
    return _UNITS.get(name, name.replace("_", " "))
