"""Some signatures are measured for their facts, and their points say little."""

import pytest
from django.test import Client

from profiling.costs import contention, host_link, time_slicing
from profiling.costs.formats import Operation


@pytest.mark.usefixtures("shipped_data", "db")
@pytest.mark.parametrize(
    ("operation", "figure"),
    [
        (time_slicing.OPERATION, "slice_ms 2.0"),
        (host_link.OPERATION, "gb_per_s "),
        (contention.operations("vllm")[0], "growth 1."),
    ],
)
def test_the_page_shows_them(client: Client, operation: Operation, figure: str) -> None:
    assert figure in client.get(f"/signatures/{operation.signature.id}/").content.decode()
