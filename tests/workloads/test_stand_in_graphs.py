"""Stand-ins of sessions and call graphs."""

import json
from dataclasses import replace

import numpy as np
import pytest

from simulation.inputs import BadInput
from simulation.traffic.sharing import reuse
from simulation.traffic.spec import WorkloadSpec
from simulation.traffic.standin.description import StandIn, Steering
from simulation.traffic.standin.fitting import fit
from simulation.traffic.standin.generating import generate
from simulation.traffic.traffic import first_rows
from tests.workloads.files import bench_result, bursty_traffic, json_lines, load
from tests.workloads.test_waits import otlp, spans


def agents(count=40):
    """Six turns each, and three sub-agents of two turns between the second and the third."""
    random, rows = np.random.default_rng(0), []

    def run(name, turns, prompt, waits):
        for turn in range(turns):
            reply, think = int(random.integers(20, 200)), random.exponential(3)
            row = {"id": f"{name}.{turn}", "session_id": name, "after": waits.get(turn)}
            rows.append(row | {"input_tokens": prompt, "output_tokens": reply, "think_s": think})
            prompt += reply + int(random.integers(100, 400))

    for each in range(count):
        helpers = [f"{each}{letter}" for letter in "abc"]
        run(f"{each}", 6, int(random.integers(2000, 3000)), {2: [f"{h}.1" for h in helpers]})
        for helper in helpers:
            run(helper, 2, int(random.integers(400, 600)), {0: [f"{each}.1"]})
    return json_lines(rows)


@pytest.fixture(scope="module")
def original():
    return load(agents()).traffic


def shape(traffic):
    sessions = traffic.sessions()
    assert (sessions.awaited < sessions.waiters).all()
    forks = np.bincount(traffic.after_ids)
    return {
        "calls": len(traffic) / len(sessions),
        "agents": len(np.unique(traffic.session_id)) / len(sessions),
        "joins": np.count_nonzero(sessions.num_waits > 1) / len(sessions),
        "width": forks[forks > 1].mean(),
        "think_s": sessions.think_s[sessions.num_waits > 0].mean(),
        "input": traffic.input_tokens.mean(),
        "output": traffic.output_tokens.mean(),
        "new": (traffic.input_tokens - reuse(traffic).tokens).mean(),
    }


@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_turns_forks_joins_and_reuse(original, seed):
    traffic = generate(fit(original), len(original), seed)
    assert len(traffic) == len(original)
    assert shape(traffic) == pytest.approx(shape(original), rel=0.06)
    longest = [(each.input_tokens + each.output_tokens).max() for each in (traffic, original)]
    assert longest[0] <= longest[1]  # A model that serves one must serve the other.


@pytest.fixture(scope="module")
def explorers():
    """Twelve long sessions. Each begins with three sub-agents, and later starts one lighter one.
    A sub-agent shares its start with the others of its session, and ends with a long report."""
    random, rows = np.random.default_rng(0), []

    def add(agent, prompt, cached, reply, after=()):
        row = {"id": f"r{len(rows)}", "session_id": agent, "after": list(after), "think_s": 10}
        rows.append(row | {"input_tokens": prompt, "cached_tokens": cached, "output_tokens": reply})
        return row["id"]

    def explore(agent, caller, cached, growth):
        prompt, after = 1280, [caller]
        for reply in [50] * int(random.integers(2, 8)) + [2000]:
            last = add(agent, prompt, cached, reply, after)
            prompt, cached, after = prompt + int(growth * random.uniform(0.2, 1.8)), prompt, []
        return last

    for each in range(12):
        prompt, cached, waits = 4000, 0, []
        for turn in range(100):
            caller = add(f"s{each}", prompt, cached, 50, waits)
            prompt, cached = prompt + (20_000 if turn == 7 * each + 9 else 100), prompt
            width, growth = {0: (3, 2000), 60: (1, 1200)}.get(turn, (0, 0))
            waits = [
                explore(f"s{each}.{turn}.{n}", caller, 1024 * bool(turn or n), growth)
                for n in range(width)
            ]
    return load(json_lines(rows)).traffic


def cut(traffic):
    """Each call's turn, whether it is a sub-agent's, and the turn of the call that started it."""
    sessions = traffic.sessions()
    is_nested = traffic.session_id != traffic.session_id[first_rows(*[sessions.session] * 2)]
    callers = np.zeros(len(traffic), int)
    starts = is_nested[sessions.waiters] & (sessions.turn[sessions.waiters] == 0)
    callers[traffic.session_id[sessions.waiters[starts]]] = sessions.turn[sessions.awaited[starts]]
    return sessions.turn, is_nested, callers[traffic.session_id]


def test_it_keeps_when_sub_agents_start_what_they_share_and_how_they_end(explorers):
    traffic = generate(fit(explorers), len(explorers), seed=0)
    turn, is_nested, caller = cut(traffic)
    heads = is_nested & (turn == 0)
    assert np.count_nonzero(heads & (caller == 0)) == 3 * len(traffic.sessions())
    assert np.count_nonzero(reuse(traffic).tokens[heads] == 0) == len(traffic.sessions())
    is_last = np.append(np.diff(traffic.session_id) != 0, True)
    assert (traffic.output_tokens[is_nested & ~is_last] < 1000).mean() > 0.99
    assert traffic.output_tokens[is_nested & is_last].mean() == pytest.approx(2000, rel=0.1)


def test_it_keeps_rare_large_prompts(explorers):
    traffic = generate(fit(explorers), 3 * len(explorers), seed=0)
    new = traffic.input_tokens - reuse(traffic).tokens
    assert np.count_nonzero(new > 10_000) == pytest.approx(3 * 12, rel=0.3)


def test_few_sessions_are_chosen_to_have_the_load_that_tables_miss(explorers):
    def early_load(traffic):
        _, is_nested, caller = cut(traffic)
        early = is_nested & (caller == 0)
        return (traffic.input_tokens * traffic.output_tokens)[early].sum() / len(traffic)

    def error(stand_in):
        drawn = [generate(stand_in, len(explorers), seed) for seed in range(2)]
        return np.mean([abs(early_load(each) / early_load(explorers) - 1) for each in drawn])

    stand_in = fit(explorers)
    assert min(age.calls for age in stand_in.ages) >= 10
    assert error(stand_in) < 0.05 < error(stand_in.model_copy(update={"ages": []}))


def test_sessions_age_while_they_are_served():
    turn = {"input_tokens": 1000, "cached_tokens": 0, "output_tokens": 2000, "think_s": 0}
    rows = [turn | {"session_id": f"s{each}"} for each in range(20) for _ in range(5)]
    ages = fit(load(json_lines(rows)).traffic).ages  # A turn is taken to last 40 s.
    assert [(age.from_s, age.calls) for age in ages] == [(0, 20), (30, 20), (60, 20), (120, 40)]
    assert {(age.running_token_s, age.attended_pairs) for age in ages} == {(40_000, 500_000)}


def test_sessions_are_chosen_by_whichever_loads_their_ages_give(explorers):
    def attended_pairs(scale):
        stored = fit(explorers).model_dump()
        for age in stored["ages"]:
            pairs = age.pop("attended_pairs")
            del age["running_token_s"], age["input_tokens"]
            age |= {"attended_pairs": scale * pairs} if scale else {}
        traffic = generate(StandIn.model_validate(stored), len(explorers), seed=0)
        shared = reuse(traffic).tokens
        return (np.square(traffic.input_tokens) - np.square(shared)).sum()

    assert 1.1 * attended_pairs(0.5) < attended_pairs(None) < attended_pairs(2) / 1.1


@pytest.mark.parametrize(
    "steering, figure, factor",
    [
        ({"turns": 2}, "calls", (1.7, 3.2)),
        ({"width": 2}, "width", (1.9, 2.1)),
        ({"depth": 1}, "agents", (3, 3.5)),
    ],
)
def test_it_can_be_made_longer_wider_and_deeper(original, steering, figure, factor):
    traffic = generate(fit(original, steering=Steering(**steering)), 3000, seed=0)
    assert factor[0] < shape(traffic)[figure] / shape(original)[figure] < factor[1]


def test_it_can_be_given_more_reuse_with_sessions_or_without(original):
    more = Steering(reuse=4)
    drawn = generate(fit(original, steering=more), len(original), seed=0)
    assert shape(drawn)["new"] < 0.4 * shape(original)["new"]
    drawn = generate(fit(bursty_traffic(), steering=more), 1000, seed=0)
    assert reuse(drawn).tokens.sum() / drawn.input_tokens.sum() == pytest.approx(0.75, abs=0.1)


def test_any_steering_gives_as_many_valid_calls_as_are_asked_for(original):
    stand_in = fit(original, steering=Steering(turns=100, depth=8, width=100))
    for size in (1, 500):
        assert len(WorkloadSpec(stand_in=stand_in, num_requests=size, rate=1).build()) == size


def test_spans_with_no_sessions_keep_their_graphs_and_their_rate():
    original = load("".join(otlp(spans(trace)) for trace in range(30))).traffic
    traffic = generate(fit(original), len(original), seed=0)
    wanted = {**shape(replace(original, session_id=np.arange(len(original)))), "agents": 3}
    assert shape(traffic) == pytest.approx(wanted, rel=0.15)
    assert traffic.duration_s == pytest.approx(original.duration_s, rel=0.1)


def test_a_log_that_was_cut_from_ongoing_sessions_keeps_its_load():
    random = np.random.default_rng(0)
    rows = [
        {"arrival_s": at, "session_id": start, "input_tokens": 200 * turn, "output_tokens": 9}
        for start in range(-600, 600)
        for turn, at in enumerate(start + random.exponential(40, random.geometric(0.2)).cumsum(), 1)
        if 0 <= at < 600
    ]
    original = load(
        json_lines(row | {"session_id": f"s{row['session_id']}"} for row in rows)
    ).traffic
    traffic = generate(fit(original), len(original), seed=0)
    assert traffic.duration_s == pytest.approx(original.duration_s, rel=0.05)
    assert len(traffic.sessions()) == pytest.approx(len(original.sessions()), rel=0.05)


def test_too_few_sessions_to_hide_in_are_refused():
    with pytest.raises(BadInput, match="at least 10 sessions"):
        fit(load(agents(9)).traffic)


def test_the_api_steers_it_and_a_rate_counts_its_sessions(api, upload):
    url = f"/api/v1/workloads/{upload(agents()).json()['id']}/stand-in/"
    stand_in = api.get(url, {"width": 2}).json()
    assert upload(json.dumps(stand_in), num_requests=1800).json()["num_sessions"] in range(95, 106)
    workload = WorkloadSpec(stand_in=stand_in, num_requests=1800, rate=2).build()
    assert len(workload.sessions) / np.ptp(workload.arrival_s) == pytest.approx(2, rel=0.05)
    assert "only 40 sessions" in WorkloadSpec(stand_in=stand_in, rate=2).warnings()[0]
    assert api.get(url, {"depth": 99}).json()["errors"][0]["field"] == "depth"


def test_it_keeps_a_closed_loops_clients(api, upload):
    totals = {"completed": 60, "total_input_tokens": 6000, "total_output_tokens": 600}
    result = bench_result(request_rate="inf", max_concurrency=4, input_lens=None, **totals)
    url = f"/api/v1/workloads/{upload(result).json()['id']}/stand-in/"
    stand_in = api.get(url).json()
    assert WorkloadSpec(stand_in=stand_in).build().concurrency == 4
    assert WorkloadSpec(stand_in=stand_in, rate=3).build().concurrency is None
    assert upload(json.dumps(stand_in)).json()["concurrency"] == 4
    assert "no sessions" in api.get(url, {"turns": 2}).json()["detail"]


def test_one_of_the_first_version_still_opens():
    band = {"input_tokens": [[50, 640]], "output_tokens": [[50, 9]], "reused_share": [[50, 0.5]]}
    stand_in = StandIn.model_validate(
        {
            "format": "traffic-stand-in",
            "version": 1,
            "phases": [{"requests": 50, "input_tokens": 640}],
            "bands": [band],
            "prefixes": [{"tokens": 320, "distance": [[49, 1]]}],
        }
    )
    assert reuse(generate(stand_in, 50, seed=0)).tokens.tolist() == [0] + [320] * 49


def test_one_of_the_second_version_needs_none_of_its_optional_keys():
    lengths = {"input_tokens": [[10, 640]], "output_tokens": [[10, 9]]}
    cell = {"calls": 10, "output_tokens": [[10, 9]], "new_tokens": [[10, 64]]}
    level = {name: [[10, 2]] for name in ("fork_think_s", "branch_think_s", "width")} | {
        "starts": [{"input_tokens": [[10, 320]], "reused_share": [[10, 0.5]]}],
        "pauses": [{"think_s": [[10, 1]], "restart_think_s": [[10, 1]]}],
        "longest": 1000,
    }
    cells = [cell | {"forks": 10}, cell | {"turn": 2, "ends": 10}], [cell | {"ends": 10}]
    stand_in = StandIn.model_validate(
        {
            "format": "traffic-stand-in",
            "version": 2,
            "phases": [{"requests": 10, "input_tokens": 640}],
            "bands": [lengths],
            "levels": [level | {"cells": each} for each in cells],
        }
    )
    traffic = generate(stand_in, 8, seed=0)
    assert traffic.input_tokens.tolist() == [640, 320, 320, 704] * 2
    assert reuse(traffic).tokens.tolist() == [0, 0, 160, 640, 0, 160, 160, 640]
