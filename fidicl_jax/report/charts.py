"""Draws every chart with Matplotlib, for a page and for files alike."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.sheets import printable

_WIDTH = 4.4  # inches, at which 9-point text is still legible on a phone
_SETTINGS = {
    "font.size": 9,
    "text.parse_math": False,  # users' names may hold dollar signs
    "svg.fonttype": "none",  # text stays text
    "pdf.fonttype": 42,  # as publishers ask
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e1e4e8",
    "lines.markersize": 5.5,
}
_NO_METADATA = {"svg": ["Date", "Creator", "Format", "Type"], "pdf": ["CreationDate"]}
# After Okabe and Ito's palette for colour-blind readers. As the three counts share no factor,
# 312 styles differ, and each of the first 13 has its own shape.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#39404a", "#7a6a00")
_SHAPES, _DASHES = "os^Dv>P<X*hdp", ("-", "--", "-.")
_GREY, _LEVEL_DASHES = "#555d68", ("--", ":", "-.")
_USUAL = {"fid": 0, "concat": 1, "ensemble": 2, "readout": 3, "zero-shot": 6}


class Styles:
    """Gives each name a style of its own. The usual methods keep theirs from report to report."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._numbers = {name: _USUAL[name] for name in names if name in _USUAL}

    def __call__(self, name: str, hollow: bool = False) -> dict[str, Any]:
        taken = self._numbers.values()
        free = next(n for n in (_USUAL.get(name, 7), *range(len(taken) + 1)) if n not in taken)
        number = self._numbers.setdefault(name, free)
        return {
            "color": _COLOURS[number % len(_COLOURS)],
            "marker": _SHAPES[number % len(_SHAPES)],
            "linestyle": _DASHES[number // len(_COLOURS) % len(_DASHES)],
            "markerfacecolor": "white" if hollow else None,
        }


class Chart(NamedTuple):
    title: str
    height: float  # in inches
    draw: Callable[[Axes], None]

    def save(self, kind: str, salt: str = "") -> bytes:
        """Returns a file of the `kind` "svg" or "pdf". The same chart gives the same bytes."""
        file = io.BytesIO()
        settings: list[Any] = ["default", _SETTINGS | {"svg.hashsalt": salt}]
        with style.context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's viewer has more fonts
            figure = Figure(figsize=(_WIDTH, self.height), layout="constrained")
            self.draw(figure.subplots())
            figure.savefig(file, format=kind, metadata=dict.fromkeys(_NO_METADATA[kind]))
        return file.getvalue()

    def inline(self, salt: str = "") -> str:
        """Returns an `svg` element. Each on a page needs its own `salt`, for its ids."""
        text = self.save("svg", salt).decode()
        return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])


class Dot(NamedTuple):
    """A row of a dot chart."""

    label: str
    value: Estimate
    style: Mapping[str, Any]
    spread: Sequence[float] = ()  # drawn small, under the interval


class Line(NamedTuple):
    label: str
    points: Sequence[tuple[float, Estimate]]
    style: Mapping[str, Any]
    ringed: float | None = None  # the x of a point to single out


def dots(title: str, rows: Sequence[Dot], axis: str, levels: Mapping[str, float]) -> Chart:
    """Returns a chart with a row for each estimate, and an upright line for each of `levels`."""
    labels = [_wrapped(row.label, 22) for row in rows]
    pitch = 0.1 + 0.13 * max(label.count("\n") + 1 for label in labels)

    def draw(axes: Axes) -> None:
        for place, (_, value, look, spread) in enumerate(rows):
            axes.plot([value.low, value.high], [place] * 2, color=look["color"])
            axes.plot(value.mean, place, **look)
            if len(spread) > 1:
                below = [place + 0.3] * len(spread)
                axes.plot(spread, below, "|", color=look["color"], markersize=3.5, alpha=0.7)
            beside: dict[str, Any] = {"xycoords": axes.get_yaxis_transform(), "va": "center"}
            axes.annotate(value.figure, (1.03, place), **beside)
        axes.set_yticks(range(len(rows)), labels)
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=_wrapped(axis, 34))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        _legend(axes, _levels(axes.axvline, levels), columns=2)

    return Chart(title, 0.8 + pitch * len(rows) + 0.2 * len(levels), draw)


def lines(
    title: str,
    series: Sequence[Line],
    *,
    ticks: Mapping[float, str] | None = None,
    levels: Mapping[str, float] | None = None,
    **settings: Any,
) -> Chart:
    """Returns a chart of `series`, with a level line for each of `levels`.

    `ticks` label the x axis, and `settings` go to Matplotlib's `Axes.set`.
    """
    levels = levels or {}
    labels = [_wrapped(label, 54) for label in [*(line.label for line in series), *levels] if label]
    columns = 2 if all(len(label) <= 24 for label in labels) else 1

    def draw(axes: Axes) -> None:
        handles = []
        for label, points, look, ringed in series:
            across, up = [x for x, _ in points], [value.mean for _, value in points]
            (drawn,) = axes.plot(across, up, **look)
            handles += [(label, drawn)] * bool(label)
            for x, value in points:
                if value.margin:
                    axes.plot([x, x], [value.low, value.high], color=look["color"], linewidth=1)
                if x == ringed:
                    axes.plot(x, value.mean, "o", color=look["color"], ms=13, fillstyle="none")
        handles += _levels(axes.axhline, levels)
        axes.set(**settings)
        axes.minorticks_off()
        if axes.get_yscale() == "log":  # whose own labels need mathematics
            axes.yaxis.set_major_formatter("{x:g}")
        if ticks:
            axes.set_xticks([*ticks], [_wrapped(label, 8) for label in ticks.values()])
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
        _legend(axes, handles, columns)

    return Chart(title, 2.7 + 0.19 * sum(one.count("\n") + 1 for one in labels) / columns, draw)


def _levels(draw: Callable[..., Any], levels: Mapping[str, float]) -> list[tuple[str, Any]]:
    line = partial(draw, color=_GREY, linewidth=1, zorder=1)
    return [
        (name, line(value, linestyle=_LEVEL_DASHES[number % len(_LEVEL_DASHES)]))
        for number, (name, value) in enumerate(levels.items())
    ]


def _legend(axes: Axes, handles: Sequence[tuple[str, Any]], columns: int) -> None:
    if named := [(_wrapped(label, 54), handle) for label, handle in handles if label]:
        labels, drawn = zip(*named, strict=True)
        axes.figure.legend(drawn, labels, loc="outside lower left", ncols=columns, frameon=False)


def _wrapped(text: str, width: int) -> str:
    """Returns at most three lines. Names often differ only at the end, so the middle gives way."""
    found = textwrap.wrap(printable(text), width)
    return "\n".join(found if len(found) <= 3 else [found[0], "…", found[-1]])
