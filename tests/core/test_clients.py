import numpy as np

from simulation.core.clients import Clients
from simulation.core.ledger import Ledger
from simulation.core.workload import Workload


def ledger_of(size, **timing):
    workload = Workload(input_tokens=[1] * size, output_tokens=[1] * size, **timing)
    return Ledger(workload, np.zeros(size, np.int64), slice(None))


def test_a_closed_loop_releases_its_next_request_when_the_one_that_finished_ends():
    ledger = ledger_of(4, concurrency=2)
    clients = Clients(ledger, np.arange(4), 2)
    assert (clients.send(), clients.send(), clients.next_s) == (0, 1, np.inf)
    ledger.finish_s[:3] = 7, 5, 9
    clients.on_finish(1)
    assert (clients.next_s, clients.send(), clients.next_s) == (5, 2, np.inf)
    clients.on_finish(0)
    assert (clients.next_s, clients.send()) == (7, 3)
    clients.on_finish(2)
    assert clients.next_s == np.inf
    assert ledger.arrival_s.tolist() == [0, 0, 5, 7]


def test_requests_released_for_later_are_sent_among_the_timed_ones_in_order_of_time():
    rng = np.random.default_rng(0)
    ledger = ledger_of(300, arrival_s=np.arange(300) // 2)
    clients, held, sent = Clients(ledger, np.arange(100), None), list(range(100, 300)), []
    while (now_s := clients.next_s) < np.inf:
        sent.append(clients.send())
        assert ledger.arrival_s[sent[-1]] == now_s
        for _ in range(min(rng.integers(3), len(held))):
            clients.release(held.pop(), now_s + float(rng.integers(20)))
    assert sorted(sent) == list(range(300))
    assert (np.diff(ledger.arrival_s[sent]) >= 0).all()
