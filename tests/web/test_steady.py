"""Sustained traffic is judged on its steady state. Long plain runs give the right values."""

import csv
import io

import numpy as np
import pytest

from simulation.api import answers
from simulation.comparing import table
from simulation.comparing.columns import columns_of
from simulation.config import Config
from simulation.core.metrics import summarize
from simulation.core.simulator import simulate
from simulation.core.workload import Workload
from simulation.deployment import resolve
from simulation.models import Comparison
from simulation.predict import predict
from simulation.slo import Slo
from simulation.traffic.spec import WorkloadSpec
from tests.web.bodies import COMPARISONS, SIMULATIONS, config, sustained, synthetic

pytestmark = pytest.mark.usefixtures("tiny", "brief")

SMALL = config(args={"max_num_seqs": 16})
VARIED = {"output_tokens": {"distribution": "exponential", "mean": 20}}
REALISTIC = VARIED | {"input_tokens": {"distribution": "uniform", "min": 200, "max": 4000}}
LOOSE = {"tpot_ms": {"p99": 10_000}}


def plain(given, **traffic):
    """Every replica, from an idle start to the last token."""
    deployment = resolve(Config(**given))
    requests = WorkloadSpec(**sustained(**traffic)).build()
    fleet = deployment.config.model_dump(include={"replicas", "router"})
    return simulate(requests, deployment.settings, deployment.step_costs(), **fleet)


def capacity(**traffic):
    """The pace of first tokens in the middle of a run that is a little too fast for one replica."""
    traffic |= {"num_requests": 8000, "burstiness": 1}
    rate = summarize(plain(SMALL, concurrency=64, **traffic))["requests_per_s"]
    start_s, end_s = np.percentile(plain(SMALL, rate=1.2 * rate, **traffic).first_token_s, [20, 90])
    return float(0.7 * 8000 / (end_s - start_s))


def steady(given=SMALL, **traffic):
    return predict(Config(**given), WorkloadSpec(**sustained(**traffic)).demand()).metrics


def simulated(api, given=SMALL, *, workload, **body):
    response = api.post(SIMULATIONS, {"config": given, "workload": workload, **body})
    assert response.status_code == 201, response.json()
    answers.Simulation.model_validate(response.json())
    return response.json()


@pytest.mark.parametrize(
    ("fleet", "traffic"),
    [
        ({}, VARIED),
        ({}, VARIED | {"burstiness": 0.05}),
        ({}, {"output_tokens": 600}),
        ({"replicas": 1024}, {"output_tokens": {"distribution": "uniform", "min": 1, "max": 200}}),
        ({"replicas": 40, "router": "least_loaded"}, VARIED),
        (
            {"replicas": 3, "router": "prefix_affinity"},
            VARIED | {"prefix_tokens": 96, "num_prefixes": 9},
        ),
    ],
)
def test_overload_is_told_from_a_few_percent_either_side_of_capacity(fleet, traffic):
    most = capacity(**traffic) * fleet.get("replicas", 1)
    under, over = (steady(SMALL | fleet, rate=most * load, **traffic) for load in (0.96, 1.04))
    assert (under["overloaded"], over["overloaded"]) == (False, True)
    assert under["requests_per_s"] == pytest.approx(0.96 * most)
    assert over["requests_per_s"] == pytest.approx(most, rel=0.025)


def test_a_run_that_ends_before_a_queue_forms_is_still_overloaded(api):
    traffic = VARIED | {"rate": 1.05 * capacity(**VARIED), "num_requests": 100}
    slo = {"ttft_ms": {"p99": 200}}
    batch = simulated(api, workload=synthetic(**traffic), slo=slo)
    answer = simulated(api, workload=sustained(**traffic), slo=slo, include_requests=True)
    assert batch["meets_slo"] and not batch["metrics"]["overloaded"]
    assert "steady_metrics" not in batch
    assert answer["metrics"] == batch["metrics"] | {"overloaded": True}
    assert answer["meets_slo"] is False and answer["steady_metrics"]["ttft_ms"]["p99"] > 200
    assert answer["bottleneck"].startswith("Overloaded") and len(answer["requests"]) == 100


def test_overload_fails_an_slo_that_bounds_only_tpot(api):
    rates = capacity(**VARIED) * np.array([0.5, 0.98, 5])
    found = [
        simulated(api, workload=sustained(rate=x, **VARIED), slo=LOOSE) for x in rates.tolist()
    ]
    verdicts = [(each["meets_slo"], each["near_limit"]) for each in found]
    assert verdicts == [(True, False), (True, True), (False, False)]
    assert simulated(api, workload=sustained())["meets_slo"] is None


@pytest.mark.parametrize(
    "fleet", [{}, {"replicas": 24}, {"replicas": 64, "router": "least_loaded"}]
)
def test_the_steady_figures_are_those_of_a_long_run_of_every_replica(fleet):
    traffic = REALISTIC | {"rate": 0.7 * capacity(**REALISTIC) * fleet.get("replicas", 1)}
    found = steady(SMALL | fleet, **traffic)
    long = summarize(plain(SMALL | fleet, num_requests=40_000, seed=1, **traffic))
    for metric in ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"):
        for statistic, within in (("mean", 0.05), ("p50", 0.05), ("p99", 0.2)):
            assert found[metric][statistic] == pytest.approx(long[metric][statistic], rel=within)


@pytest.mark.parametrize("replicas", [1, 20])
def test_a_closed_loop_runs_many_turns_for_each_client(replicas):
    fleet, traffic = SMALL | {"replicas": replicas}, VARIED | {"concurrency": 2000}
    found, long = steady(fleet, **traffic), plain(fleet, num_requests=30_000, **traffic)
    assert found["ttft_ms"]["p50"] == pytest.approx(np.median(long.ttft_ms[4000:]), rel=0.03)
    assert found["requests_per_s"] == pytest.approx(replicas * capacity(**VARIED), rel=0.05)
    assert not found["overloaded"]


def test_a_very_low_rate_on_many_replicas_gives_the_latency_of_a_request_alone():
    found = steady(SMALL | {"replicas": 1024}, rate=1e-6)
    alone = plain(SMALL, num_requests=1)
    assert found["ttft_ms"]["p99"] == pytest.approx(alone.ttft_ms[0], rel=0.01)
    assert found["requests_per_s"] == pytest.approx(1e-6)


def test_the_prefix_cache_is_warm_in_the_steady_state():
    found = steady(SMALL | {"replicas": 50}, rate=500, prefix_tokens=192, num_prefixes=1000)
    assert found["prefix_cache_hit_rate"] == pytest.approx(192 / 200, abs=0.01)


@pytest.mark.parametrize("given", [{}, {"num_requests": 1000}])
def test_cost_per_token_at_one_load_for_each_replica_does_not_depend_on_their_number(api, given):
    lengths = {"output_tokens": {"distribution": "lognormal", "mean": 60, "std": 60}}
    rate, costs = 0.6 * capacity(**lengths), []
    for replicas in (1, 10, 100):
        body = {
            "configs": [SMALL | {"replicas": replicas}],
            "workload": sustained(rate=rate * replicas, **lengths, **given),
            "gpu_prices": {"H100-SXM": 3.6},
        }
        costs.append(api.post(COMPARISONS, body).json()["results"][0]["cost_per_million_tokens"])
    assert costs == pytest.approx([1000 / (60 * rate)] * 3, rel=0.02)


def test_a_verdict_that_another_seed_would_turn_is_near_the_limit(api):
    traffic = VARIED | {"rate": 0.9 * capacity(**VARIED)}
    drawn = [steady(seed=seed, **traffic)["ttft_ms"]["p99"] for seed in range(4)]
    assert len(set(drawn)) == 4 and steady(seed=3, **traffic)["ttft_ms"]["p99"] == drawn[3]
    slo = {"ttft_ms": {"p99": float(np.median(drawn))}}
    found = [simulated(api, workload=sustained(seed=n, **traffic), slo=slo) for n in range(4)]
    assert {each["meets_slo"] for each in found} == {True, False}
    assert all(each["near_limit"] for each in found)


def test_the_draw_of_the_traffic_widens_the_band():
    traffic = sustained(rate=0.5 * capacity(**VARIED), burstiness=0.02, **VARIED)
    prediction = predict(Config(**SMALL), WorkloadSpec(**traffic).demand())
    assert prediction.metrics["error_band"]["ttft_ms"] > 0.1
    assert prediction.uncertainties["ttft_ms"].draw_error > 0.1


def test_with_no_count_the_requests_and_exports_are_those_of_the_steady_state(api):
    fleet, workload = SMALL | {"replicas": 10}, sustained(rate=1000, **VARIED)
    answer = simulated(api, fleet, workload=workload, include_requests=True)
    metrics, times = answer["metrics"], [each["ttft_ms"] for each in answer["requests"]]
    assert "steady_metrics" not in answer and len(times) == metrics["completed"]
    assert np.percentile(times, 99) == pytest.approx(metrics["ttft_ms"]["p99"])

    compared = api.post(COMPARISONS, {"configs": [fleet], "workload": workload}).json()
    export = f"{COMPARISONS}{compared['id']}/export/"
    text = b"".join(api.get(f"{export}requests.csv/").streaming_content).decode()
    assert [float(row["ttft_ms"]) for row in csv.DictReader(io.StringIO(text))] == times
    assert b"decode" in b"".join(api.get(f"{export}perfetto.json/").streaming_content)
    assert "Sustained traffic of 200 tokens in" in api.get(compared["url"]).text


def test_the_timeline_counts_the_replicas_that_were_not_simulated():
    demand = WorkloadSpec(**sustained(rate=5000)).demand()
    prediction = predict(Config(**SMALL, replicas=50), demand)
    in_flight = 5000 * prediction.metrics["e2e_ms"]["mean"] / 1e3  # Little's law
    assert prediction.timeline.running.mean() == pytest.approx(in_flight, rel=0.25)


def test_the_page_and_the_summary_show_the_steady_figures_beside_the_given_requests(api):
    workload = sustained(rate=1.2 * capacity(**VARIED), num_requests=40, **VARIED)
    body = {"configs": [SMALL, SMALL | {"replicas": 2}], "workload": workload, "slo": LOOSE}
    answer = api.post(COMPARISONS, body).json()
    page = api.get(answer["url"]).text
    assert 'data-row="TTFT, steady p99"' in page and 'data-row="TTFT p99"' in page
    assert "B meets p99 TPOT" in page and "A is overloaded" in page
    summary = api.get(f"{COMPARISONS}{answer['id']}/export/summary.csv/").streaming_content
    row = next(csv.DictReader(io.StringIO(b"".join(summary).decode())))
    expected = answer["results"][0]["steady_metrics"]["ttft_ms"]["p99"]
    assert (float(row["steady_ttft_ms_p99"]), row["meets_slo"]) == (expected, "False")


@pytest.mark.parametrize("pace", [{}, {"concurrency": 3}, {"num_requests": 5}])
def test_traffic_that_is_rejected_whole_has_no_band(api, pace):
    workload = sustained(input_tokens=9000, **pace)
    answer = simulated(api, workload=workload, slo=LOOSE)
    assert answer["metrics"]["error_band"] is None and not answer["metrics"]["overloaded"]
    assert (answer["meets_slo"], answer["near_limit"]) == (False, None)
    compared = api.post(COMPARISONS, {"configs": [SMALL] * 2, "workload": workload, "slo": LOOSE})
    assert "±" not in api.get(compared.json()["url"]).text.partition('id="table"')[2]
    assert api.get(f"{compared['Location']}load/").json()["results"] == [None, None]


def test_more_clients_than_can_be_run_until_steady_are_refused_at_once(api):
    response = api.post(SIMULATIONS, {"config": SMALL, "workload": sustained(concurrency=10**6)})
    assert response.status_code == 400 and "`sustained` to false" in response.json()["detail"]


def test_a_window_holds_only_its_own_requests_gaps():
    deployment = resolve(Config(**SMALL))
    requests = Workload(input_tokens=[9] * 3, output_tokens=[5, 7, 11], arrival_s=[0, 0, 0])
    run = simulate(requests, deployment.settings, deployment.step_costs(), window=slice(1, 2))
    metrics = summarize(run.of_window())
    assert run.itl_counts.sum() == 6 and metrics["completed"] == 1
    assert metrics["itl_ms"]["mean"] == pytest.approx(metrics["tpot_ms"]["mean"])


@pytest.mark.parametrize(("limit", "is_rejected"), [(3000, True), (8192, False)])
def test_a_rare_request_that_is_too_long_counts_whatever_the_seed(limit, is_rejected):
    lengths = {"distribution": "lognormal", "mean": 200, "std": 160}  # 1 in 50,000 is over 3,000.
    given = config(args={"max_model_len": limit})
    found = {steady(given, input_tokens=lengths, seed=seed)["rejected"] > 0 for seed in range(3)}
    assert found == {is_rejected}


def test_the_table_puts_no_figure_on_a_wait_that_grows_and_no_doubt_on_a_price(api):
    configs = [SMALL | {"replicas": count} for count in (20, 1, 21)]
    body = {"configs": configs, "workload": sustained(rate=2 * capacity())}
    columns = columns_of(Comparison.objects.get(id=api.post(COMPARISONS, body).json()["id"]))
    (ttft, *_), (tpot, *_), *_ = table.latency_rows(columns, Slo(), None)
    assert (ttft.cells[1].text, ttft.cells[1].change) == ("unbounded", "")
    assert tpot.cells[1].change and float(tpot.cells[1].text) > 0
    cost = table.total_rows(columns)[-1].cells[2]
    assert (cost.change, cost.tone) == ("+5%", "bad")
