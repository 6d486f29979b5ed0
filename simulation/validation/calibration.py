"""Counts the measured percentiles that fall inside their error bands."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from simulation.bands import METRICS, Calibration, Uncertainty
from simulation.validation.formats import Json


class Miss(NamedTuple):
    """How far one measured percentile lies from its prediction."""

    recording: str
    metric: str
    error: float  # relative to the prediction
    uncertainty: Uncertainty
    source: str  # of the prediction's costs


def misses(recordings: Iterable[Json]) -> Iterator[Miss]:
    for recording in recordings:
        for run in recording["runs"]:
            for metric, measured in run["measured"].items():
                uncertainty = Uncertainty(**run["uncertainty"][metric])
                for name, value in measured.items():
                    error = abs(value / run["predicted"][metric][name] - 1)
                    yield Miss(recording["name"], metric, error, uncertainty, run["source"])


def coverage(seen: Sequence[Miss], calibration: Calibration) -> Json:
    return tally([(miss, calibration.band(miss.metric, miss.uncertainty)) for miss in seen])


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
