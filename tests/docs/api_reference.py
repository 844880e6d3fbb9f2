"""Writes docs/reference/python.md from the docstrings: python -m tests.docs.api_reference"""

import inspect
import re
from functools import reduce
from pathlib import Path

from docstring_parser import DocstringStyle, parse

import fidicl_jax

PAGE = Path(__file__).parents[2] / "docs/reference/python.md"
# A class's other members are internal.
SECTIONS = {
    "Classifying and generating": """
        FewShotClassifier .from_pretrained .suggest .transform .fit .partial_fit .remove .predict
        .predict_proba .decide .explain .score .evaluate .calibrate .warmup .save .load
        predict_file PredictionSummary .accuracy PredictedRow Estimate generate""",
    "Choosing rows, checking and serving": """
        suggest_file check_file Check Evaluation Calibration serve""",
    "Settings and training": """
        load_config Experiment .override train load_run
        TrainingRun .export .metrics .validation .steps .at""",
    "Evaluating": """
        evaluate run_study load_results Results .to_pandas .to_arrow .predictions write_report
        compare""",
    "Extending": "add_learner add_method tasks.add_task export_tasks",
    "The model": "load_checkpoint export_checkpoint T5 .__call__ T5Config fid_loss",
    "Errors": "InputError Stopped FidiclWarning",
}
INTRODUCTION = """\
<!-- Written from the docstrings by `python -m tests.docs.api_reference`. Edit those. -->
# Python API

These are the public names of `fidicl_jax`, which the docs import as `fi`. They keep working from
release to release, and all other modules are internal. `fi.__version__` is the package's version.

- **Bad input** raises `InputError`, a `ValueError`, with the message that the command would print.
  The library never exits.
- **It prints nothing** unless you ask. `progress=True` shows one updating bar. Doubts are raised as
  `FidiclWarning`s, and notes go to the `fidicl_jax` logger at level INFO.
- **It works in a notebook and off the main thread.** No signal handler or JAX setting outlives a
  call. Only on the main thread does a training or a service catch Ctrl-C and SIGTERM.
"""


def render():
    import fidicl_jax.tasks  # noqa: F401

    contents, parts = [], []
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        owner, links = "", []
        for name in names.split():
            if name.startswith("."):
                parts += entry(owner + name, "####")
            else:
                owner = name
                links.append(f"[`{name}`](#{name.lower().replace('.', '')})")
                parts += entry(name, "###")
        contents.append(f"| {title} | {', '.join(links)} |")
    table = "\n".join(["| For | Names |", "|---|---|", *contents])
    return "\n\n".join([INTRODUCTION.strip(), table, *parts]) + "\n"


def entry(name, level):
    value = reduce(getattr, name.split("."), fidicl_jax)
    doc = parse(inspect.getdoc(value), DocstringStyle.GOOGLE)
    parts = [f"{level} `{name}`"]
    if inspect.isroutine(value) or (inspect.isclass(value) and takes_arguments(doc)):
        parts.append(f"`{name}{signature(value)}`")
    parts += filter(None, [doc.short_description, doc.long_description])
    for kind, heading in (("param", "Argument"), ("attribute", "Attribute")):
        rows = [
            f"| `{item.arg_name}` | {one_line(item.description).replace('|', '&#124;')} |"
            for item in doc.params
            if item.args[0] == kind
        ]
        if rows:
            parts.append("\n".join([f"| {heading} | Meaning |", "|---|---|", *rows]))
    if doc.returns:
        parts.append(f"**Returns:** {one_line(doc.returns.description)}")
    parts += [f"**Raises `{item.type_name}`:** {one_line(item.description)}" for item in doc.raises]
    return parts


def takes_arguments(doc):
    return any(item.args[0] == "param" for item in doc.params)


def signature(function):
    """Without annotations, whose aliases mean nothing to a reader."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(parameters)))


def one_line(text):
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(render())
