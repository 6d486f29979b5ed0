"""Whether predictions put attention backends and engines in the order that recordings do."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from profiling.costs.engines import release
from simulation.bands import METRICS
from simulation.validation.formats import Json

CLEAR_GAP = 0.1  # Engines that are measured closer than this may be predicted in either order.


def rankings(recordings: Iterable[Json]) -> Iterator[Json]:
    """By the median, for each run that differs between recordings only in the backend."""
    alike: dict[tuple[str, ...], dict[str, Json]] = defaultdict(dict)
    for recording in recordings:
        config = dict(recording["config"])
        backend = config.pop("attention_backend")
        for run in recording["runs"]:
            key = config["model"], config["gpu"], run["name"], run["digest"], json.dumps(config)
            alike[key].setdefault(backend, run)
    for (model, gpu, name, *_), runs in alike.items():
        if len(runs) > 1:
            yield from ({"model": model, "gpu": gpu, "run": name} | each for each in _orders(runs))


def engine_picks(recordings: Iterable[Json]) -> Iterator[Json]:
    """By the median, for each pair of runs that gave two engines the same model and requests.

    Each is predicted with its own settings and host CPU.
    """
    shared = ("model", "gpu", "tensor_parallel_size", "front_end", "sampling")
    alike: dict[tuple[Any, ...], list[tuple[Json, Json]]] = defaultdict(list)
    for recording in recordings:
        for run in recording["runs"]:
            key = *map(recording["config"].get, shared), run["digest"]
            alike[key].append((recording["config"], run))
    for (model, gpu, *_), found in alike.items():
        for pair in combinations(found, 2):
            if pair[0][0]["engine"] != pair[1][0]["engine"]:
                where = {"model": model, "gpu": gpu, "run": pair[0][1]["name"]}
                yield from (where | pick for pick in _picks({_name(c): run for c, run in pair}))


def _name(config: Json) -> str:
    return f"{release(config['engine'], config['engine_version'])} {config['attention_backend']}"


def _picks(runs: dict[str, Json]) -> Iterator[Json]:
    for each in _orders(runs):
        faster, slower = each["measured"].values()
        gap = slower / faster - 1
        yield each | {"gap": gap, "clear": gap > CLEAR_GAP}


def _orders(runs: dict[str, Json]) -> Iterator[Json]:
    for metric in METRICS:
        if all(metric in run["measured"] for run in runs.values()):
            orders = {side: _order(runs, side, metric) for side in ("measured", "predicted")}
            same = list(orders["measured"]) == list(orders["predicted"])
            yield {"metric": metric, **orders, "same": same}


def _order(runs: dict[str, Json], side: str, metric: str) -> dict[str, float]:
    """The fastest first."""
    medians = {backend: run[side][metric]["p50"] for backend, run in runs.items()}
    return dict(sorted(medians.items(), key=lambda item: item[1]))
