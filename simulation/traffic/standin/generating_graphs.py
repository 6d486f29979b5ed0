"""Grows each session from its first call: a call's children are drawn given it and its depth.

A call waits only for calls that were made before it, so every graph is valid. Draws are dealt
from decks that hold the trace's own mix, so that totals vary less than free draws would.
"""

import math
from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from simulation.inputs import BadInput, Input
from simulation.traffic import limits
from simulation.traffic.sessions import with_chains
from simulation.traffic.sharing import turns_before
from simulation.traffic.standin.ages import Calls, best_draws
from simulation.traffic.standin.curves import values_at
from simulation.traffic.standin.description import (
    FEW_SESSIONS,
    Cell,
    Curve,
    Level,
    StandIn,
    Start,
    Steering,
)
from simulation.traffic.traffic import TIMED, Traffic

LARGEST_DECK = 4096
FEWEST_DRAWS, MOST_DRAWS = 4, 16  # of each session, where they are chosen
DRAWN_CALLS = 200_000  # over all draws
PEER = -1  # as a source: the first call of the latest agent at that depth, in any session
TURN, END, RESTART = range(3)


class First(NamedTuple):
    arrival_us: int
    input_tokens: int
    source: int  # the session that it starts like, or -1
    shared: int


class Call(NamedTuple):
    """Rows count from its session's first call."""

    age_us: int  # if no call took any time
    input_tokens: int
    output_tokens: int
    agent: int  # the row of its first turn
    depth: int
    think_us: int
    source: int  # a row, or PEER
    shared: int
    after: list[int]


class Session(NamedTuple):
    first: First
    calls: list[Call]

    def waits(self, offset: int) -> Iterator[list[int]]:
        """What each call waits for, if the first is in this row."""
        for row, call in enumerate(self.calls):
            before = [] if row == call.agent else [call.source]
            yield [offset + each for each in call.after + before]


class Graphs:
    def __init__(self, stand_in: StandIn, random: np.random.Generator) -> None:
        self._stand_in, self._steering, self._random = stand_in, stand_in.steering, random
        self._decks: dict[tuple[int, str], list[Any]] = {}
        # Of the session that is being grown:
        self._calls: list[Call] = []
        self._depths: set[int] = set()  # at which it has had sub-agents
        self._most = 0

    def grown(self, firsts: Iterator[First], size: int) -> Traffic:
        """`size` calls: of whole sessions but for the last, or the earliest of ongoing traffic."""
        stand_in, sessions, arrived = self._stand_in, list[Session](), list[int]()
        for session in self._sessions(firsts, size * (3 if stand_in.ongoing else 1)):
            start_us = session.first.arrival_us
            if bisect_right(arrived, start_us) >= size:
                break
            sessions.append(session)
            for call in session.calls if stand_in.ongoing else ():
                insort(arrived, start_us + call.age_us)
        return self._traffic(sessions, size)

    def _traffic(self, sessions: list[Session], size: int) -> Traffic:
        stand_in = self._stand_in
        if max(s.first.arrival_us + max(s.calls)[0] for s in sessions) > limits.MAX_SECONDS * 1e6:
            raise BadInput(f"These requests would last over {limits.MAX_SECONDS:g} s.", "workload")
        *columns, after = zip(*chain.from_iterable(each.calls for each in sessions), strict=True)
        ages, prompts, replies, agents, depths, think, sources, shared = np.array(columns, np.int64)
        starts_us, _, models, _ = np.array([each.first for each in sessions]).T
        counts, rows = np.array([len(each.calls) for each in sessions]), np.arange(len(ages))
        heads, waits = np.cumsum(counts) - counts, np.array(list(map(len, after)))
        times, offsets = ages + np.repeat(starts_us, counts), np.repeat(heads, counts)
        peers = turns_before(np.where(agents + offsets == rows, depths, -1))
        sources = np.where(sources == PEER, peers, sources + offsets)
        sources[heads] = np.where(models < 0, -1, heads[models])
        shared = np.minimum(shared, (prompts + replies)[sources]) * (sources >= 0)
        traffic = Traffic(
            prompts,
            replies,
            times if stand_in.has_times else None,
            session_id=agents + offsets,
            think_us=np.full_like(think, TIMED) if stand_in.timed else think,
            request_id=rows,
            after_counts=waits,
            after_ids=np.fromiter(chain.from_iterable(after), np.int64) + np.repeat(offsets, waits),
        )
        order = times.argsort(kind="stable") if stand_in.has_times else rows
        return with_chains(traffic, sources, shared, stand_in.block_tokens).take(order[:size])

    def _sessions(self, firsts: Iterator[First], room: int) -> Iterator[Session]:
        """With this many calls in all."""
        choose = self._stand_in.ages and self._steering == Steering()
        draws = min(max(DRAWN_CALLS // room, FEWEST_DRAWS), MOST_DRAWS)
        while room:
            batch = (
                self._chosen(firsts, room, draws) if choose else [self._drawn(next(firsts), room)]
            )
            for first, calls in batch:
                if kept := calls[:room]:
                    yield Session(first, kept)
                room -= len(kept)

    def _chosen(self, firsts: Iterator[First], room: int, draws: int) -> list[Session]:
        """Of several draws for each session, those that together have the trace's `ages`."""
        stand_in, options, calls = self._stand_in, list[list[Session]](), list[Call]()
        waits = list[list[int]]()
        count = math.ceil(room * stand_in.num_firsts / stand_in.num_requests)
        while len(options) < min(count, FEW_SESSIONS) and len(calls) < 2 * draws * room:
            first = next(firsts)
            options.append([self._drawn(first, room) for _ in range(draws)])
            for each in options[-1]:
                waits += each.waits(len(calls))
                calls += each.calls
        _, prompts, replies, _, _, think, _, shared, _ = zip(*calls, strict=True)
        chosen = best_draws(
            Calls(waits, np.array(think) / 1e6, *np.array([prompts, replies, shared])),
            np.array([[len(each.calls) for each in row] for row in options]),
            stand_in.ages,
            len(options) / stand_in.num_firsts,
        )
        return [row[draw] for row, draw in zip(options, chosen, strict=True)]

    def _drawn(self, first: First, most: int) -> Session:
        self._calls, self._depths, self._most = [], set(), most
        self._agent(0, 0, first.input_tokens, 0, PEER, first.shared, [])
        return Session(first, self._calls)

    def _agent(
        self,
        depth: int,
        age_us: int,
        prompt: int,
        think_us: int,
        source: int,
        shared: int,
        after: list[int],
    ) -> int:
        """Adds its turns and their sub-agents, and gives its last call."""
        calls, levels, steering = self._calls, self._stand_in.levels, self._steering
        deepest = len(levels) - 1
        level, has_children = levels[min(depth, deepest)], depth < deepest + steering.depth
        context = min(round(level.longest * max(steering.turns, 1)), limits.MAX_TOKENS)
        longest = max(context - 1, 1)
        agent, turn, elapsed_ms, prompt = len(calls), 0, 0.0, min(prompt, longest)
        while True:
            row, turn = len(calls), turn + 1
            cell = _in(level.cells, turn=(turn - 1) / steering.turns + 1, tokens=prompt)
            reply = max(min(self._deal(cell, "output_tokens"), context - prompt), 1)
            shared = min(shared, prompt)
            calls.append(Call(age_us, prompt, reply, agent, depth, think_us, source, shared, after))
            if has_children and self._happens(cell, "branches", cell.calls):
                self._children(row, cell, depth + 1, "branch_think_s")

            shared = max(prompt + round(reply * level.reply_share) - level.lost_tokens, 0)
            jumps = self._happens(cell, "jumps", cell.calls - cell.ends - cell.restarts)
            new = self._deal(level, "jump_tokens") if jumps else self._deal(cell, "new_tokens")
            longer = shared + max(round(new / steering.reuse), 1)
            outcome = self._outcome(cell, is_full=longer > longest)
            forks = has_children and depth >= deepest and turn == 1
            if outcome == END and not forks:
                if cell.last_output_tokens:
                    reply = max(min(self._deal(cell, "last_output_tokens"), context - prompt), 1)
                    calls[row] = calls[row]._replace(output_tokens=reply)
                return row
            if len(calls) >= self._most:
                return row
            forks |= has_children and self._happens(cell, "forks", cell.calls - cell.ends)
            after = self._children(row, cell, depth + 1, "fork_think_s") if forks else []
            if len(calls) >= self._most:
                return row
            if outcome == RESTART:
                longer, shared = self._start(level.restarts or level.starts, prompt)
            before_ms = think_us / 1e3 * (turn > 1)
            elapsed_ms += before_ms / steering.turns
            pause = _in(level.pauses, elapsed_ms=elapsed_ms, before_ms=before_ms)
            think_us = self._deal(pause, "restart_think_s" if outcome == RESTART else "think_s")
            age_us = max(calls[each].age_us for each in [row, *after]) + think_us
            source, prompt = row, min(longer, longest)

    def _children(self, parent: int, cell: Cell, depth: int, pause: str) -> list[int]:
        """Starts sub-agents, and gives the last call of each."""
        level: Level = self._stand_in.levels[min(depth, len(self._stand_in.levels) - 1)]
        caller, lasts = self._calls[parent], list[int]()
        for _ in range(max(self._deal(cell if cell.width else level, "width"), 1)):
            if len(self._calls) >= self._most:
                break
            prompt, shared = self._start(level.starts, caller.input_tokens, depth in self._depths)
            self._depths.add(depth)
            source = parent if level.inherits and not lasts else PEER
            think_us = self._deal(level, pause)
            age_us = caller.age_us + think_us
            lasts.append(self._agent(depth, age_us, prompt, think_us, source, shared, [parent]))
        return lasts

    def _start(self, starts: list[Start], before: int, has_peer: bool = False) -> tuple[int, int]:
        start = _below(starts, "tokens", before)
        prompt = max(self._deal(start, "input_tokens"), 1)
        name = "later_share" if has_peer and start.later_share else "reused_share"
        share = 1 - (1 - self._deal(start, name) / 1e6) / self._steering.reuse
        return prompt, max(round(prompt * share), 0)

    def _deal(self, part: Input, name: str) -> int:
        """A whole number from the curve of that name. Seconds and shares come in millionths."""
        if not (deck := self._decks.get((id(part), name))):
            curve: Curve = getattr(part, name)
            size = min(sum(weight for weight, _ in curve), LARGEST_DECK)
            scale = (
                1 if name.endswith("tokens") else self._steering.width if name == "width" else 1e6
            )
            values = values_at(curve, (np.arange(size) + self._random.uniform(0.01, 0.99)) / size)
            deck = self._shuffle(part, name, self._whole(values * scale))
        return int(deck.pop())

    def _happens(self, cell: Cell, name: str, among: int) -> bool:
        if not (count := getattr(cell, name)):
            return False
        if not (deck := self._decks.get((id(cell), name))):
            chances = np.full(np.clip(among, 1, LARGEST_DECK), min(count / max(among, 1), 1))
            deck = self._shuffle(cell, name, self._whole(chances))
        return bool(deck.pop())

    def _outcome(self, cell: Cell, *, is_full: bool) -> int:
        """An agent whose prompt `is_full` takes the next end or restart that the deck has."""
        if not (deck := self._decks.get((id(cell), "ends"))):
            size, ends = min(cell.calls, LARGEST_DECK), cell.ends / self._steering.turns
            counts = self._whole(np.array([ends, cell.restarts]) * size / cell.calls)
            outcomes = np.repeat([END, RESTART, TURN], [*counts, max(size - counts.sum(), 0)])
            deck = self._shuffle(cell, "ends", outcomes)
        if not is_full:
            return int(deck.pop())
        place = next((each for each, outcome in enumerate(deck) if outcome != TURN), None)
        if place is None:
            return RESTART if cell.restarts > cell.ends else END
        return int(deck.pop(place))

    def _whole(self, values: Any) -> Any:
        """Rounded so that their total is kept."""
        totals = np.floor(np.cumsum(values) + self._random.random())
        return np.diff(totals, prepend=0).astype(np.int64)

    def _shuffle(self, part: Input, name: str, values: Any) -> list[Any]:
        deck = self._decks[id(part), name] = self._random.permutation(values).tolist()
        return deck


def _below(parts: list[Any], name: str, value: float) -> Any:
    """Of parts in order, the last that starts at or below the value, or else the first."""
    return parts[max(bisect_right(parts, value, key=attrgetter(name)) - 1, 0)]


def _in(parts: list[Any], **values: float) -> Any:
    """The same, for parts in order of one field and then of another."""
    (outer, first), (inner, second) = values.items()
    wanted = getattr(_below(parts, outer, first), outer), second
    return parts[max(bisect_right(parts, wanted, key=attrgetter(outer, inner)) - 1, 0)]
