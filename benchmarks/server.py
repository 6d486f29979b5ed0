"""How fast a warm `dooly serve` answers, and whether it holds up under twenty clients.

    python -m benchmarks.server [--database-url postgresql://...]

It starts its own server with an empty DOOLY_HOME, and needs Chromium.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.serving import Server, chromium

CLIENTS, LOAD_S = 20, 60
LLAMA = {"model": "meta-llama/Meta-Llama-3.1-8B", "gpu": "H100-SXM"}
CONFIGS = [LLAMA | {"attention_backend": b} for b in ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")]
CONFIGS.append(LLAMA | {"gpu": "H200-SXM"})
SHOWS = "text => document.querySelector('.lede')?.textContent.includes(text)"
ALL_DRAWN = "() => document.querySelectorAll('.js-plotly-plot').length >= 7"

seeds = itertools.count()


def workload(num_requests: int = 1000) -> dict[str, Any]:
    return {"synthetic": {"num_requests": num_requests, "rate": 8, "seed": next(seeds)}}


def simulate(server: Server) -> int:
    return server.call("/api/v1/simulations/", {"config": LLAMA, "workload": workload()})[0]


def report(title: str, work: Callable[[], object], times: int = 9) -> None:
    work()
    elapsed = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        elapsed.append(time.perf_counter() - start)
    print(f"{title}: median {1e3 * statistics.median(elapsed):,.0f} ms of {times}", flush=True)


def time_pages(server: Server) -> None:
    small, large = (
        server.call("/api/v1/comparisons/", {"configs": CONFIGS, "workload": workload(size)})[1]
        for size in (1000, 100_000)
    )
    while server.call(f"/api/v1/comparisons/{large['id']}/")[1]["status"] in ("queued", "running"):
        time.sleep(0.5)
    with chromium() as browser:
        page = browser.new_page(base_url=server.url, viewport={"width": 1440, "height": 900})

        def open_large() -> None:
            page.goto(large["url"])
            page.wait_for_function(ALL_DRAWN)

        def edit() -> None:
            preset, mean = next(presets)
            page.evaluate("kind => document.querySelector(`[value=${kind}]`).click()", preset)
            page.wait_for_function(SHOWS, arg=f"about {mean} tokens in")
            page.wait_for_function(ALL_DRAWN)

        def open_first() -> None:
            page.goto("/")
            page.wait_for_function(SHOWS, arg="tokens in")

        report("Opening the first page, until its results show", open_first)
        report("Opening four configurations of 100,000 requests, charts drawn", open_large, 5)
        page.goto(small["url"])
        presets = itertools.cycle([("chat", "1,100"), ("code", "2,000")])
        report("Changing the workload of four, until every chart is drawn", edit)


def load(server: Server) -> None:
    deadline = time.monotonic() + LOAD_S

    def client(_: int) -> Counter[int]:
        return Counter(simulate(server) for _ in iter(lambda: time.monotonic() < deadline, False))

    with ThreadPoolExecutor(CLIENTS) as pool:
        statuses = sum(pool.map(client, range(CLIENTS)), Counter[int]())
    print(f"{CLIENTS} clients for {LOAD_S} s, answers by status: {dict(statuses)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", default="", help="an empty PostgreSQL database")
    parser.add_argument("--only", choices=["times", "load"])
    options = parser.parse_args()
    url = options.database_url
    with tempfile.TemporaryDirectory() as home, Server(Path(home), DATABASE_URL=url) as server:
        if options.only != "load":
            report("One simulation of 1,000 requests", lambda: simulate(server))
            time_pages(server)
        if options.only != "times":
            load(server)


if __name__ == "__main__":
    main()
