"""Counts the measured percentiles that fall inside their error bands."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from simulation.bands import METRICS, BandSizes, Uncertainty
from simulation.validation.formats import Json


class Miss(NamedTuple):
    """How far one measured percentile lies from its prediction."""

    machine: str
    metric: str
    error: float  # relative to the prediction
    uncertainty: Uncertainty
    source: str  # of the prediction's costs


def machine_of(recording: Json) -> str:
    """Where none is named, these two sets each come from one, as do those of one host speed."""
    if recording["machine"]:
        return str(recording["machine"])
    if recording["group"] in ("reference", "sglang"):
        return str(recording["group"])
    return str(recording["config"]["host_speed"] or recording["name"])


def misses(recordings: Iterable[Json]) -> Iterator[Miss]:
    for recording in recordings:
        for run in recording["runs"]:
            for metric, measured in run["measured"].items():
                uncertainty = Uncertainty(**run["uncertainty"][metric])
                for name, value in measured.items():
                    error = abs(value / run["predicted"][metric][name] - 1)
                    yield Miss(machine_of(recording), metric, error, uncertainty, run["source"])


def within(seen: Sequence[Miss], sizes: BandSizes) -> Json:
    return tally([(miss, sizes.band(miss.metric, miss.uncertainty)) for miss in seen])


def tally(banded: Sequence[tuple[Miss, float]]) -> Json:
    """By metric, of misses each with its band."""
    by_metric = {}
    for metric in METRICS:
        if pairs := [(miss.error, band) for miss, band in banded if miss.metric == metric]:
            by_metric[metric] = {
                "percentiles": len(pairs),
                "inside": fmean(error <= band for error, band in pairs),
                "median_band": median(band for _, band in pairs),
            }
    return by_metric
