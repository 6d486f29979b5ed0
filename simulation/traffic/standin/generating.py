"""Generates traffic from a stand-in.

The tail latency of a short trace is set by a few bursts, to which free draws would add noise. So
a phase gets its fair share of short and long prompts, in a random order, and of several such draws
the one is kept whose prompts bunch up most as the original's did.
"""

from dataclasses import replace
from itertools import islice

import numpy as np
from scipy.special import ndtri

from simulation.inputs import BadInput
from simulation.traffic import limits
from simulation.traffic.sharing import copied_chains
from simulation.traffic.standin.congestion import congestion
from simulation.traffic.standin.description import Curve, StandIn, run_length
from simulation.traffic.traffic import Floats, Integers, Traffic, positions

LEANING_ROUNDS = 8
MOST_DRAWS = 32
DRAWN_REQUESTS = 64_000  # over all draws; in a long trace chance evens out by itself


def generate(stand_in: StandIn, size: int, seed: int) -> Traffic:
    """The first `size` requests of the phases, which repeat with new draws as often as needed."""
    random = np.random.default_rng([seed, 4])
    cycles = -(-size // stand_in.num_requests)
    draws = (_draw(stand_in, cycles, random) for _ in range(MOST_DRAWS))
    tries = DRAWN_REQUESTS // (cycles * stand_in.num_requests)
    if stand_in.has_times and stand_in.congestion and tries > 1:
        wanted = np.array(stand_in.congestion)
        traffic, shares = min(
            islice(draws, tries), key=lambda draw: np.square(congestion(draw[0]) - wanted).sum()
        )
    else:
        traffic, shares = next(draws)
    traffic = traffic.take(np.arange(size))
    if not stand_in.prefixes:
        return traffic
    reused = shares[:size].clip(0, 1) * traffic.input_tokens
    classes = sorted(stand_in.prefixes, key=lambda each: each.tokens)
    lengths = np.array([each.tokens for each in classes], float)
    class_of = np.searchsorted(np.sqrt(lengths[:-1] * lengths[1:]), reused)
    distances = np.ones(size)
    for index, each in enumerate(classes):
        members = class_of == index
        distances[members] = _values(each.distance, random.random(members.sum()))
    return _with_prefixes(traffic, reused, distances, stand_in.block_tokens)


def _draw(stand_in: StandIn, cycles: int, random: np.random.Generator) -> tuple[Traffic, Floats]:
    """Whole cycles of requests, and the share of each prompt that is to be reused."""
    phases = _Phases(stand_in, cycles, random)

    bands = stand_in.bands
    curve = [group for band in bands for group in band.input_tokens]
    place = phases.input_places(curve)
    inputs = _values(curve, place)
    weights = np.cumsum([sum(weight for weight, _ in band.input_tokens) for band in bands])
    band_of = np.searchsorted(weights / weights[-1], place)
    outputs, shares = np.zeros((2, len(place)))
    output_scores, reuse_scores = phases.scores("output_lean"), phases.scores("reuse_lean")
    for index, band in enumerate(bands):
        members = band_of == index
        outputs[members] = _values(band.output_tokens, _places(output_scores[members]))
        if band.reused_share:
            shares[members] = _values(band.reused_share, _places(reuse_scores[members]))

    arrival_us = phases.arrival_us(stand_in.rhythms) if stand_in.has_times else None
    return Traffic(_tokens(inputs), _tokens(outputs), arrival_us), shares


class _Phases:
    def __init__(self, stand_in: StandIn, cycles: int, random: np.random.Generator) -> None:
        self._phases, self._cycles, self._random = stand_in.phases, cycles, random
        self._counts = self._column("requests").astype(np.int64)
        self._phase_of = np.repeat(np.arange(len(self._counts)), self._counts)
        self._position = positions(self._counts)

    def _column(self, name: str) -> Floats:
        return np.tile([float(getattr(phase, name)) for phase in self._phases], self._cycles)

    def _even(self, group_of: Integers) -> Floats:
        """Places spread evenly over each group of neighbours, in a random order."""
        size, counts = len(group_of), np.bincount(group_of)
        even = (positions(counts) + self._random.uniform(0.01, 0.99, size)) / counts[group_of]
        return even[np.argsort(group_of + self._random.random(size) / 2)]

    def scores(self, name: str) -> Floats:
        """A standard score for each request: its phase's lean, plus noise."""
        lean = self._column(name)[self._phase_of]
        return lean + np.sqrt(max(1 - lean.var(), 0.05)) * ndtri(self._even(self._phase_of))

    def input_places(self, curve: Curve) -> Floats:
        """Leans each phase until it has its own mean, while the whole keeps the curve's lengths."""
        noise, wanted = ndtri(self._even(self._phase_of)), self._column("input_tokens")
        grid = (np.arange(1000) + 0.5) / 1000
        lengths = np.maximum(_values(curve, grid), 1)
        # About how far the logarithm of a phase's mean moves for a lean of 1.
        slope = max(np.mean(lengths * ndtri(grid)) / lengths.mean(), 0.01)
        lean = np.zeros(len(wanted))
        for _ in range(LEANING_ROUNDS):
            drawn = lengths[(_places(lean[self._phase_of] + noise) * len(grid)).astype(int)]
            means = np.bincount(self._phase_of, drawn) / self._counts
            lean += np.clip(0.7 * np.log(wanted / means) / slope, -1, 1)
        return _places(lean[self._phase_of] + noise)

    def arrival_us(self, rhythms: list[Curve]) -> Integers:
        first = self._position == 0
        opens_run = first | (self._position % run_length(self._counts)[self._phase_of] == 1)
        run_of = np.cumsum(opens_run) - 1
        even, rhythm_of = self._even(run_of), self._column("rhythm")[self._phase_of]
        gaps = np.empty(len(even))
        for index, rhythm in enumerate(rhythms):
            gaps[rhythm_of == index] = _values(rhythm, even[rhythm_of == index]) + 1e-9
        swell = np.maximum(self._column("swell")[self._phase_of[opens_run]], 1e-3)
        paces = self._random.gamma(swell**-2, swell**2) + 1e-9
        gaps = _scaled(gaps, run_of, paces * np.bincount(run_of))
        gaps = _scaled(np.where(first, 0, gaps), self._phase_of, self._column("duration_s"))
        gaps[first] = self._column("pause_s")
        times = np.cumsum(gaps) - gaps[0]
        if times[-1] > limits.MAX_SECONDS:
            raise BadInput(f"These requests would last over {limits.MAX_SECONDS:g} s.", "workload")
        return np.rint(times * 1e6).astype(np.int64)


def _places(scores: Floats) -> Floats:
    """Ranks, spread evenly between 0 and 1."""
    places = np.empty(len(scores))
    places[scores.argsort()] = (np.arange(len(scores)) + 0.5) / len(scores)
    return places


def _values(curve: Curve, places: Floats) -> Floats:
    """Interpolates between the groups' means, and then scales each group back to its own."""
    weights, means = np.array(curve, float).T
    ends = np.cumsum(weights) / weights.sum()
    values = np.interp(places, ends - weights / weights.sum() / 2, means)
    group = np.searchsorted(ends[:-1], places)
    return _scaled(values, group, np.bincount(group, minlength=len(means)) * means)


def _scaled(values: Floats, group_of: Integers, totals: Floats) -> Floats:
    """So that each group sums to its total."""
    sums = np.bincount(group_of, values, len(totals))
    return values / np.maximum(sums, 1e-300)[group_of] * totals[group_of]


def _tokens(values: Floats) -> Integers:
    return np.rint(values).clip(1, limits.MAX_TOKENS).astype(np.int64)


def _with_prefixes(traffic: Traffic, reused: Floats, distances: Floats, block: int) -> Traffic:
    """Each request copies its reused blocks from one about its distance before it."""
    while (counts := traffic.input_tokens // block).sum() > limits.MAX_BLOCKS:
        block *= 2
    wanted = np.minimum(np.rint(reused / block).astype(np.int64), counts)
    sources = np.zeros(len(counts), np.int64)
    for request in (np.flatnonzero(wanted[1:]) + 1).tolist():
        # Early on the distance wraps round, or all would copy the first request and keep it cached.
        near = (request - max(round(distances[request]), 1)) % request
        sources[request] = _long_enough(counts[:request], near, wanted[request])
    ids = copied_chains(counts, sources, np.minimum(wanted, counts[sources]))
    return replace(traffic, hash_ids=ids, hash_counts=counts, hash_block_tokens=block)


def _long_enough(counts: Integers, near: int, blocks: int) -> int:
    """A request close to `near` that has this many blocks, or failing that the longest around."""
    for reach in (0, 4, 32, 256, 2048):
        first = max(near - reach, 0)
        best = first + int(np.minimum(counts[first : near + reach + 1], blocks).argmax())
        if counts[best] >= blocks:
            break
    return best
