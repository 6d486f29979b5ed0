"""Fits what follows a call to its depth, its turn and the length of its prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulation.core.sessions import Sessions
from simulation.traffic.sessions import FINEST_BLOCK
from simulation.traffic.sharing import previous_of, reuse, turns_before
from simulation.traffic.standin.ages import Calls, ages_of
from simulation.traffic.standin.curves import curve_of, rounded
from simulation.traffic.standin.description import FEW_SESSIONS, MOST_LEVELS, SMALLEST_GROUP, Curve
from simulation.traffic.traffic import TIMED, Floats, Integers, Traffic

NONE = -1
TURN_BANDS, PROMPT_BANDS = 10, 6  # at most
CALLS_PER_BAND = 40  # on average, at least
# The most, and the calls in each:
START_BANDS, ELAPSED_BANDS, PAUSE_BANDS = (4, SMALLEST_GROUP), (10, 120), (3, 100)
GROUPS = 8  # of a curve
FEW_STARTS = 8 * SMALLEST_GROUP
JUMP_SHARE, MOST_JUMPS = 0.05, 8 * SMALLEST_GROUP
KEPT = 0.75  # A turn that reuses less of the prompt before it starts afresh.
USUAL_WIDTH = 2  # for steering, where the trace has no sub-agents


class Agents:
    """Cuts call graphs into agents: runs of turns, each started by a call of another or by none.

    The turns of a session are one agent. So are calls in a row, and a fork with its join.
    """

    def __init__(self, traffic: Traffic, sessions: Sessions) -> None:
        assert traffic.think_us is not None
        self._traffic, size = traffic, len(traffic)
        self._prompts, self._replies = traffic.input_tokens, traffic.output_tokens
        self._shared, self._sources = reuse(traffic)
        ids = np.full(size, NONE) if traffic.session_id is None else traffic.session_id
        self._waits: dict[int, list[int]] = defaultdict(list)
        self._cut(turns_before(ids).tolist(), sessions)
        self.firsts = np.flatnonzero(sessions.num_waits == 0)
        peers = previous_of(sessions.session * MOST_LEVELS + self._depth)
        self._has_peer = (self._parent != NONE) & (peers != NONE)

        is_timed = (traffic.think_us == TIMED) & (sessions.num_waits > 0)
        self.are_timed = bool(is_timed.sum() > (size - len(self.firsts)) / 2)
        self._think_s = sessions.think_s
        if (times := traffic.arrival_us) is not None:
            last = np.zeros(size, np.int64)
            np.maximum.at(last, sessions.waiters, times[sessions.awaited])
            self._gaps_s = np.maximum(times - last, 0) / 1e6
            self._think_s = np.where(is_timed | self.are_timed, self._gaps_s, self._think_s)

    def _cut(self, before: list[int], sessions: Sessions) -> None:
        size, waits = len(before), self._waits
        for row, other in zip(sessions.waiters.tolist(), sessions.awaited.tolist(), strict=True):
            waits[row].append(other)
        awaited = np.bincount(sessions.awaited, minlength=size).tolist()
        after, parent, head = [NONE] * size, [NONE] * size, list(range(size))
        for row, turn in enumerate(before):
            if turn != NONE:
                after[turn] = row
        depth, turns = [0] * size, [1] * size
        for row in range(size):
            if (turn := before[row]) == NONE and row in waits:
                latest = max(waits[row])
                if len(waits[row]) > 1:
                    free = (parent[head[latest]], latest)
                    turn = next((c for c in free if c != NONE and after[c] == NONE), NONE)
                elif awaited[latest] == 1:
                    turn = latest
                if turn == NONE:
                    parent[row], depth[row] = latest, min(depth[latest] + 1, MOST_LEVELS - 1)
            if turn != NONE:
                after[turn], head[row] = row, head[turn]
                depth[row], turns[row] = depth[turn], turns[turn] + 1
        self._next, self._parent, self._head = map(np.array, (after, parent, head))
        self._depth, self._turn = np.array(depth), np.array(turns)
        self._joined, self._detached = np.zeros((2, size), np.int64)  # each call's children
        for last in np.flatnonzero(self._next == NONE).tolist():
            if (caller := parent[head[last]]) != NONE:
                is_joined = after[caller] != NONE and awaited[last] > 0
                (self._joined if is_joined else self._detached)[caller] += 1

    def description(self) -> dict[str, Any]:
        goes_on, following = self._next != NONE, self._shared[self._next]
        kept = np.maximum(KEPT * self._prompts - self._traffic.hash_block_tokens, 1)
        self._restarts = goes_on & (following < kept)
        self._continues = goes_on & ~self._restarts
        self._new = (self._prompts - self._shared)[self._next]
        self._ends, ongoing = self._chances_of_ends()
        levels = [self._level(np.flatnonzero(self._depth == d)) for d in np.unique(self._depth)]
        block = max(self._traffic.hash_block_tokens, FINEST_BLOCK)
        return {
            "levels": levels,
            "ages": [] if ongoing or len(self.firsts) >= FEW_SESSIONS else self._ages(),
            "timed": self.are_timed,
            "ongoing": ongoing,
            "block_tokens": block,
        }

    def _ages(self) -> list[dict[str, Any]]:
        think_s = self._think_s.copy()
        think_s[self.firsts] = 0
        waits = [self._waits.get(row, ()) for row in range(len(think_s))]
        return ages_of(Calls(waits, think_s, self._prompts, self._replies, self._shared))

    def _chances_of_ends(self) -> tuple[Floats, bool]:
        """Where a log was cut from ongoing traffic, a next turn may have come after its end."""
        ends, times = (self._next == NONE).astype(float), self._traffic.arrival_us
        if times is None or ends.all() or times[self.firsts[-1]] <= 0.95 * times[-1]:
            return ends, False
        gaps = np.sort(self._gaps_s[self._next[self._next != NONE]])
        seen = np.searchsorted(gaps, (times[-1] - times) / 1e6, side="right") / len(gaps)
        chance = np.clip(1 - len(gaps) / max(seen.sum(), 1), 1e-3, 1)
        return ends * chance / (chance + (1 - chance) * (1 - seen)), True

    def _level(self, calls: Integers) -> dict[str, Any]:
        heads, continuing = calls[self._turn[calls] == 1], calls[self._continues[calls]]
        parents, restarting = self._parent[heads], calls[self._restarts[calls]]
        children = heads[parents != NONE]
        forked = children[self._joined[self._parent[children]] > 0]
        callers, eldest = np.unique(self._parent[children], return_index=True)
        sharing = children[eldest][self._shared[children[eldest]] > 0]
        inherited = self._head[self._sources[sharing]] == self._head[self._parent[sharing]]
        beyond = (self._shared[self._next] - self._prompts)[continuing]
        jumps = self._largest(continuing)
        usual = np.setdiff1d(continuing, jumps)
        totals = self._prompts + self._replies
        longest = np.sort(totals[calls])[-SMALLEST_GROUP:]
        return {
            "starts": self._starts(np.where(parents == NONE, 0, self._prompts[parents]), heads),
            "fork_think_s": self._think_times(forked if forked.size else children),
            "branch_think_s": self._think_times(np.setdiff1d(children, forked)),
            "pauses": list(self._pauses(calls[self._next[calls] != NONE])),
            "width": self._width(callers) or [(1, USUAL_WIDTH)],
            "inherits": bool(inherited.sum() > len(sharing) / 2),
            "cells": [
                self._cell(members, usual, jumps) | {"turn": turn, "tokens": tokens}
                for turn, band in self._turn_bands(calls)
                for tokens, members in _bands(band, self._prompts[band], PROMPT_BANDS)
            ],
            "restarts": self._starts(self._prompts[restarting], self._next[restarting]),
            "jump_tokens": _curve(self._new[jumps]),
            "reply_share": rounded(
                np.clip(beyond.sum() / max(self._replies[continuing].sum(), 1), 0, 1)
            ),
            "lost_tokens": max(round(-beyond.sum() / max(len(beyond), 1)), 0),
            "longest": max(round(_lengths(longest, totals)[0][1]), 2),
        }

    def _largest(self, calls: Integers) -> Integers:
        """Those after which most is added. In their cells, means of ten would flatten them."""
        count = min(round(JUMP_SHARE * len(calls)), MOST_JUMPS)
        return calls[
            (-self._new[calls]).argsort(kind="stable")[: count * (count >= SMALLEST_GROUP)]
        ]

    def _turn_bands(self, calls: Integers) -> Iterator[tuple[int, Integers]]:
        """None spans over a doubling, since an agent's first turns are unlike the rest."""
        for edge, members in _bands(calls, self._turn[calls], TURN_BANDS):
            turn, left = max(edge, 1), members
            while (
                min((early := self._turn[left] < 2 * turn).sum(), (~early).sum()) >= SMALLEST_GROUP
            ):
                yield turn, left[early]
                turn, left = 2 * turn, left[~early]
            yield turn, left

    def _width(self, calls: Integers) -> Curve | None:
        widths = np.append(self._joined[calls], self._detached[calls])
        return _curve(widths[widths > 0]) if widths.any() else None

    def _pauses(self, calls: Integers) -> Iterator[dict[str, Any]]:
        """Sessions start briskly, and long pauses come in runs. Both decide the peak load."""
        before_ms = np.where(self._turn > 1, self._think_s * 1e3, 0)
        order = self._head.argsort(kind="stable")
        totals = np.empty(len(order))
        totals[order] = np.cumsum(before_ms[order])
        elapsed_ms = totals - totals[self._head]
        for elapsed, band in _bands(calls, elapsed_ms[calls], *ELAPSED_BANDS):
            for before, members in _bands(band, before_ms[band], *PAUSE_BANDS):
                pause: dict[str, Any] = {"elapsed_ms": elapsed, "before_ms": before}
                for name, marks in (
                    ("think_s", self._continues),
                    ("restart_think_s", self._restarts),
                ):
                    those = members[marks[members]] if marks[members].any() else members
                    pause[name] = self._think_times(self._next[those])
                yield pause

    def _think_times(self, calls: Integers) -> Curve:
        """In groups of ten, one pause of days would turn nine of minutes into hours."""
        return curve_of(self._think_s[calls], 2 * GROUPS, smallest=2) if calls.size else [(1, 0)]

    def _starts(self, before: Integers, calls: Integers) -> list[dict[str, Any]]:
        return [
            {
                "tokens": tokens,
                "input_tokens": self._few_prompts(self._prompts[members]),
            }
            | _apart(
                members,
                self._has_peer,
                ("reused_share", "later_share"),
                lambda those: _curve(self._shared[those] / self._prompts[those]),
            )
            for tokens, members in _bands(calls, before, *START_BANDS)
            if members.size
        ]

    def _few_prompts(self, prompts: Integers) -> Curve:
        """One mean for a dozen would have no session begin short, and none begin long."""
        if len(prompts) >= FEW_STARTS:
            return _curve(prompts)
        groups = np.array_split(np.sort(prompts), np.clip(len(prompts) // 2, 1, GROUPS))
        return [group for each in groups for group in _lengths(each, self._prompts)]

    def _cell(self, calls: Integers, usual: Integers, jumps: Integers) -> dict[str, Any]:
        if not (continuing := np.intersect1d(calls, usual)).size:  # Steering may need some.
            continuing = usual
        return {
            "calls": len(calls),
            "ends": round(self._ends[calls].sum()),
            "restarts": np.count_nonzero(self._restarts[calls]),
            "forks": np.count_nonzero(self._joined[calls]),
            "branches": np.count_nonzero(self._detached[calls]),
            "jumps": len(np.intersect1d(calls, jumps)),
            "width": self._width(calls),
            "new_tokens": _lengths(self._new[continuing], self._prompts - self._shared),
        } | _apart(
            calls,
            self._next == NONE,
            ("output_tokens", "last_output_tokens"),
            lambda those: _lengths(self._replies[those], self._replies),
        )


def _apart(
    calls: Integers,
    marks: NDArray[np.bool_],
    names: tuple[str, str],
    curve: Callable[[Integers], Curve],
) -> dict[str, Curve]:
    """The marked calls get the second curve, unless they are all or none."""
    parts = [part for part in (calls[~marks[calls]], calls[marks[calls]]) if part.size]
    return dict(zip(names, map(curve, parts), strict=False))


def _curve(values: NDArray[Any]) -> Curve:
    return curve_of(values, GROUPS) if values.size else [(1, 0)]


def _lengths(tokens: Integers, everyone: Integers) -> Curve:
    """Fewer than ten hide among the nearest of everyone's."""
    if 0 < len(tokens) < SMALLEST_GROUP:
        nearest = everyone[abs(everyone - tokens.mean()).argsort()[:SMALLEST_GROUP]]
        return [(len(tokens), rounded(nearest.mean()))]
    return _curve(tokens)


def _bands(
    calls: Integers, keys: Integers, most: int, usual: int = CALLS_PER_BAND
) -> Iterator[tuple[int, Integers]]:
    """About as many calls in each, with the least key of each. That is a mean of ten too."""
    order = keys.argsort(kind="stable")
    keys, count = keys[order], np.clip(len(calls) // usual, 1, most)
    least, start = 0, 0
    for place in np.arange(1, count) * len(calls) // count:
        edge = round(keys[place - SMALLEST_GROUP // 2 : place + SMALLEST_GROUP // 2].mean())
        for each in (edge, edge + 1):  # Many may have that very key.
            end = int(np.searchsorted(keys, each))
            if min(end - start, len(calls) - end) >= len(calls) / count / 2:
                yield least, calls[order[start:end]]
                least, start = each, end
                break
    yield least, calls[order[start:]]
