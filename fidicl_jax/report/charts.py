"""Draws charts with Matplotlib."""

import io
from collections.abc import Mapping, Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def precision_against_coverage(curve: Sequence[Mapping[str, float]], wanted: float | None) -> str:
    """Returns the curve as SVG, with a line at the precision that is wanted."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    points = ([point[name] for point in curve] for name in ("coverage", "precision"))
    axes.plot(*points, marker="o", markersize=3, color="#0072b2", clip_on=False)
    if wanted:
        axes.axhline(wanted, color="#1c2026", linestyle="--", linewidth=1)
    axes.set(xlabel="Coverage: the rows that get a label", ylabel="Precision", xlim=(0, 1))
    axes.set_ylim(top=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with rc_context({"svg.hashsalt": ""}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]
