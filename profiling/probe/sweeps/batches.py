"""Random batches for an attention sweep: ragged decodes, prefills, cached prefixes and mixes.

A batch is a list of `[tokens computed before, tokens scheduled, number of such requests]`.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count

Batch = list[list[int]]
Limits = Mapping[str, int]

_DISTINCT_LENGTHS = 8
_USUAL_CONTEXT = 12_000  # most batches stay under this, because long ones take long to time
_MOST_PAIRS = 3e8
_SLACK = 128  # tokens that a request may waste in its last block


def reach(batch: Batch) -> dict[str, int]:
    return {
        "tokens": sum(scheduled * n for _, scheduled, n in batch),
        "requests": sum(n for _, _, n in batch),
        "context": max(computed + scheduled for computed, scheduled, _ in batch),
    }


def shuffled(batch: Batch) -> list[tuple[int, int]]:
    """Each request's computed and scheduled tokens, in an order that is the same each time."""
    rows = [(computed, scheduled) for computed, scheduled, n in batch for _ in range(n)]
    random.Random(0).shuffle(rows)
    return rows


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(min(low, high)), math.log(high))))


def _length(rng: random.Random, low: int, limit: int) -> int:
    return _log_uniform(rng, low, limit if rng.random() < 0.2 else min(limit, _USUAL_CONTEXT))


def _decodes(rng: random.Random, limits: Limits) -> Batch:
    """Log-normal lengths. All but the two longest are rounded to a few values, to store small."""
    n = _log_uniform(rng, 0.7, limits["requests"]) or 1
    typical, spread = _length(rng, 150, limits["context"]), rng.choice((0, 0.3, 0.7, 1.0))
    drawn = (round(typical * rng.lognormvariate(0, spread)) for _ in range(n))
    lengths = sorted(max(1, min(length, limits["context"] - 1)) for length in drawn)
    rest, counts = lengths[:-2], Counter(lengths[-2:])
    size = -(-len(rest) // (_DISTINCT_LENGTHS - 2)) or 1
    for start in range(0, len(rest), size):
        group = rest[start : start + size]
        counts[sum(group) // len(group)] += len(group)
    return [[length, 1, times] for length, times in sorted(counts.items())]


def _prefills(rng: random.Random, limits: Limits, alike: tuple[int, ...]) -> Batch:
    total = _log_uniform(rng, rng.choice((8, 200)), min(limits["tokens"], limits["context"]))
    shares = [rng.lognormvariate(0, 0.8) for _ in range(rng.choice((1, 1, 1, 2, 2, 3, 5)))]
    batch = []
    for share in shares:
        n = rng.choice(alike) if len(shares) > 2 else 1
        new = max(2, int(total * share / sum(shares) / n))
        room = limits["context"] - new
        batch.append([_length(rng, 200, room) if room > 0 and rng.random() < 0.4 else 0, new, n])
    return batch


def _corners(limits: Limits, cache_tokens: int) -> list[Batch]:
    """The batches that reach each limit, so that the swept range is really swept."""
    tokens, requests, context = (limits[name] for name in ("tokens", "requests", "context"))
    whole, chunk = min(tokens, context), min(tokens, context // 2, 2048)
    return [
        [[1, 1, 1]],
        [[context - 1, 1, 1]],
        [[max(min(200, context - 1, cache_tokens // requests - _SLACK - 1), 1), 1, requests]],
        [[0, whole, tokens // whole]],
        [[context - chunk, chunk, 1]],
    ]


def _any_batch(rng: random.Random, limits: Limits, mixes: bool) -> Batch:
    kind = rng.random()
    if not mixes:  # Prefills then wait for a step of their own, and more of them share it.
        return _decodes(rng, limits) if kind < 0.5 else _prefills(rng, limits, (1, 1, 4, 16))
    decodes = _decodes(rng, limits) if kind < 0.8 else []
    return decodes + (_prefills(rng, limits, (1, 1, 1, 4)) if kind > 0.4 else [])


def draw(limits: Limits, covered: Limits, cache_tokens: int, mixes: bool = True) -> Iterator[Batch]:
    """Batches within `limits` that fit the cache and lie outside `covered`, the same each time."""
    rng, corners = random.Random(0), _corners(limits, cache_tokens)
    for number in count():
        if number < len(corners):
            batch = corners[number]
        elif number > 1_000_000:
            return
        else:
            batch = _any_batch(rng, limits, mixes)
            if sum(n * new * (old + new / 2) for old, new, n in batch) > _MOST_PAIRS:
                continue
        reached = reach(batch)
        if (
            all(reached[name] <= limits[name] for name in reached)
            and any(reached[name] > covered.get(name, 0) for name in reached)
            and sum((old + new + _SLACK) * n for old, new, n in batch) <= cache_tokens
        ):
            yield batch
