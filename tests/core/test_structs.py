import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from simulation.core.request_queue import RequestQueue

ROOT = Path(__file__).parents[2]


def python(code, folder=ROOT, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_python_and_compiled_code_see_the_same_fields():
    queue = RequestQueue(np.zeros(9, np.int64))
    for index in (4, 7, 2):
        queue.append(index)
    queue.remove(2)
    queue.prepend(5)
    assert (queue.head, queue.tail, queue.size, queue.behind[5]) == (5, 7, 3, 4)


def test_an_array_that_python_may_not_write_to_is_still_found():
    behind = np.array([2, 0, -1])
    behind.flags.writeable = False
    queue = RequestQueue(behind)
    queue.head, queue.tail, queue.size = 1, 2, 3
    assert [queue.pop() for _ in range(3)] == [1, 0, 2]


@pytest.mark.parametrize("array", [np.zeros(4, np.int32), np.zeros(8, np.int64)[::2]])
def test_an_array_that_compiled_code_would_misread_is_refused(array):
    with pytest.raises(TypeError, match="behind must be"):
        RequestQueue(array)


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_loads_neither_django_nor_torch():
    code = """
import sys
from simulation.core.simulator import Cluster, warm_up
warm_up(sglang=True)
print(len(Cluster.run.stats.cache_misses), {"django", "torch"} & set(sys.modules))
"""
    python(code)
    assert python(code) == "0 set()"


@pytest.mark.slow
def test_the_cache_notices_a_change_in_the_file_of_a_callee_in_the_core_or_an_engine(tmp_path):
    """The compiled function is in a third file, and meets the engine only as an argument."""
    core = shutil.copytree(ROOT / "simulation/core", tmp_path / "simulation/core")
    (engine := tmp_path / "simulation/engine").mkdir()
    (tmp_path / "simulation/__init__.py").touch()
    (core / "caller.py").write_text("""
from simulation.core.event_queue import EventQueue, Struct
class Caller(Struct):
    events: EventQueue
    def __init__(self): self.events = EventQueue(1)
    def ask(self, listed): return self.events.first()[2], listed.items[0].answer()
""")
    (engine / "limits.py").write_text("LIMIT = 1")
    (engine / "policy.py").write_text("""
from simulation.core.structs import Struct
from simulation.engine.limits import LIMIT
class Policy(Struct):
    def answer(self): return LIMIT
""")
    code = """
from simulation.core.caller import Caller
from simulation.core.structs import listed
from simulation.engine.policy import Policy
print(*Caller().ask(listed([Policy()])))
"""
    assert python(code, tmp_path, PYTHONPATH=str(ROOT)) == "0 1"
    (engine / "limits.py").write_text("LIMIT = 20")
    assert python(code, tmp_path, PYTHONPATH=str(ROOT)) == "0 20"
    callee = core / "event_queue.py"
    callee.write_text(callee.read_text().replace("[rank], rank", "[rank], 42"))
    assert python(code, tmp_path, PYTHONPATH=str(ROOT)) == "42 20"


@pytest.mark.slow
def test_no_array_is_read_or_written_out_of_bounds(tmp_path):
    code = """
from simulation.core.simulator import ROUTERS, simulate
from tests.core.helpers import random_case, random_sglang_case, random_sglang_hybrid_case
from tests.core.helpers import varied_costs
from tests.core.test_convoy import KINDS, simulator_of
from tests.core.test_layouts import random_run
finished = 0
for seed in range(600):
    options = {"replicas": 1 + seed % 4, "router": ROUTERS[seed % 3], "log_steps": seed % 5 > 0}
    for case in (random_case, random_sglang_case, random_sglang_hybrid_case):
        result = simulate(*case(seed), varied_costs(), **options)
        finished += ((result.finish_s > 0) | result.rejected).all()
for seed in range(240):
    run = random_run(seed)[0]
    run.finish(run.new_schedulers())
for seed in range(200):
    run = simulator_of(seed, KINDS[seed % len(KINDS)], False)
    run.finish(run.new_schedulers())
print(finished)
"""
    assert python(code, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path)) == "1800"
