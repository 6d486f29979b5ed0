"""Plotly figures of a signature's points and of the model fitted to them."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from profiling.costs.configuration import DEFAULT_LIMITS
from profiling.costs.fits import Curve
from profiling.costs.formats import MEASURED
from profiling.costs.sourcing import Origin
from profiling.latency.reuse import Reuse

Figure = dict[str, Any]

COLOURS = 8


class Chart(NamedTuple):
    title: str
    figure: Figure


def signature_charts(origins: Sequence[tuple[str, Origin]]) -> list[Chart]:
    """One colour for each named origin. The first is the one that the reader asked for."""
    axis = origins[0][1].subject.signature.axis
    if axis in ("tokens", "requests"):
        return [Chart(f"Time by {axis}", _curves(origins, axis))]
    charts = _attention_slices(origins[0][1]) if axis == "batch" else []
    if measured := [(name, origin) for name, origin in origins if origin.source == MEASURED]:
        charts.append(Chart("Fitted against measured", _fitted_against_measured(measured)))
    return charts


def _figure(data: list[Figure], x: str, y: str = "ms a call") -> Figure:
    axes = {f"{side}axis": _log_axis(data, side, title) for side, title in (("x", x), ("y", y))}
    return {"data": data, "layout": {**axes, "height": 340, "showlegend": True}}


def _log_axis(data: list[Figure], side: str, title: str) -> Figure:
    values = [value for trace in data for value in trace[side]] or [1]
    ticks = (
        1 if max(values) > 200 * min(values) else "D2" if max(values) > 4 * min(values) else None
    )
    style = {"type": "log", "exponentformat": "none", "minorloglabels": "complete"}
    return {"title": {"text": title}, "dtick": ticks, **style}


def _line(name: str, index: int, x: Any, y: Any, dashed: bool) -> Figure:
    line = {"color": f"--c{index % COLOURS}", "width": 2, "dash": "dash" if dashed else "solid"}
    values = {"x": np.asarray(x).tolist(), "y": np.asarray(y).tolist()}
    return {
        "name": escape(name),
        "legendgroup": str(index),
        "mode": "lines",
        "line": line,
        **values,
    }


def _dots(name: str, index: int, x: Any, y: Any) -> Figure:
    marker = {"color": f"--c{index % COLOURS}", "size": 5}
    return {**_line(name, index, x, y, False), "mode": "markers", "marker": marker}


def _curves(origins: Sequence[tuple[str, Origin]], axis: str) -> Figure:
    data = []
    for index, (name, origin) in enumerate(origins):
        curve = origin.model
        assert isinstance(curve, Curve)
        estimated = origin.source != MEASURED
        kinds = {True: f", multiples of {curve.alignment}", False: ", other sizes"}
        for aligned, kind in (kinds if curve.alignment > 1 else {True: ""}).items():
            sizes, times = curve.branch(aligned)
            shown = sizes <= (DEFAULT_LIMITS[axis] if estimated else np.inf)
            label = f"{name}, {origin.source}{kind}"
            data.append(_line(label, index, sizes[shown], times[shown], estimated))
        if not estimated:
            pairs = [(point["at"][axis], point["median_ms"]) for point in origin.evidence.points]
            data.append(_dots(name, index, *zip(*pairs, strict=True)) | {"showlegend": False})
    return _figure(data, axis)


def _attention_slices(origin: Origin) -> list[Chart]:
    limits, dashed = {**DEFAULT_LIMITS, **origin.evidence.limits}, origin.source != MEASURED
    decode, prefill = [], []
    for index, (requests, cached) in enumerate(((1, 0), (16, 2048), (128, 16384))):
        contexts = np.geomspace(16, max(limits["context"] - 1, 16), 40).astype(int)
        batches = [{"mode": "full", "batch": [[context, 1, requests]]} for context in contexts]
        label = f"{requests} at once"
        decode.append(_line(label, index, contexts, origin.model.predict(batches), dashed))
        if (longest := min(limits["tokens"], limits["context"] - cached)) > 16:
            tokens = np.geomspace(16, longest, 40).astype(int)
            batches = [{"mode": "none", "batch": [[cached, new, 1]]} for new in tokens]
            label = f"{cached:,} cached"
            prefill.append(_line(label, index, tokens, origin.model.predict(batches), dashed))
    return [
        Chart(f"Decode on {origin.gpu}", _figure(decode, "tokens of context")),
        Chart(f"Prefill on {origin.gpu}", _figure(prefill, "new tokens")),
    ]


def _fitted_against_measured(origins: Sequence[tuple[str, Origin]]) -> Figure:
    data, every = [], []
    for index, (name, origin) in enumerate(origins):
        points = origin.evidence.points
        key = "mean_ms" if origin.subject.signature.axis == "host" else "median_ms"
        times = [point[key] for point in points]
        data.append(_dots(name, index, times, origin.model.predict([p["at"] for p in points])))
        every += times
    ends = [min(every), max(every)]
    data.append(_line("equal", COLOURS - 1, ends, ends, True))
    return _figure(data, "measured, ms", "fitted, ms")


def reuse_figure(reuse: Reuse) -> Figure:
    """GPU time so far, as configurations are added one by one."""
    count = np.arange(len(reuse.rows) + 1)
    labels = ["", *(escape(str(row.configuration)) for row in reuse.rows)]
    seconds = {
        "with reuse": [row.new_seconds for row in reuse.rows],
        "each afresh": [row.afresh_seconds for row in reuse.rows],
    }
    data = [
        _line(name, index, count, np.cumsum([0, *each]) / 60, False) | {"text": labels}
        for index, (name, each) in enumerate(seconds.items())
    ]
    titles = {"xaxis": "configurations", "yaxis": "GPU minutes"}
    layout = {axis: {"title": {"text": text}} for axis, text in titles.items()}
    return {"data": data, "layout": {**layout, "height": 280}}
