"""A host bench that meets a slow spell of its machine."""

import pytest

from profiling.probe import host_speed


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Gives the attempt that is kept, its speed, and how many were made."""

    def run(*speeds):
        tests, attempts = iter(speeds), []

        def figures():
            launch_us = 1e3 / next(tests)
            return {"add_launch_us": launch_us, "matmul_launch_us": launch_us}

        def work():
            attempts.append(len(attempts) + 1)
            return attempts[-1]

        monkeypatch.setattr(host_speed, "measure", figures)
        return *host_speed.undisturbed(work, tmp_path / "speeds"), len(attempts)

    return run


def test_a_steady_host_is_measured_once(bench):
    assert bench(100, 97) == (1, 97, 1)


def test_it_is_measured_again_if_it_slowed_meanwhile(bench):
    assert bench(100, 88, 99, 100) == (2, 99, 2)


def test_a_spell_that_covers_it_shows_against_an_earlier_process(bench):
    bench(110, 109)
    assert bench(96, 97, 108, 110) == (2, 108, 2)


def test_a_host_that_stays_slow_gives_its_best_of_three(bench):
    assert bench(100, 80, 90, 91, 85, 85) == (2, 90, 3)
