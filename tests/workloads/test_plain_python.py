import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
THEN = """
import sys
from simulation.inputs import BadInput
from simulation.traffic.spec import WorkloadSpec
try:
    WorkloadSpec(id=1).demand()
except BadInput as error:
    print(error.field, workload.arrival_s.tolist(), "django" in sys.modules)
"""


def test_the_manuals_example_reads_a_trace_without_django(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/workloads.md").read_text(), re.S)
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,input_tokens,output_tokens\n0,10,5\n1.5,20,5\n")
    script = example.replace('"trace.csv"', repr(str(trace))) + THEN
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert printed == "workload.id [0.0, 1.5] False\n"
