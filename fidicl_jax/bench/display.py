"""A benchmark's record as text, and as a chart."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fidicl_jax.bench.rounds import Figures
from fidicl_jax.report import charts
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.sheets import printable

_COLUMNS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "fusion": ("method", str),
    "attention": ("attention", str),
    "shots": ("shots", str),
    "parameters": ("parameters", lambda count: f"{count / 1e6:,.0f} M"),
    "episodes": ("episodes", str),
    "dropout_rate": ("dropout", str),
    "setup_seconds": ("set-up s", "{:,.2f}".format),
    "step_seconds": ("step s", "{:,.2f}".format),
    "median_seconds": ("median ms", lambda seconds: f"{1000 * seconds:,.1f}"),
    "p99_seconds": ("99th % ms", lambda seconds: f"{1000 * seconds:,.1f}"),
    "queries_per_second": ("queries/s", "{:,.2f}".format),
    "relative_time": ("relative", "{:,.2f}".format),
    "ceiling": ("ceiling GFLOP/s", lambda rate: f"{rate / 1e9:,.0f}"),
    "share_of_ceiling": ("share", "{:.0%}".format),
    "share_of_sustained": ("of its mean", "{:.0%}".format),
    "padding": ("padding", "{:.1%}".format),
    "peak_bytes": ("peak GB", lambda size: f"{size / 1e9:.1f}"),
    "compile_seconds": ("compile s", "{:.1f}".format),
}
_TITLES = {
    "speed": "Speed. Relative time includes the set-up, for {queries:,} queries.",
    "latency": "One query at a time, with 16 shots.",
    "kernels": "The encoder's attention.",
    "training": "A meta-training update, on random weights.",
}


def caption(record: Figures) -> str:
    return "{model} in {dtype} on {hardware}; {workload}".format(**record)


def tables(record: Figures) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yields the title, header and rows of each part that was measured."""
    for part, title in _TITLES.items():
        if rows := record.get(part):
            names = [name for name in _COLUMNS if any(name in row for row in rows)]
            cells = [[_COLUMNS[n][1](row[n]) if n in row else "" for n in names] for row in rows]
            yield title.format(**record), [_COLUMNS[name][0] for name in names], cells


def notes(record: Figures) -> Iterator[str]:
    """Yields the lines that follow the tables."""
    if "break_even" in record:
        yield "Queries after which fine-tuning has taken less time:"
        for name, count in record["break_even"].items():
            yield f"  {name}: {'never' if count is None else format(count, ',.0f')}"
    if record.get("kernels") == []:
        yield "Only plain attention runs on this device, in this type."
    for row in record.get("kernels", [])[1:]:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in row["errors"].items())
        yield f"Relative error of {row['attention']}: {errors}"


def chart(record: Figures) -> str | None:
    """Draws each method's time per query against zero-shot's as an SVG, if any has shots."""
    rows = record.get("speed", [])
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows[1:]:
        if "queries" in row:
            slower = rows[0]["queries_per_second"] / row["queries_per_second"]
            series.setdefault(row["fusion"], []).append((row["shots"], slower))
    if not series:
        return None
    styles = charts.Styles(series)
    lines = [
        charts.Line(name, [(shots, Estimate(time)) for shots, time in sorted(points)], styles(name))
        for name, points in series.items()
    ]
    drawn = charts.lines(
        "Time a query",
        lines,
        ticks={shots: str(shots) for points in series.values() for shots, _ in points},
        levels={"zero-shot": 1},
        xscale="log",
        xlabel="\n".join(["shots", *textwrap.wrap(printable(caption(record)), 56)]),
        ylabel="time a query, relative to zero-shot",
        ylim=(0, None),
    )
    return drawn._replace(height=drawn.height + 0.6).save("svg").decode()
