"""Prints predicted rows as they come, and then their accuracy."""

from datetime import timedelta

from rich.cells import cell_len

from fidicl_jax.cli import terminal
from fidicl_jax.predict.records import PredictedRow
from fidicl_jax.predict.summary import Estimate, PredictionSummary

_CHOICE_WIDTH = 48  # for rows that bring their own choices, which are not known ahead


class TablePrinter:
    """Prints a line for each predicted label or, with `top`, for each of the likeliest choices."""

    def __init__(self, top: int | None = None) -> None:
        self._top = top
        self._widths: list[int] = []

    def __call__(self, row: PredictedRow) -> None:
        if not self._widths:
            self._print_header(row)
        prediction, probabilities = row.added["prediction"], row.added["probabilities"] or {}
        count = len(prediction) if isinstance(prediction, list) else int(prediction is not None)
        ranked = sorted(probabilities, key=lambda choice: -probabilities[choice])
        lines = [] if count else [("(none)" if probabilities else "", "")]
        lines += [(name, f"{probabilities[name]:.2f}") for name in ranked[: self._top or count]]
        self._print(row.text, *lines[0], row.label or "")
        for line in lines[1:]:
            self._print("", *line, "")
        for column, start in (("explanation", ""), ("runner_up_explanation", "runner-up's ")):
            for shot in row.added.get(column) or ():
                text = f"  {start}shot {shot['shot']}: {shot['text']}"
                self._print(text, shot["label"], f"weight {shot['weight']:.2f}", "")

    def _print_header(self, first: PredictedRow) -> None:
        longest = max(map(cell_len, first.classes), default=_CHOICE_WIDTH)
        width = max(longest, len("prediction"))
        columns = {"prediction": width, "probability": len("probability")}
        if first.label is not None:
            columns["label"] = 2 * width if isinstance(first.added["prediction"], list) else width
        rest = terminal.width() - sum(columns.values()) - 2 * len(columns)
        self._widths = [max(20, rest), *columns.values()]
        self._print("text", *columns)
        self._print(*("-" * size for size in self._widths))

    def _print(self, *cells: str) -> None:
        terminal.print_row(cells[: len(self._widths)], self._widths)


def print_answer(row: PredictedRow) -> None:
    terminal.print_row([row.text], [terminal.width()])
    print(terminal.plain(f"  {row.added['prediction'] or ''}"))


def print_summary(summary: PredictionSummary) -> None:
    correct, scored, answered = summary.correct, summary.scored, summary.answered
    if summary.estimate:
        _print_estimate(summary.rows, summary.estimate)
    if summary.agreement is not None and (rows := summary.rows - summary.empty):
        print(
            f"The student answered {summary.by_student:,} of {rows:,} rows, and sent back "
            f"{1 - summary.by_student / rows:.1%}. Agreement with the full classifier, on the "
            f"held-out sample: {summary.agreement:.1%}."
        )
    if summary.abstained:
        terminal.say(
            f"Abstained on {summary.abstained:,} of {summary.rows - summary.empty:,} rows."
        )
    if scored:
        print(f"Accuracy: {summary.accuracy:.1%} ({correct:,} of {scored:,} labelled rows)")
    if 0 < answered < scored:
        correct -= summary.rejected
        print(f"Where it answered: {correct / answered:.1%} ({correct:,} of {answered:,})")


def _print_estimate(rows: int, found: Estimate) -> None:
    def cost(seconds: float, size: int) -> str:
        clock = timedelta(seconds=round(seconds))
        return f"{seconds / 3600:,.3g} hours ({clock}), {size / 1e9:.1f} GB of memory"

    print(f"Estimate for {rows:,} rows, of which {found.distinct_rows:,} are distinct:")
    print(f"  without --fast: {cost(found.seconds, found.peak_bytes)}")
    if found.fast_seconds is None or found.fast_peak_bytes is None:
        print("  with --fast: the same, as there would be no student")
    else:
        sent_back = f"sending back {found.sent_back:.0%} of the rows"
        print(f"  with --fast: {cost(found.fast_seconds, found.fast_peak_bytes)}, {sent_back}")
