import pytest

from tests.latency import fixtures
from tests.selection.bodies import WIDE
from tests.web.conftest import api, brief, slow, user_api  # noqa: F401


@pytest.fixture
def tiny(db, monkeypatch):
    """A small and a wide made-up model, measured on H100-SXM with FLASH_ATTN."""
    monkeypatch.setattr("profiling.probe.engines.is_offered", lambda _: False)
    fixtures.seed()
    for size in (1, 2):
        fixtures.add_model(WIDE, hidden=8192, layers=16, size=size)
    fixtures.measure(fixtures.Configuration(WIDE, "H100-SXM"))


@pytest.fixture
def large(monkeypatch):
    """Every search is treated as a large one: it prunes, and adds bands where they matter."""
    monkeypatch.setattr("simulation.planning.search.FEW_CANDIDATES", 0)
