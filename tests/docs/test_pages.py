"""What can be checked without running a model: links, flags, gin names and the API's reference."""

import re

import nbformat
import pytest

import fidicl_jax
from fidicl_jax.cli import main, options
from tests.docs import api_reference
from tests.docs.pages import (
    NOTEBOOK,
    PAGES,
    ROOT,
    anchors,
    blocks,
    commands,
    links,
    page_id,
    save_gin_files,
)

INDEX = ROOT / "docs/index.md"


def is_dead(source, link):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target)))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if is_dead(page, link)] == []


def test_the_notebooks_links_lead_somewhere():
    text = "\n".join(cell.source for cell in nbformat.read(NOTEBOOK, 4).cells)
    found = re.findall(r"\]\((\S+?)\)", text)
    assert found
    assert [link for link in found if is_dead(NOTEBOOK, link)] == []


def test_the_index_links_to_every_page():
    linked = {(INDEX.parent / link.partition("#")[0]).resolve() for link in links(INDEX)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {INDEX}


def test_pages_that_the_source_names_exist():
    files = [
        file
        for part in ("fidicl_jax", "gin", "launch", "tasks")
        for file in (ROOT / part).rglob("*")
    ]
    text = "".join(file.read_text() for file in files if file.suffix in (".py", ".gin"))
    assert [
        name for name in re.findall(r"docs/[\w/-]+\.md", text) if not (ROOT / name).exists()
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_commands_parse_and_their_gin_settings_load(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_gin_files(page, tmp_path)
    for info, text in blocks(page):
        assert info in ("python", "sh", "sh parse-only", "gin", "csv", "text", "")
        for command in commands(text) if info.startswith("sh") else []:
            arguments = main.parse(command)
            if command[:1] == ["launch"] and command[2] == "run":
                arguments = main.parse(arguments.command)
            if hasattr(arguments, "gin_file"):
                options.config(arguments)


def test_every_command_and_public_name_is_in_the_reference():
    listed = (ROOT / "docs/reference/commands.md").read_text()
    assert [name for name in main.COMMANDS if f"`{name}`" not in listed] == []
    assert {name.lower() for name in fidicl_jax.__all__} <= anchors(api_reference.PAGE)


def test_the_api_reference_says_what_the_docstrings_say():
    advice = "run python -m tests.docs.api_reference"
    assert api_reference.PAGE.read_text() == api_reference.render(), advice


def test_the_stored_notebook_was_run_and_names_no_machine():
    cells = [cell for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert "error" not in {output.output_type for output in outputs}
    assert re.findall(r"(?<![\w<])/(?:tmp|home|root|Users|var|work)/\S*", str(outputs)) == []
