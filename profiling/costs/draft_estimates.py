"""Until it is measured, what only speculation runs is estimated from the engine's like work.

That alone is off by up to a factor of four, so it is corrected by the likest measured draft.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from profiling.costs import neighbours
from profiling.costs.configuration import WITH_STATES
from profiling.costs.drafts import HOST_SPECULATE, REJECTION
from profiling.costs.error_rates import ERROR_UNCHECKED
from profiling.costs.fits import Point
from profiling.costs.formats import ESTIMATED, Operation, SignatureFields
from profiling.costs.host_speed import slowed
from profiling.costs.snapshot import Pool
from profiling.costs.sourcing import Evidence, Origin

Find = Callable[[Operation], Origin | None]


def origin_of(
    operation: Operation, others: Sequence[Operation], find: Find, pools: Iterable[Pool]
) -> Origin | None:
    """Of any of a configuration's operations. `pools` are its engine's, in any place."""
    origin, signature = find(operation), operation.signature
    if signature.op not in (REJECTION, HOST_SPECULATE) or (origin and origin.pool):
        return origin
    guess = _from_like_work(operation, others, find)
    kin = [pool for pool in pools if _kind(pool.subject.signature) == _kind(signature)]
    if not (guess and kin):
        return guess
    theirs = neighbours.nearest(signature, kin).subject.signature
    like = operation.model_copy(update={"signature": theirs})
    beside = [_with_settings_of(theirs, each) for each in others]
    measured, guessed = find(like), _from_like_work(like, beside, find)
    return _corrected(guess, measured, guessed) if measured and guessed else guess


def _kind(signature: SignatureFields) -> tuple[object, ...]:
    """The same where the engine runs the same code, if for other sizes or another backend."""
    method = signature.attrs.get("method")
    same = map(signature.attrs.get, ("model_runner", "enforce_eager", "sampling"))
    return signature.op, method in WITH_STATES or method, *same


def _with_settings_of(other: SignatureFields, operation: Operation) -> Operation:
    attrs = {name: other.attrs.get(name, own) for name, own in operation.signature.attrs.items()}
    signature = operation.signature.model_copy(update={"attrs": attrs})
    return operation.model_copy(update={"signature": signature})


def _corrected(guess: Origin, measured: Origin, guessed: Origin) -> Origin:
    """By as much as the same guess misses a measured signature, at each point."""

    def corrected(point: Point) -> Point:
        real, expected = (each.model.predict([point["at"]])[0] for each in (measured, guessed))
        return slowed([{"mean_ms": point["median_ms"], **point}], float(real / expected))[0]

    def gather() -> Evidence:
        return guess.evidence._replace(points=list(map(corrected, guess.evidence.points)))

    basis = f"{guess.basis} Corrected by what the likest measured draft took."
    return replace(guess, basis=basis, gather=gather)


def _from_like_work(operation: Operation, others: Sequence[Operation], find: Find) -> Origin | None:
    signature = operation.signature
    if signature.op == HOST_SPECULATE:
        return _on_host(operation, others, find)
    plain = signature.model_copy(update={"op": "sampler"})
    if not (like := find(operation.model_copy(update={"signature": plain}))):
        return None
    basis = f"Estimated as the sampler, for as many logits. That is: {like.basis}"
    return _estimated(operation, like, basis, lambda: like.evidence.points)


def _estimated(
    operation: Operation, like: Origin, basis: str, points: Callable[[], Sequence[Point]]
) -> Origin:
    def gather() -> Evidence:
        limits = like.evidence.limits
        return Evidence(points(), limits, lambda: math.hypot(like.error, ERROR_UNCHECKED))

    return replace(like, subject=operation, source=ESTIMATED, basis=basis, gather=gather, pool=None)


def _on_host(operation: Operation, others: Sequence[Operation], find: Find) -> Origin | None:
    """Rejecting is like sampling. A pass plans, launches and samples, and a look-up prepares."""
    dims, by_op = operation.signature.dims, {each.signature.op: each for each in others}
    launch = by_op["host_launch"]
    if dims["passes"]:
        own = launch.signature.model_copy(update={"dims": {"layer": dims["operations"]}})
        launch = launch.model_copy(update={"signature": own})
    found = [*(find(by_op[f"host_{name}"]) for name in ("sample", "prepare", "plan")), find(launch)]
    if len(origins := [each for each in found if each]) < len(found):
        return None
    runner = operation.signature.attrs.get("model_runner", "")

    def ms_at(at: Point) -> float:
        def ms(phase: int, mode: str) -> float:
            return float(origins[phase].model.predict([{**at, "mode": mode}])[0])

        passes = _modes(runner, at["mode"], dims["passes"])
        drafting = sum(ms(2, m) + dims["layers"] * ms(3, m) + ms(0, m) for m in passes)
        return ms(0, at["mode"]) + (drafting if passes else ms(1, at["mode"]))

    def points() -> list[Point]:
        return [{**each, "mean_ms": ms_at(each["at"])} for each in origins[0].evidence.points]

    basis = (
        "Estimated from the host's time to plan, launch and sample, for each of the draft's "
        f"passes. The last is: {origins[0].basis}"
    )
    return _estimated(operation, origins[0], basis, points)


def _modes(runner: str, mode: str, passes: int) -> list[str]:
    """The graph of each pass, after a step in this mode. The later ones have few tokens."""
    if runner == "v1":  # Its draft has no full graphs.
        return [mode if mode == "none" else "piecewise", *["piecewise"] * (passes - 1)][:passes]
    drafts_on = runner == "v2" or mode == "full"  # After a prefill, SGLang runs only the first.
    return [mode, *["full"] * (passes - 1) * drafts_on][:passes]
