import pytest

from profiling.probe.sweeps import load_bench, timing


def test_a_sample_that_spans_two_stages_counts_in_both():
    means = load_bench.stage_means([20, 40, 140, 600, 1000, 3000])
    assert means == pytest.approx([40 / 1.5, 160 / 1.5, 600, 2000])


def test_recovery_is_the_first_rest_after_which_most_of_the_slowdown_is_gone():
    assert load_bench.recovery_ms(2.6, [2.6, 2.4, 2.1, 2.0, 2.0, 2.0]) == pytest.approx(3 * 22)


def test_the_slowdown_is_the_whole_layers_time_over_the_sum_of_its_parts(monkeypatch):
    def one_ms(call, hot):
        call(1)
        return {"median_ms": 1.0}

    def replayer(call, about_ms):
        call(0)
        return None, 1

    def samples_ms(run, count, before=None):
        return [7.0] * count if before else [8.0] * 5 + [8.4] * (count - 5)

    monkeypatch.setattr(load_bench, "_PART_REST_S", 0)
    for name, fake in {"in_graph": one_ms, "replayer": replayer, "samples_ms": samples_ms}.items():
        monkeypatch.setattr(timing, name, fake)
    task = {"signature": {"dims": {"hidden_size": 8, "intermediate_size": 16}}}
    sweep = load_bench.LoadBench(task).sweep()
    assert sweep.facts["slowdown"]["ratios"] == [[round(8 / 7, 4), 1.2, 1.2, 1.2]] * 4
    assert [point["mean_ms"] for point in sweep.points] == [8.4] * 4
