import contextlib
import gzip
import random
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulation.traffic.readers import rows
from simulation.traffic.readers.outcome import Question
from simulation.traffic.sharing import reuse
from simulation.traffic.traffic import Traffic
from tests.workloads import fuzz
from tests.workloads.files import AZURE, START, VIDUR, load, rows_of, text
from tests.workloads.test_saved_files import DATES

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
tokens = st.integers(1, 3_000_000)
requests = st.lists(
    st.tuples(st.integers(0, 10**9), tokens, tokens),
    min_size=1,
    max_size=12,
    unique_by=lambda request: request[0],
)


@quick
@given(requests=requests, data=st.data())
def test_a_saved_table_is_read_right_or_asked_about(requests, data):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    delimiter, decimal, grouping = choose(",", ";", "\t"), choose(".", ","), choose("", ",")
    marks = str.maketrans({".": decimal, ",": "." if decimal == "," else ","})
    places, date_spelling = choose(0, 1, 2, 3), choose(None, choose(*DATES))

    def number(value, places):
        return f"{value:{grouping}.{places}f}".translate(marks)

    def time(ms):
        if date_spelling:
            return (START + timedelta(milliseconds=ms)).strftime(date_spelling)
        return number(ms / 1000, 3)

    table = [[time(ms), number(i, places), number(o, places)] for ms, i, o in requests]
    quoted = [[f'"{cell}"' if delimiter in cell else cell for cell in row] for row in table]
    header = [choose(str.upper, str.lower)(name) for name in (AZURE if date_spelling else VIDUR)]
    content = choose("", "A title\n\n") + text(header, quoted, delimiter, choose("\n", "\r\n\r\n"))
    content = choose(bytes, gzip.compress)(content.encode(choose("utf-8", "utf-8-sig", "utf-16")))

    first = min(requests)[0]
    expected = [((ms - first) / 1000, i, o) for ms, i, o in sorted(requests)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BATCH_ROWS", choose(2, 1000))
        with contextlib.suppress(Question):
            assert rows_of(load(content)) == expected
        assert rows_of(load(content, decimal="point" if decimal == "." else "comma")) == expected


@quick
@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=12))
def test_reuse_is_the_longest_start_in_common_with_an_earlier_request(chains):
    def common(one, other):
        return max(size for size in range(len(one) + 1) if one[:size] == other[:size])

    lengths = np.full(len(chains), 5)
    traffic = Traffic(
        lengths,
        lengths,
        hash_counts=np.array([len(chain) for chain in chains]),
        hash_ids=np.array([id_ for chain in chains for id_ in chain], np.int64),
        hash_block_tokens=1,
    )
    found = reuse(Traffic.from_bytes(traffic.to_bytes()))
    for index, chain in enumerate(chains):
        matches = [(common(chain, other), at) for at, other in enumerate(chains[:index])]
        best = max(matches, default=(0, -1))
        assert (found.tokens[index], found.source[index]) == (best if best[0] else (0, -1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_file_is_read_or_refused_but_never_crashes():
    outcomes = [fuzz.attempt(random.Random(seed)) for seed in range(600)]
    assert 100 < sum(outcomes) < 500
