"""Several engines on one GPU, in a simulation and in a plan."""

import csv
import io
import json

import pytest
from django.core.management import CommandError, call_command

from profiling.costs import time_slicing
from profiling.costs.stores import shipped_store
from profiling.latency.planner import make_plan
from profiling.latency.results import Importer
from simulation import tasks
from simulation.api.answers import Simulation
from simulation.colocation import colocate
from simulation.config import Config
from simulation.memory_split import resolve_together
from simulation.slo import Slo
from simulation.traffic.spec import WorkloadSpec
from tests.fleets.test_plans import FLEETS, PRICES, WINDOW_S, body, plan, service
from tests.latency import fixtures
from tests.latency.made_up import results
from tests.web.bodies import SIMULATIONS, config, simulation, sustained, synthetic

GIB = 2**30
SMALL, LARGE = "Qwen/Qwen3-0.6B", "meta-llama/Meta-Llama-3.1-8B"


def simulated(api, *others, **own):
    answer = api.post(SIMULATIONS, simulation(shares_gpu_with=list(others), **own))
    if answer.status_code == 202:
        tasks.run_queued("simulation.Simulation", answer.json()["id"])
        answer = api.get(answer["Location"])
    assert Simulation.model_validate(answer.json()).status == "done", answer.json()
    return answer.json()


def test_a_neighbour_slows_an_engine_and_both_answers_can_be_posted_again(api):
    alone, both = simulated(api), simulated(api, simulation(slo={"tpot_ms": {"p50": 1e-3}}))
    (other,) = both["shares_gpu_with"]
    assert "shares_gpu_with" not in alone and other["meets_slo"] is False
    assert both["metrics"]["e2e_ms"]["mean"] > 1.1 * alone["metrics"]["e2e_ms"]["mean"]
    assert both["cost_per_hour"] + other["cost_per_hour"] == alone["cost_per_hour"]
    assert both["num_gpu_blocks"] < alone["num_gpu_blocks"] / 2
    assert both["launch_command"] != other["launch_command"]  # They need a port each.
    again = simulated(api, simulation(config=other["config"]), config=both["config"])
    assert (again["metrics"], again["config"]) == (both["metrics"], both["config"])


def test_only_a_steady_state_has_the_error_of_a_draw():
    together = colocate([Config(model=LARGE, gpu="H100-SXM")] * 2, shipped_store())
    shape = {"input_tokens": 500, "output_tokens": 8}
    burst, steady = (
        together.predict([WorkloadSpec.model_validate({"synthetic": shape | pace}).demand()] * 2)[0]
        for pace in ({"rate": 1e4, "num_requests": 60, "sustained": False}, {"rate": 5})
    )
    assert burst.uncertainties["ttft_ms"].draw_error == 0
    assert steady.uncertainties["ttft_ms"].draw_error > 0
    assert burst.metrics["error_band"]["ttft_ms"] < 0.2


def test_time_slices_are_an_estimate_until_they_are_measured(api):
    before = simulated(api, simulation())
    made, importer = make_plan([fixtures.TINY], also=[time_slicing.OPERATION]), Importer()
    facts = {"facts": {"time_slicing": {"slice_ms": 1, "switch_ms": 2}}}
    for line in results(made.as_json(), run="slices"):
        importer.add(line | facts if "points" in line else line)
    after = simulated(api, simulation())
    assert (before["source"], after["source"]) == ("estimated", "measured")
    assert "--only time_slice" in " ".join(before["warnings"])
    assert after["metrics"]["error_band"]["ttft_ms"] < before["metrics"]["error_band"]["ttft_ms"]
    assert after["metrics"]["tpot_ms"]["mean"] > before["metrics"]["tpot_ms"]["mean"]
    assert api.get(f"{SIMULATIONS}{before['id']}/").json()["data_changed"]


def test_traffic_that_goes_on_is_judged_on_its_steady_state(api, monkeypatch):
    monkeypatch.setattr("simulation.colocation.STEADY_REQUESTS", 600)

    def engine(rate, **more):
        workload = sustained(rate=rate, output_tokens=100, **more)
        return {"config": config(args={"max_num_seqs": 1}), "workload": workload}

    light = simulated(api, engine(5), **engine(5))
    assert light["metrics"]["requests_per_s"] == pytest.approx(5, rel=0.02)
    assert not (light["metrics"]["overloaded"] or light["metrics"]["near_capacity"])
    few = simulated(api, engine(200), **engine(200, num_requests=5))
    assert few["metrics"]["completed"] == 5 and few["steady_metrics"]["overloaded"]
    assert few["shares_gpu_with"][0]["metrics"]["overloaded"]


def test_traffic_that_goes_on_lasts_as_long_as_a_neighbours_trace(api):
    rows = [{"arrival_s": 500 + n, "input_tokens": 50, "output_tokens": 50} for n in range(9)]
    own = {"workload": {"requests": rows}}
    both = simulated(api, simulation(workload=sustained(rate=100)), **own)
    assert both["shares_gpu_with"][0]["metrics"]["completed"] == pytest.approx(800, rel=0.05)
    tpot_ms = [each["metrics"]["tpot_ms"]["mean"] for each in (both, simulated(api, **own))]
    assert tpot_ms[0] > tpot_ms[1]
    pair = simulation(workload=sustained(rate=100), shares_gpu_with=[simulation(**own)])
    queued = api.post(SIMULATIONS, pair)
    tasks.run_queued("simulation.Simulation", queued.json()["id"])
    assert "too few for a steady state" in api.get(queued["Location"]).json()["error"]["detail"]


@pytest.mark.parametrize(
    ("other", "field"),
    [
        ({"config": config(replicas=2)}, "shares_gpu_with.0.config.replicas"),
        ({"config": config(gpu="H200-SXM")}, "shares_gpu_with.0.config.gpu"),
        ({"config": config(model="nobody/knows")}, "shares_gpu_with.0.config.model"),
        ({"config": config(args={"gpu_memory_utilization": 0.95})}, "config.model"),
        ({"workload": {"id": 99}}, "shares_gpu_with.0.workload.id"),
    ],
)
def test_what_cannot_share_is_refused_at_once(api, other, field):
    answer = api.post(SIMULATIONS, simulation(shares_gpu_with=[simulation(**other)]))
    assert (answer.status_code, answer.json()["errors"][0]["field"]) == (400, field)


def test_the_command_exits_with_3_if_a_neighbour_misses(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dooly_web.command.prepare_database", lambda: None)
    other = simulation(workload=synthetic(num_requests=5), slo={"ttft_ms": {"p50": 1e-3}})
    (path := tmp_path / "pair.json").write_text(json.dumps(simulation(shares_gpu_with=[other])))
    with pytest.raises(CommandError, match="acme/tiny misses") as raised:
        call_command("simulate", str(path))
    assert raised.value.returncode == 3 and "On the same GPU:" in capsys.readouterr().out


def started(engine, *pairs):
    configs = [Config(model=m, gpu="H100-SXM", engine=engine, engine_args=a) for m, a in pairs]
    return resolve_together(configs, shipped_store())


def test_vllm_finds_free_what_it_asks_for_whichever_starts_last():
    for given in ({}, {"gpu_memory_utilization": 0.45}, {"kv_cache_memory_bytes": 20 * GIB}):
        both = started("vllm", (SMALL, given), (LARGE, given))
        for own, other in (both, both[::-1]):
            args, memory = own.config.engine_args, own.memory
            free = memory.total - other.memory.allowed - 2 * GIB  # Two contexts, and graphs.
            assert args.gpu_memory_utilization * memory.total - 1 <= memory.allowed <= free
            assert f"--kv-cache-memory-bytes={args.kv_cache_memory_bytes}" in own.launch_command
            assert given.get("kv_cache_memory_bytes") in (None, args.kv_cache_memory_bytes)


def test_sglang_finds_room_for_its_pool_whichever_starts_last():
    both = started("sglang", (LARGE, {}), ("Qwen/Qwen2.5-7B-Instruct", {}))
    slack = [each.memory.total * (1 - each.config.engine_args.mem_fraction_static) for each in both]
    held = sum(each.memory.weights + each.memory.kv_cache + 0.69 * GIB for each in both)
    assert both[0].memory.total - GIB < held + sum(slack) <= both[0].memory.total
    assert all("--max-total-tokens" in each.launch_command for each in both)


def light(name, rate, tpot_ms=None):
    slo = {"ttft_ms": {"p99": 150}} | ({"tpot_ms": {"p90": tpot_ms}} if tpot_ms else {})
    return service(name, rate, rate, slo=slo)


def is_safe_together(services, configs):
    demands = [WorkloadSpec.model_validate(each["workload"]).demand() for each in services]
    slos = [Slo.model_validate(each["slo"]) for each in services]
    found = colocate([*map(Config.model_validate, configs)]).predict(demands, slos, WINDOW_S)
    verdicts = [each.verdicts(slo) for each, slo in zip(found, slos, strict=True)]
    return all(each == {"meets_slo": True, "near_limit": False} for each in verdicts)


def partitions(items):
    if not items:
        yield []
    for rest in partitions(items[1:]) if items else ():
        yield [[items[0]], *rest]
        yield from ([*rest[:n], [items[0], *own], *rest[n + 1 :]] for n, own in enumerate(rest))


def test_a_plan_shares_as_brute_force_does_and_holds_when_replayed(api):
    held = {"inventory": {"H100-SXM": 9}}
    services = [light("a", 2), light("b", 3), light("c", 9), light("d", 4)]
    apart = plan(api, body(*services, share_gpus=False, **held))
    assert apart["gpus"] == {"H100-SXM": 4}
    services[3] = light("d", 4, 1.1 * apart["services"][3]["metrics"]["tpot_ms"]["p99"])
    answer = plan(api, body(*services, **held))
    own = config(args={"max_num_seqs": 1}, attention_backend="FLASH_ATTN")
    fewest = min(
        len(groups)
        for groups in partitions(services)
        if all(len(each) == 1 or is_safe_together(each, [own] * len(each)) for each in groups)
    )
    assert 1 < fewest < 4 and answer["gpus"] == {"H100-SXM": fewest}
    assert answer["total_cost"] == pytest.approx(fewest * PRICES["H100-SXM"] * 2 * WINDOW_S / 3600)
    given = {each["name"]: each for each in services}
    planned = {each["name"]: each for each in answer["services"]}
    assert [*planned] == [*given] and not planned["d"]["shares_gpu_with"]
    for name, each in planned.items():
        if names := each["shares_gpu_with"] and [name, *each["shares_gpu_with"]]:
            configs = [planned[n]["config"] for n in names]
            assert is_safe_together([given[n] for n in names], configs)


def test_sharing_makes_a_plan_where_gpus_are_short_and_is_exported_and_shown(api):
    answer = plan(api, body(light("a", 2), light("<b>", 3), inventory={"H100-SXM": 1}))
    assert [each["shares_gpu_with"] for each in answer["services"]] == [["<b>"], ["a"]]
    schedule, commands = (
        b"".join(api.get(f"{FLEETS}{answer['id']}/export/{name}/").streaming_content).decode()
        for name in ("schedule.csv", "commands.txt")
    )
    assert sum(float(row["gpus"]) for row in csv.DictReader(io.StringIO(schedule))) == 1
    assert "shares with <b>" in commands and commands.count("--kv-cache-memory-bytes") == 2
    assert "shared with &lt;b&gt;" in api.get(answer["url"]).text


def test_a_long_period_is_checked_in_part_and_reported_whole(api, monkeypatch):
    for name, value in {"EFFORT": 20_000, "FEWEST_REQUESTS": 50, "SHORTEST_WINDOW_S": 1}.items():
        monkeypatch.setattr(f"simulation.planning.fleet.sharing.{name}", value)
    workload = sustained(rate_curve=[[0, 1], [200, 5]], output_tokens=100)
    slo = {"ttft_ms": {"p99": 500}}  # Together, a token takes seven times as long.
    services = [light(name, 0) | {"workload": workload, "slo": slo} for name in "ab"]
    first, _ = plan(api, body(*services, window_s=50))["services"]
    assert first["detail"] == "auto" and first["shares_gpu_with"] == ["b"]
    assert [each["start_s"] for each in first["windows"]] == pytest.approx([0, 50, 100, 150])
    assert first["metrics"]["completed"] == pytest.approx(600, rel=0.1)
