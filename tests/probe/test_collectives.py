"""Collectives between real processes, through vLLM's group on the CPU."""

import json
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from profiling.costs import formats
from profiling.probe import ranks, shares
from profiling.probe.errors import ProbeError
from profiling.probe.sweeps import collective_bench
from profiling.probe.sweeps.collective_bench import CollectiveBench
from profiling.probe.turns import Turns
from tests.probe.test_command import probe, write

pytestmark = pytest.mark.slow


def task(op, world_size=2, width=64, dtype="bfloat16", **more):
    axis = "requests" if op == "all_gather" else "tokens"
    dims = {"width": width, "world_size": world_size}
    return {
        "signature": {"op": op, "axis": axis, "dims": dims, "attrs": {"dtype": dtype}},
        "model": "tiny",
        "recipe": {"kind": "collective"},
        "limits": {"tokens": 16, "requests": 4, "context": 64},
        **more,
    }


def test_vllm_ranks_sweep_their_collectives_and_a_failure_costs_one_signature(tmp_path):
    tasks = [task("all_reduce", covered={"tokens": 2}), task("reduce_scatter"), task("all_gather")]
    about = {"gpu": "CPU", "device_names": ["CPU"], "engine": "vllm", "engine_version": "0.26.0"}
    plan = {"format": "dooly-plan", "version": 1, **about, "models": {}, "tasks": tasks}
    done = probe("run", write(tmp_path / "plan.json", plan))
    _, reduced, scattered, gathered = map(json.loads, done.stdout.splitlines())
    assert scattered["error"] == "the probe cannot measure a reduce_scatter", done.stderr
    reduced, gathered = (formats.parse(formats.Measured, line) for line in (reduced, gathered))
    assert [point.model_dump()["at"] for point in reduced.points] == [
        {"tokens": size} for size in (4, 8, 16)
    ]
    assert (len(gathered.points), gathered.limits) == (3, {"requests": 4})


def test_each_world_size_has_a_share_of_its_own():
    tasks = [task("all_reduce"), task("all_reduce", 4), task("all_gather")]
    assert shares.deal(tasks, 2) == [[[tasks[0], tasks[2]], [tasks[1]]]]


def errors(tmp_path):
    share = {"engine": "vllm", "tasks": [task("all_reduce"), task("all_gather")]}
    return [line["error"] for line in ranks.measure(share, Turns(str(tmp_path / "lock")))]


@pytest.mark.parametrize(
    ("names", "reason"),
    [(["H100"], "it takes 2 GPUs, and this machine shows 1"), (["H100", "L4"], "GPUs differ")],
)
def test_a_machine_without_enough_like_gpus_says_so(monkeypatch, tmp_path, names, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
    assert [reason in error for error in errors(tmp_path)] == [True, True]


@pytest.fixture
def ranks_run(monkeypatch, tmp_path):
    """Has each rank run a line of shell in place of Python. Its rank is $4."""

    def use(line):
        script = tmp_path / "python"
        script.write_text(f"#!/bin/sh\n{line}\n")
        script.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(script))

    return use


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("[ $4 = 1 ] && kill -9 $$; exec sleep 600", "rank 1 was killed by signal 9"),
        ("exec sleep 600", "the ranks did not answer for 3 s"),
    ],
)
def test_ranks_that_wait_for_ever_are_ended(ranks_run, monkeypatch, tmp_path, line, reason):
    ranks_run(line)
    monkeypatch.setattr(ranks, "PATIENCE_S", 3)
    assert errors(tmp_path) == [reason, reason]


def test_the_ranks_start_only_when_the_gpus_are_free(ranks_run, tmp_path):
    ranks_run(f"touch {tmp_path}/started; exit 1")
    warming_up = Turns(str(tmp_path / "lock"))
    measuring = threading.Thread(target=errors, args=(tmp_path,))
    measuring.start()
    measuring.join(1)
    assert not (tmp_path / "started").exists()
    warming_up.end_warm_up()
    measuring.join()
    assert (tmp_path / "started").exists()


class MadeUpGpus:
    """Rank 0 of 2, on GPUs where an exchange takes 0.01 ms in a graph and 0.02 ms outside."""

    rank, world_size, device, cpu_group, graphed_tokens = 0, 2, torch.device("cpu"), None, 4

    def __init__(self, monkeypatch):
        self.now, self.captured, self.registered = 0.0, None, False
        for owner, name, stand_in in [
            (torch.cuda, "CUDAGraph", SimpleNamespace),
            (torch.cuda, "graph", self.graph),
            (torch.cuda, "synchronize", lambda: None),
            (collective_bench.timing, "stall", lambda ms: None),
            (collective_bench.timing, "now_on_gpu", self.mark),
            (collective_bench.dist, "barrier", lambda group: None),
            (collective_bench.dist, "all_reduce", lambda *_, **__: None),
        ]:
            monkeypatch.setattr(owner, name, stand_in)

    def mark(self):
        now = self.now
        return SimpleNamespace(now=now, elapsed_time=lambda end: end.now - now)

    def exchange(self, compute):
        received = torch.zeros_like(compute())
        if self.captured is None:
            self.now += 0.02
            return compute()
        self.captured.append(lambda: received.copy_(compute()))
        return received

    def all_reduce(self, sent):
        return self.exchange(lambda: sent + 2)

    def all_gather(self, sent):
        return self.exchange(lambda: torch.cat([sent, sent + 1], dim=-1))

    @contextmanager
    def capturing(self):
        self.registered = False
        yield "stream"
        self.registered = True

    @contextmanager
    def graph(self, graph, stream):
        self.captured = steps = []
        yield
        self.captured = None

        def replay():
            for step in steps if self.registered else ():
                step()
                self.now += 0.01

        graph.replay = replay


def swept_ms(op, gpus):
    bench = CollectiveBench(task(op), gpus)
    bench.on_gpu = True
    return [point["median_ms"] for point in bench.sweep().points]


def test_only_what_serving_captures_is_timed_in_a_graph(monkeypatch):
    gpus = MadeUpGpus(monkeypatch)
    assert swept_ms("all_reduce", gpus) == [0.01, 0.01, 0.01, 0.02, 0.02]
    assert swept_ms("all_gather", gpus) == [0.02, 0.02, 0.02]


def test_a_graph_that_exchanges_nothing_is_not_taken_for_a_fast_one(monkeypatch):
    gpus = MadeUpGpus(monkeypatch)
    gpus.capturing = nullcontext
    with pytest.raises(ProbeError, match="all_reduce gave a wrong result for 1 tokens"):
        swept_ms("all_reduce", gpus)
