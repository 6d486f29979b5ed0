import re
import subprocess
import sys
from pathlib import Path

import pytest

from profiling.costs.stores import BundleStore
from simulation.planning.answer import answer
from simulation.planning.search import Search
from simulation.planning.spec import SelectionSpec

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def test_the_manuals_example_searches_without_django():
    guide = (ROOT / "docs/guides/size-a-fleet.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", guide, re.S)
    script = f"{example}import sys; print('django' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert printed == "H100-SXM\nFalse\n"


def test_a_search_reads_only_the_store_that_it_is_given(django_db_blocker):
    spec = SelectionSpec(
        space={"model": ["acme/tiny"], "sampling": ["greedy"], "attention_backend": ["FLASH_ATTN"]},
        workload={"synthetic": {"num_requests": 20, "sustained": False}},
    )
    with django_db_blocker.block():
        search = Search(spec, BundleStore(ROOT / "tests/costs/bundle-0d55fc3.json.xz"))
        assert search.is_quick
        best = answer(search, search.run())["best"]
    assert (best["config"]["gpu"], best["source"]) == ("H100-SXM", "measured")
