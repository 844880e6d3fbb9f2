"""The benchmark's tables, in Markdown, and its chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.accuracy.sets import LANGUAGES, SIX

Rows = Sequence[dict[str, Any]]
METHODS = {
    "zero-shot": "Zero-shot, base",
    "fid": "FiD, base, not meta-trained",
    "auto": "The default",
    "auto-unlabelled": "The default, with unlabelled rows",
    "auto-t5": "The readout, T5 alone",
    "encoder": "The readout, MiniLM alone",
    "gpt2": "The readout, GPT-2 alone",
    "smollm": "The readout, SmolLM2-135M alone",
    "mpnet": "Frozen mpnet",
    "minilm": "Frozen MiniLM",
    "multilingual": "Frozen multilingual MiniLM",
    "zero-shot-small": "Zero-shot, small",
    "fid-small": "FiD, small, meta-trained",
    "matched-small": "Matched FiD, small",
    "finetune-small": "Fine-tuning, small",
    "t-few-small": "T-Few, small",
    "setfit": "SetFit on mpnet",
}
GRADIENT_FREE = list(METHODS)[:-3]
TIMED = ("zero-shot", "fid", "auto", "auto-t5", "encoder", "gpt2", "smollm", "mpnet", "minilm")


def mean(rows: Rows, key: str, datasets: Iterable[str], **where: Any) -> float | None:
    """Over draws, and then over the sets. None unless every set has a result."""
    where = {"names": "real", "shots": 0 if "zero" in where["method"] else 8} | where
    chosen = [row for row in rows if row.get(key) is not None and where.items() <= row.items()]
    by_set = [[row[key] for row in chosen if row["dataset"] == name] for name in datasets]
    return fmean(map(fmean, by_set)) if all(by_set) else None


def table(title: str, head: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{100 * value:.1f}" if isinstance(value, float) else value or ""

    filled = [line for line in lines if any(value is not None for value in line[1:])]
    print(f"\n{title}\n")
    for line in (head, ["---"] * len(head), *filled):
        print(f"| {' | '.join(map(cell, line))} |")


def show(rows: Rows, timed_set: str, three: Sequence[str], chart: Path) -> None:
    costs = {
        row["method"]: row for row in rows if row.get("dataset") == timed_set and "rate" in row
    }
    costs |= {row["cost_of"]: row for row in rows if "cost_of" in row}

    def accuracy(method: str, datasets: Iterable[str] = SIX, **where: Any) -> float | None:
        return mean(rows, "accuracy", datasets, method=method, **where)

    groups = {name: [name] for name in SIX} | {"six sets": SIX, "three sets": three}
    table(
        "Accuracy with 8 shots a class, and real names",
        ["Method", *groups],
        ([title, *(accuracy(m, one) for one in groups.values())] for m, title in METHODS.items()),
    )
    table(
        "Accuracy on the six sets, by shots a class",
        ["Method", "1", "4", "8", "16"],
        (
            [f"{METHODS[m]}; {names}", *(accuracy(m, names=names, shots=k) for k in (1, 4, 8, 16))]
            for m in GRADIENT_FREE
            for names in ("real", "arbitrary", "swapped")
        ),
    )
    table(
        "Accuracy with 8 shots a class, and other names",
        ["Method", *SIX],
        (
            [f"{METHODS[m]}; {names}", *(accuracy(m, [one], names=names) for one in SIX)]
            for m in GRADIENT_FREE
            for names in ("arbitrary", "swapped")
        ),
    )
    groups = {name: [name] for name in LANGUAGES} | {"four languages": LANGUAGES}
    table(
        "Accuracy in other languages, with 8 shots a class",
        ["Method", *groups],
        ([title, *(accuracy(m, one) for one in groups.values())] for m, title in METHODS.items()),
    )
    measures = {
        "chance, six sets": ("chance", SIX, 8),
        "calibration error, six sets": ("ece", SIX, 8),
        "self-check intervals that hold": ("in_interval", SIX, 8),
        "banking77": ("accuracy", ["banking77"], 4),
        "imdb": ("accuracy", ["imdb"], 8),
    }
    for key in ("accuracy", "auroc", "rejected", "answered", "answered_accuracy"):
        measures[f"clinc_oos, {key}"] = key, ["clinc_oos"], 4
    methods = "auto", "auto-unlabelled", "auto-t5", "auto-short", "encoder", "mpnet", "minilm"
    table(
        "More measures, in percent",
        ["", *methods],
        (
            [title, *(mean(rows, key, datasets, method=m, shots=k) for m in methods)]
            for title, (key, datasets, k) in measures.items()
        ),
    )
    table(
        f"Cost on {timed_set}",
        ["Method", "Seconds to fit", "Queries a second"],
        (
            [METHODS.get(m, m), f"{c['fit_seconds']:.1f}", f"{c['rate']:.1f}"]
            for m, c in costs.items()
        ),
    )
    points = {
        METHODS[m]: (cost["fit_seconds"] + 1000 / cost["rate"], 100 * score)
        for m, cost in costs.items()
        if m in METHODS and (score := accuracy(m, three)) is not None
    }
    if points:
        _draw(points, three, chart)


def _draw(points: dict[str, tuple[float, float]], datasets: Sequence[str], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        ours = name.startswith(("The", "Matched"))
        axes.scatter(*point, color="#c2410c" if ours else "#475569")
        axes.annotate(name, point, xytext=(6, -3), textcoords="offset points", fontsize=9)
    axes.set(xlabel="Seconds to fit and to classify 1,000 rows")
    axes.set(ylabel="Accuracy (%)", title=f"8 shots a class: {', '.join(datasets)}")
    axes.set_xlim(0, 1.25 * max(seconds for seconds, _ in points.values()))
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
