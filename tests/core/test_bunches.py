"""Steps that yield several tokens for a request, from a scheduler that drafts."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from simulation.core.costs import MODES
from simulation.core.metrics import statistic, summarize
from simulation.core.simulator import ReplicaGroup, Simulator
from simulation.core.workload import Workload
from tests.core.helpers import ROOMY, flat_costs, requests

SYNC = replace(ROOMY, async_scheduling=False)


class Drafting:
    """Runs every request in every step. After its prompt, request i verifies `drafts[i]`."""

    def __init__(self, workload, drafts, accepted):
        self.workload, self.drafts, self.accepted = workload, drafts, accepted
        self.output = {}

    def has_room(self):
        return True

    def make_room(self):
        pass

    def add(self, index):
        self.output[index] = 0

    def schedule(self, batch):
        for row, (index, output) in enumerate(self.output.items()):
            prompt = self.workload.input_tokens[index]
            batch.request[row], batch.drafts[row] = index, self.drafts[index] if output else 0
            batch.computed[row] = prompt + output - 1 if output else 0
            batch.scheduled[row] = 1 + batch.drafts[row] if output else prompt
        batch.size = size = len(self.output)
        batch.tokens, batch.num_drafts = batch.scheduled[:size].sum(), batch.drafts[:size].sum()

    def update(self, batch):
        for row, index in enumerate(batch.request[: batch.size].tolist()):
            batch.yields[row] = 1 + self.accepted(batch.drafts[row])
            self.output[index] += batch.yields[row]
            if self.output[index] >= self.workload.output_tokens[index]:
                del self.output[index]


def serve(workload, drafts, accepted=lambda drafts: drafts, **costs):
    run = Simulator(workload, [ReplicaGroup(SYNC, flat_costs(10, **costs))], log_steps=True)
    return run.finish([Drafting(workload, drafts, accepted)]), run.ledger


@pytest.mark.parametrize("output", [11, 12, 13])
def test_itl_is_the_gap_between_bunches_and_a_reply_may_end_inside_one(output):
    result, ledger = serve(requests((0, 100, output)), [3])
    assert (result.ttft_ms[0], result.e2e_ms[0]) == approx((10, 40))
    assert result.tpot_ms[0] == approx(30 / (output - 1))
    assert result.itl_counts.sum() == 3
    assert list(summarize(result)["itl_ms"].values()) == approx([10] * 5, rel=1e-3)
    assert (ledger.tokens_out, ledger.num_tokens(0)) == (output, 100 + output)


def test_a_closed_loop_gets_every_token_once_however_many_drafts_are_accepted():
    rng = np.random.default_rng(0)
    workload = Workload(
        input_tokens=[20] * 40, output_tokens=rng.integers(1, 30, 40), concurrency=6
    )
    result, ledger = serve(workload, [4] * 40, lambda drafts: rng.integers(drafts + 1))
    assert ledger.tokens_out == workload.output_tokens.sum()
    assert not ledger.streams["tokens_left"].any()
    assert result.itl_counts.sum() == len(result.step_logs[0].rows) - 40
    assert statistic(result, "itl_ms", "mean") > 2 * statistic(result, "tpot_ms", "p50")
    assert (result.arrival_s[6:] == np.sort(result.finish_s)[:-6]).all()


@pytest.mark.parametrize(("drafts", "mode"), [([3, 3], "full"), ([4, 2], "piecewise")])
def test_rows_that_verify_alike_run_a_full_graph_and_each_draft_needs_logits(drafts, mode):
    result, _ = serve(requests((0, 4, 2), (0, 4, 2)), drafts, head_ms=np.arange(1025))
    steps = result.step_logs[0].steps
    assert steps["tokens"].tolist() == [8, 8]
    assert [MODES[each] for each in steps["mode"]] == ["piecewise", mode]
    assert steps["gpu_ms"] == approx([10 + 2, 10 + 8])


def test_more_logits_than_the_costs_reach_are_refused():
    with pytest.raises(ValueError, match="head_ms must reach"):
        serve(requests((0, 4, 2)), [1024])
