"""Reads the docs' pages: their code blocks, `fidicl` commands, links and headings."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "examples/research.ipynb"
# In the order in which a reader meets them.
GUIDES = [
    ROOT / "README.md",
    *(
        page
        for part in ("start", "how-to", "reference")
        for page in sorted(ROOT.glob(f"docs/{part}/*.md"))
    ),
]
PAGES = [*GUIDES, *sorted(ROOT.glob("docs/*.md")), ROOT / "CONTRIBUTING.md"]


def page_id(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    """Returns each fenced block's info string, such as "sh parse-only", and its text."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def commands(script):
    """Returns the arguments of each `fidicl` line of a shell block."""
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fidicl ")]


def save_gin_files(page, folder):
    """Saves each `gin` block under the name in its first line, which is a comment."""
    for info, text in blocks(page):
        if info == "gin":
            (folder / text.split()[1]).write_text(text)


def links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    return [target for token in inline if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """Returns the headings' anchors, as GitHub makes them."""
    parsed = tokens(page)
    titles = [
        parsed[n + 1].content for n, token in enumerate(parsed) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
