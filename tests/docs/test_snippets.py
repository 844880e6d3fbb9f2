"""Runs the notebook and the guides' code, as a reader would in one folder and one Python session.

A page's `python` blocks and the `fidicl` lines of its `sh` blocks run in order, and a `gin` block
is saved under the name in its first line. Commands that need hardware, a bucket or minutes stand
in `sh parse-only` blocks, which test_pages.py checks. Each page also works alone, but is then
slower, since pages share their finished runs.
"""

import csv
import json
import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.docs.pages import GUIDES, NOTEBOOK, ROOT, blocks, commands, page_id, save_gin_files

FILES = {
    "more.csv": "text,label\nHow do I send this back?,returns\nI want to return it.,returns\n",
    "pairs.csv": "premise,hypothesis,label\nIt rains.,It is wet.,yes\nIt rains.,It is dry.,no\n",
    "new_pairs.csv": "premise,hypothesis\nIt snows.,It is cold.\n",
    "questions.csv": "text\nWhat is the capital of Peru?\n",
}
RUN_COMMAND = "assert __import__('fidicl_jax.cli.main').cli.main.main({}) == 0"
# So that no page leans on another's variables. `%reset` would take seconds to collect garbage.
FORGET_NAMES = "%reset_selective -f ^[^_]"
# A reader has one CPU device and XLA's optimisations, which pay over some hundreds of steps.
AS_A_READER = {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data_dir, tiny_folder):
    folder = tmp_path_factory.mktemp("reader")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "google").mkdir()
    for name in ("flan-t5-small", "flan-t5-base"):  # a folder wins over the Hub's model
        (folder / "google" / name).symlink_to(tiny_folder)
    shutil.copy(ROOT / "fidicl_jax/predict/demo_data/support.csv", folder / "labelled.csv")
    shutil.copy(ROOT / "fidicl_jax/predict/demo_data/queries.csv", folder / "rows.csv")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def execute(folder, data_dir):
    """Gives a function that runs cells in a Jupyter kernel, and fills in their outputs."""
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=900)
    env = os.environ | AS_A_READER | {"FIDICL_DATA_DIR": str(data_dir.resolve())}
    env["IPYTHONDIR"] = str(folder / ".ipython")

    def execute(cells):
        client.reset_execution_trackers()
        client.nb.cells = [nbformat.v4.new_code_cell(FORGET_NAMES), *cells]
        for index, cell in enumerate(client.nb.cells):
            client.execute_cell(cell, index)

    with client.setup_kernel(cwd=folder, env=env):
        yield execute


@pytest.fixture(scope="module")
def notebook(execute):
    """Runs the notebook, and gives its cells by tag."""
    cells = nbformat.read(NOTEBOOK, 4).cells
    execute(cells)
    return {tag: cell for cell in cells for tag in cell.metadata.get("tags", [])}


@pytest.mark.slow
def test_the_notebooks_example_gives_the_commands_numbers(notebook, folder, data_dir, tmp_path):
    script = blocks(ROOT / "docs/start/research.md")[-1][1]
    env = os.environ | AS_A_READER | {"FIDICL_DATA_DIR": str(data_dir.resolve())}
    for command in commands(script):
        if command[0] in ("train", "evaluate"):
            program = [sys.executable, "-m", "fidicl_jax", *command]
            subprocess.run(program, cwd=tmp_path, env=env, check=True)

    def numbers(root):
        lines = (root / "work/metrics.jsonl").read_text().splitlines()
        with (root / "results/results.csv").open(encoding="utf-8-sig") as file:
            rows = [row | {"model": ""} for row in csv.DictReader(file)]
        scores = [path.read_text() for path in sorted(root.glob("results/scores/*/*.json"))]
        return [json.loads(line)["loss"] for line in lines], rows, scores

    losses, rows, scores = numbers(folder)
    assert (len(losses), len(rows), len(scores)) == (100, 8, 8)
    assert numbers(tmp_path) == (losses, rows, scores)


def test_the_example_prints_only_what_it_asks_for(notebook):
    outputs = notebook["example"].outputs
    assert {output.get("name") for output in outputs} == {"stdout"}
    *steps, last = "".join(output.text for output in outputs).splitlines()
    assert [line.split(",")[0] for line in steps] == [f"{{'step': {n}" for n in range(1, 101)]
    assert last == "Finished."


def test_progress_in_a_notebook_is_one_updating_bar(notebook):
    outputs = notebook["progress"].outputs
    assert [output.output_type for output in outputs] == [
        "stream",
        "display_data",
        "execute_result",
    ]
    assert "8 of 8" in outputs[1].data["text/plain"]


def is_local(words):
    """However its block is marked, no command may reach a launcher's tools or a bucket."""
    return words[0] != "launch" and not any("://" in word for word in words)


def code_of(page):
    sources = []
    for info, text in blocks(page):
        if info == "python":
            sources.append(text)
        elif info == "sh":
            sources += [RUN_COMMAND.format(words) for words in commands(text) if is_local(words)]
    return sources


@pytest.mark.parametrize("page", [page for page in GUIDES if code_of(page)], ids=page_id)
def test_a_pages_code_runs(page, folder, execute):
    assert not any("://" in source for source in code_of(page))
    save_gin_files(page, folder)
    execute([nbformat.v4.new_code_cell(source) for source in code_of(page)])
