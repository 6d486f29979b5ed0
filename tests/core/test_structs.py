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


@pytest.mark.parametrize("array", [np.zeros(4, np.int32), np.zeros(8, np.int64)[::2]])
def test_an_array_that_compiled_code_would_misread_is_refused(array):
    with pytest.raises(TypeError, match="behind must be"):
        RequestQueue(array)


def test_a_second_process_compiles_nothing_and_loads_neither_django_nor_torch():
    code = """
import sys
from simulation.core.simulator import Loop, warm_up
warm_up()
print(len(Loop.run.stats.cache_misses), {"django", "torch"} & set(sys.modules))
"""
    python(code)
    assert python(code) == "0 set()"


def test_the_cache_notices_a_change_in_the_file_of_a_callee(tmp_path):
    core = shutil.copytree(ROOT / "simulation/core", tmp_path / "simulation/core")
    (tmp_path / "simulation/__init__.py").touch()
    (core / "caller.py").write_text("""
from simulation.core.agenda import Agenda, Struct
class Caller(Struct):
    agenda: Agenda
    def __init__(self): self.agenda = Agenda(1)
    def ask(self): return self.agenda.first()[1]
""")
    code = "from simulation.core.caller import Caller; print(Caller().ask())"
    assert python(code, tmp_path, PYTHONPATH=str(ROOT)) == "0"
    callee = core / "agenda.py"
    callee.write_text(callee.read_text().replace("self.replicas[1]", "42"))
    assert python(code, tmp_path, PYTHONPATH=str(ROOT)) == "42"


def test_no_array_is_read_or_written_out_of_bounds(tmp_path):
    code = """
from simulation.core.simulator import ROUTERS, simulate
from tests.core.helpers import random_case, random_sglang_case, varied_costs
finished = 0
for seed in range(600):
    options = {"replicas": 1 + seed % 4, "router": ROUTERS[seed % 3], "log_steps": seed % 5 > 0}
    for case in (random_case, random_sglang_case):
        result = simulate(*case(seed), varied_costs(), **options)
        finished += ((result.finish_s > 0) | result.rejected).all()
print(finished)
"""
    assert python(code, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path)) == "1200"
