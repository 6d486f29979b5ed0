"""The time of one attention layer, from the shape of the batch.

A kernel ends when all its work is done and its longest request is too. So the time is
`overhead + hypot(work, longest)`, where each term is linear in the batch's features. Backends
switch kernels between kinds of batch, so each kind has coefficients of its own.

A model is one flat vector, so that the compiled engine loop can call it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from profiling.costs.regression import Floats, Indices, held_out_error, non_negative_fit

Ints = NDArray[np.int64]
Decodes = tuple[int, int, int]  # How many, their keys, and those of the longest.

MODES = ("full", "piecewise", "none")

_FEW_DECODES, _MANY_DECODES, _SMALL_MIXED, _LARGE_MIXED = _KINDS = range(4)
_FEW_CHOICES = (4, 8, 16, 32, 64, 128)  # up to how many requests a backend may count as few
_FEWEST_POINTS = 12  # for a kind of batch to be fitted on its own

_NUM_FEATURES = 14
(
    _ONE, _LONGEST, _DECODES, _DECODE_KEYS, _ROOT_OF_KEYS, _LONGEST_DECODE, _HAS_DECODES,
    _PREFILLS, _PREFILL_TOKENS, _PREFILL_KEYS, _LONGEST_PREFILL, _PAIRS, _PAIRS_32, _PAIRS_128,
) = range(_NUM_FEATURES)  # fmt: skip
_TERMS = (
    range(_LONGEST_PREFILL + 1),
    (_DECODES, _DECODE_KEYS, _PREFILL_TOKENS, _PREFILL_KEYS, _PAIRS, _PAIRS_32, _PAIRS_128),
    (_ONE, _LONGEST, _LONGEST_DECODE, _LONGEST_PREFILL),
)
_USED = np.array([[feature in term for feature in range(_NUM_FEATURES)] for term in _TERMS])
_PER_KIND = _USED.size

_WINDOW, _CHUNK, _MAX_TOKENS, _MAX_REQUESTS, _MAX_CONTEXT = range(5)
_FLOOR_PER_KEY, _FLOOR_PER_PAIR, _FEW, _COEFFICIENTS = range(5, 9)
PARAMS_SIZE = _COEFFICIENTS + len(_KINDS) * _PER_KIND


class Reads(NamedTuple):
    """What a layer attends to in one batch."""

    requests: float
    tokens: float
    decode_keys: float
    prefill_keys: float
    prefill_pairs: float


@njit(cache=True, inline="always")
def _describe(
    computed: Ints, scheduled: Ints, n: int, window: int, chunk: int, spared: float, known: Decodes
) -> tuple[tuple[float, ...], int]:
    """A batch's features, and its longest context."""
    decodes, decode_keys, longest_decode = known
    first = decodes
    prefill_tokens = prefill_keys = longest_prefill = 0
    pairs = pairs_32 = pairs_128 = 0.0
    if not window + chunk:  # Most rows decode, and a loop with no branch takes several at once.
        for i in range(first, n):
            is_decode = scheduled[i] == 1
            keys = (computed[i] + 1) * is_decode
            decodes, decode_keys = decodes + is_decode, decode_keys + keys
            longest_decode = max(longest_decode, keys)
    counted, longest = decodes, longest_decode
    for i in range(first, n if counted < n else 0):
        new, before = scheduled[i], computed[i]
        if counted and new == 1:
            continue
        longest = max(longest, before + new)
        if chunk:  # Earlier chunks are not read.
            before %= chunk
        context = before + new
        keys = min(context, window + new - 1) if window else context
        if new == 1:
            decodes += 1
            decode_keys += keys
            longest_decode = max(longest_decode, keys)
            continue
        prefill_tokens += new
        prefill_keys += keys
        longest_prefill = max(longest_prefill, min(keys, window) if window else keys)
        # Each query sees one more key than the last, until the window is full.
        growing = min(new, max(window - before, 0)) if window else new
        own = growing * before + growing * (growing + 1) // 2 + (new - growing) * window
        if chunk:  # Nor does a query see the chunks that these tokens themselves have left.
            whole, rest = divmod(context, chunk)
            own -= chunk * (chunk * whole * (whole - 1) // 2 + whole * rest)
        pairs += own
        # Kernels work on whole tiles of queries, and on whole tiles along the diagonal.
        pairs_32 += (new + 31) // 32 * 32 * (own / new + 16)
        pairs_128 += (new + 127) // 128 * 128 * (own / new + 64)
    read_keys = max(decode_keys - spared, float(longest_decode))
    of_prefills = (
        1.0 if decodes and prefill_tokens else 0.0,
        float(n - decodes),
        float(prefill_tokens),
        float(prefill_keys),
        float(longest_prefill),
        pairs,
        pairs_32,
        pairs_128,
    )
    return _of_decodes(decodes, read_keys, longest_decode, longest_prefill) + of_prefills, longest


@njit(cache=True, inline="always")
def _of_decodes(decodes: int, keys: float, longest: int, longest_prefill: int) -> tuple[float, ...]:
    """The features before _HAS_DECODES."""
    most = float(max(longest, longest_prefill))
    return 1.0, most, float(decodes), keys, math.sqrt(keys), float(longest)


@njit(cache=True, inline="always")
def _kind(decodes: float, prefills: float, mode: int, few: float) -> int:
    if prefills:
        return _LARGE_MIXED if mode == len(MODES) - 1 else _SMALL_MIXED
    return _FEW_DECODES if decodes <= few else _MANY_DECODES


@njit(cache=True, forceinline=True)
def attention_ms(
    params: Floats,
    computed: Ints,
    scheduled: Ints,
    n: int,
    mode: int,
    spared_keys: float = 0.0,
    known: Decodes = (0, 0, 0),
) -> tuple[float, bool]:
    """One layer's time for the first `n` requests, and whether the sweep covered that batch.

    The decodes take as long as if they had `spared_keys` fewer to read between them. Of a layer
    that `reads_every_key`, the first rows may be `known` decodes, which are then not read.
    """
    window, chunk = int(params[_WINDOW]), int(params[_CHUNK])
    features, context = _describe(computed, scheduled, n, window, chunk, spared_keys, known)
    if features[_PREFILLS]:
        return _time(params, features, _NUM_FEATURES, n, context, mode)
    return _time(params, features, _HAS_DECODES, n, context, mode)


@njit(cache=True, forceinline=True)
def decodes_ms(
    params: Floats, n: int, keys: int, longest: int, mode: int, spared_keys: float
) -> tuple[float, bool]:
    """As `attention_ms`, for `n` decodes of a layer that `reads_every_key`."""
    none = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    features = _of_decodes(n, max(keys - spared_keys, float(longest)), longest, 0) + none
    return _time(params, features, _HAS_DECODES, n, longest, mode)


def reads_every_key(params: Floats) -> bool:
    return not (params[_WINDOW] or params[_CHUNK])


@njit(cache=True, inline="always")
def _time(
    params: Floats, features: tuple[float, ...], used: int, n: int, context: int, mode: int
) -> tuple[float, bool]:
    kind = _kind(features[_DECODES], features[_PREFILLS], mode, params[_FEW])
    first = _COEFFICIENTS + kind * _PER_KIND
    overhead = work = longest = 0.0
    for i in range(used):
        overhead += params[first + i] * features[i]
        work += params[first + _NUM_FEATURES + i] * features[i]
        longest += params[first + 2 * _NUM_FEATURES + i] * features[i]
    ms = overhead + math.sqrt(work * work + longest * longest)
    inside = (
        features[_DECODES] + features[_PREFILL_TOKENS] <= params[_MAX_TOKENS]
        and n <= params[_MAX_REQUESTS]
        and context <= params[_MAX_CONTEXT]
    )
    if not inside:
        keys = features[_DECODE_KEYS] + features[_PREFILL_KEYS]
        ms = max(ms, keys * params[_FLOOR_PER_KEY], features[_PAIRS] * params[_FLOOR_PER_PAIR])
    return ms, inside


def linear_params(
    base_ms: float, ms_per_context_token: float, ms_per_pair: float, window: int = 0
) -> Floats:
    """A model with no limits: a base, a cost per key read, a cost per prefill query-key pair."""
    terms = np.zeros((len(_KINDS), *_USED.shape))
    key = ms_per_context_token
    terms[:, 0, [_ONE, _DECODE_KEYS, _PREFILL_KEYS, _PAIRS]] = base_ms, key, key, ms_per_pair
    return np.array([window, 0, np.inf, np.inf, np.inf, 0, 0, 0, *terms.ravel()])


def with_floor(params: Floats, ms_per_key: float, ms_per_pair: float) -> Floats:
    """The same model, never faster than these rates outside the swept range."""
    floored = params.copy()
    floored[_FLOOR_PER_KEY], floored[_FLOOR_PER_PAIR] = ms_per_key, ms_per_pair
    return floored


def rescaled(params: Floats, compute: float, bandwidth: float) -> Floats:
    """The same model, with a prefill's terms `compute` times as long and the others `bandwidth`."""
    by_feature = np.where(np.arange(_NUM_FEATURES) >= _PREFILLS, compute, bandwidth)
    scaled = params.copy()
    scaled[_COEFFICIENTS:] *= np.tile(by_feature, len(_KINDS) * len(_TERMS))
    scaled[[_FLOOR_PER_KEY, _FLOOR_PER_PAIR]] *= bandwidth, compute
    return scaled


def reads(batch: Sequence[Sequence[int]], window: int | None, chunk: int | None) -> Reads:
    found = _features(batch, window or 0, chunk or 0)
    requests, tokens = (found[_DECODES] + found[each] for each in (_PREFILLS, _PREFILL_TOKENS))
    return Reads(requests, tokens, found[_DECODE_KEYS], found[_PREFILL_KEYS], found[_PAIRS])


def _predict(terms: Floats, features: Floats) -> Floats:
    overhead, work, longest = terms @ features.T
    return np.asarray(overhead + np.hypot(work, longest))


def _solve(features: Floats, times: Floats) -> Floats:
    """Least relative error, by Gauss-Newton steps that keep every coefficient at 0 or above."""

    def loss(terms: Floats) -> float:
        ratios = times / np.maximum(_predict(terms, features), 1e-9)
        return float(np.sum(ratios - np.log(ratios)))  # least where the ratios average 1

    largest_share = (features / times[:, None]).max(axis=0)
    terms = 0.2 * _USED / np.where(largest_share > 0, largest_share, np.inf)
    for _ in range(12):
        both = terms[1:] @ features.T + 1e-9
        slopes = np.vstack([np.ones(len(times)), both / np.hypot(*both)])
        linear = (slopes.T[:, :, None] * features[:, None, :])[:, _USED]
        target = np.zeros(_USED.shape)
        target[_USED] = non_negative_fit(linear, times, 1 / _predict(terms, features))
        # A term with no slope here can get any coefficient. None alone may exceed a time twice.
        target = np.minimum(target, 2 / np.maximum(largest_share, 1e-30))
        steps = [terms + share * (target - terms) for share in (0.8, 0.4, 0.15, 0.04)]
        terms = min([terms, *steps], key=loss)
    return terms


class _Points:
    def __init__(self, points: Sequence[Mapping[str, Any]], window: int, chunk: int) -> None:
        self.features = np.array(
            [_features(point["at"]["batch"], window, chunk) for point in points]
        )
        self.times = np.array([point["median_ms"] for point in points], dtype=np.float64)
        self.modes = [MODES.index(point["at"]["mode"]) for point in points]
        self.all = np.arange(len(points))

    def kinds(self, few: int) -> Indices:
        rows = zip(self.features, self.modes, strict=True)
        return np.array([_kind(row[_DECODES], row[_PREFILLS], mode, few) for row, mode in rows])

    def solve(self, kinds: Indices, kind: int, train: Indices) -> Floats:
        """A kind with too few points borrows its sibling's, or else all."""
        choices = train[kinds[train] == kind], train[kinds[train] // 2 == kind // 2]
        rows = next((rows for rows in choices if len(rows) >= _FEWEST_POINTS), train)
        return _solve(self.features[rows], self.times[rows])

    def predict(self, kinds: Indices, train: Indices, test: Indices) -> Floats:
        ms = np.zeros(len(test))
        for kind in np.unique(kinds[test]):
            own = kinds[test] == kind
            ms[own] = _predict(self.solve(kinds, kind, train), self.features[test[own]])
        return ms

    def decode_error(self, few: int) -> float:
        rows = self.all[self.features[:, _PREFILLS] == 0]
        ms = self.predict(self.kinds(few), self.all, rows)
        return float(np.sum((ms / self.times[rows] - 1) ** 2))


def fit(
    points: Sequence[Mapping[str, Any]],
    window: int | None,
    limits: Mapping[str, int],
    chunk: int | None = None,
) -> tuple[Floats, float | None]:
    """The params for measured points (`at`, `median_ms`), and their held-out relative error.

    `limits` holds the `tokens`, `requests` and `context` that the sweep reached.
    """
    data = _Points(points, window or 0, chunk or 0)
    few = min(_FEW_CHOICES, key=data.decode_error)
    kinds = data.kinds(few)
    terms = np.array([data.solve(kinds, kind, data.all) for kind in _KINDS])
    reach = [limits.get(name, 0) for name in ("tokens", "requests", "context")]
    error = held_out_error(data.times, lambda train, test: data.predict(kinds, train, test))
    return np.array([window or 0, chunk or 0, *reach, 0, 0, few, *terms.ravel()]), error


def _features(batch: Sequence[Sequence[int]], window: int, chunk: int) -> tuple[float, ...]:
    shapes = np.array(batch, dtype=np.int64)
    computed, scheduled = (np.repeat(shapes[:, column], shapes[:, 2]) for column in (0, 1))
    return _describe(computed, scheduled, len(computed), window, chunk, 0.0, (0, 0, 0))[0]
