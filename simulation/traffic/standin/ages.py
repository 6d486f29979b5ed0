"""The load that sessions bring as they age, in a measure that needs no model or GPU.

A few sessions have chance features that tables average away, such as heavy sub-agents at the very
start. Those decide when a cache overflows, so drawn sessions are chosen to have the same load.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simulation.traffic.standin.curves import rounded
from simulation.traffic.standin.description import SMALLEST_GROUP, Age
from simulation.traffic.traffic import Floats, Integers

EDGES_S = 30 * 2 ** np.arange(11)
REPLY_TOKEN_S, NEW_TOKEN_S = 0.02, 1e-4  # about what a token takes on a busy server
IDLE_S = 300  # A history that waits longer is taken to have left the cache.
TOTAL_WEIGHT = 4  # of the number of calls, so that the last session is seldom cut short
ROUNDS = 8
MEANS = ("new_tokens", "held_token_s", "input_tokens", "attended_pairs", "running_token_s")


class Calls(NamedTuple):
    waits: Sequence[Sequence[int]]  # the earlier calls that each waits for
    think_s: Floats
    prompts: Integers
    replies: Integers
    shared: Integers

    def ages_s(self) -> Floats:
        """When each is sent, since its session began."""
        lasts = self.replies * REPLY_TOKEN_S + (self.prompts - self.shared) * NEW_TOKEN_S
        ages, lasts_s = self.think_s.tolist(), lasts.tolist()
        for row, others in enumerate(self.waits):
            ages[row] += max((ages[other] + lasts_s[other] for other in others), default=0)
        return np.array(ages)

    def sums(self, group_of: Integers, groups: int) -> Floats:
        """For each group: its calls, and its total of each of MEANS."""
        new, running = self.prompts - self.shared, self.prompts * (self.replies * REPLY_TOKEN_S)
        held = running + self.shared * (self.think_s * (self.think_s < IDLE_S))
        figures = None, new, held, self.prompts, new * (self.shared + new / 2), running
        return np.column_stack([np.bincount(group_of, each, groups) for each in figures])


def ages_of(calls: Calls) -> list[dict[str, Any]]:
    ages_s = calls.ages_s()
    edges, start, size = [0], 0, len(ages_s)
    for edge in EDGES_S.tolist():
        end = int((ages_s < edge).sum())
        if min(end - start, size - end) >= SMALLEST_GROUP:
            edges.append(edge)
            start = end
    sums = calls.sums(np.searchsorted(edges[1:], ages_s, side="right"), len(edges))
    return [
        {"from_s": edge, "calls": round(count)}
        | {name: rounded(total / count) for name, total in zip(MEANS, totals, strict=True)}
        for edge, (count, *totals) in zip(edges, sums.tolist(), strict=True)
    ]


def best_draws(calls: Calls, sizes: Integers, ages: list[Age], share: float) -> Integers:
    """`sizes` has a row for each session and a column for each of its draws, which `calls` holds
    end to end. Gives a draw for each, so that together they bring this share of the `ages`.
    """
    sessions, draws = sizes.shape
    band = np.searchsorted([age.from_s for age in ages[1:]], calls.ages_s(), side="right")
    group_of = np.repeat(np.arange(sizes.size), sizes.ravel()) * len(ages) + band
    loads = calls.sums(group_of, sizes.size * len(ages)).reshape(sessions, draws, len(ages), -1)
    means = np.array([[1, *(getattr(age, name) for name in MEANS)] for age in ages], float)
    # Totals up to each age, so that load which comes a little early or late costs little.
    wanted = np.cumsum(means * [[age.calls] for age in ages], axis=0)
    given = ~np.isnan(wanted)
    loads = np.dstack([loads.cumsum(axis=2)[:, :, given], sizes])
    scale = np.sqrt(loads.var(axis=1).sum(axis=0)) + 1
    scale[-1] /= TOTAL_WEIGHT
    loads /= scale
    chosen = np.zeros(sessions, np.int64)
    excess = loads[:, 0].sum(axis=0) - np.append(wanted[given], wanted[-1, 0]) * share / scale
    for session in list(range(sessions)) * ROUNDS:
        options = excess - loads[session, chosen[session]] + loads[session]
        chosen[session] = np.square(options).sum(axis=1).argmin()
        excess = options[chosen[session]]
    return chosen
