"""Drafts that were not measured are priced in line with those that were."""

from typing import Any

import numpy as np
import pytest

from profiling.costs import snapshot
from profiling.costs.configuration import Configuration
from profiling.costs.coverage import coverage_of
from profiling.costs.drafts import HOST_SPECULATE, REJECTION
from profiling.costs.formats import ESTIMATED, MEASURED
from profiling.costs.sourcing import Origin
from profiling.costs.stores import shipped_store

QWEN, LLAMA = "Qwen/Qwen3-8B", "meta-llama/Llama-3.1-8B"
DECODE = [{"mode": "full", "requests": 8, "tokens": 32}]


def origin(op: str, model: str, **settings: Any) -> Origin:
    configuration = Configuration.of(model, "H100-SXM", **settings)
    parts = coverage_of(configuration, snapshot.current(shipped_store())).parts()
    return next(part.origin for part in parts if part.operation.signature.op == op)


@pytest.mark.parametrize(
    "draft",
    [{"speculation": "eagle3"}, {"speculation": "draft_model", "draft_model": "Qwen/Qwen3-0.6B"}],
)
def test_each_pass_adds_to_the_hosts_time_on_both_sides_of_the_measured(
    draft: dict[str, str],
) -> None:
    origins = [origin(HOST_SPECULATE, QWEN, draft_passes=n, **draft) for n in (1, 2, 3, 4, 7)]
    assert [each.source for each in origins[1:4]] == [ESTIMATED, MEASURED, ESTIMATED]
    ms = np.array([each.model.predict(DECODE)[0] for each in origins])
    assert (np.diff(ms) > 0).all()
    assert 2 / 3 * 0.9 < ms[1] / ms[2] < ms[3] / ms[2] < 4 / 3 * 1.1


@pytest.mark.parametrize(("model", "method"), [(LLAMA, "eagle3"), (QWEN, "eagle")])
def test_a_like_head_costs_the_host_about_the_same(model: str, method: str) -> None:
    measured = origin(HOST_SPECULATE, QWEN, speculation="eagle3", draft_passes=3)
    other = origin(HOST_SPECULATE, model, speculation=method, draft_passes=3)
    assert other.source == ESTIMATED
    assert other.model.predict(DECODE) == pytest.approx(measured.model.predict(DECODE), rel=0.15)


def test_rejecting_costs_about_the_same_for_a_like_vocabulary() -> None:
    measured, other = (
        origin(REJECTION, model, speculation="ngram", sampling="greedy") for model in (QWEN, LLAMA)
    )
    assert (measured.source, other.source) == (MEASURED, ESTIMATED)
    sizes = [{"requests": n} for n in (4, 32, 256)]
    assert other.model.predict(sizes) == pytest.approx(measured.model.predict(sizes), rel=0.3)
