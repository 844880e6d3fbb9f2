"""Tables and figures that are taken away from a report."""

import csv
import io
import re
import shutil
import subprocess
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from tests.report.folders import (
    HOSTILE,
    SPREADSHEET,
    TEX,
    page_of,
    plan,
    study,
    write,
)

TASKS = [TEX, SPREADSHEET, HOSTILE, "c", "d", "e"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    plans = plan(TASKS), plan(TASKS, TEX), plan(TASKS, shots=2)
    return write(tmp_path_factory.mktemp("results"), *plans, model=TEX, skill={"fid": 1})


@pytest.fixture(scope="module")
def page(folder):
    return page_of(folder, "--baseline", "fid")


def test_the_latex_has_the_pages_numbers_and_its_best(folder, page):
    text = fi.write_report(folder, folder / "table.tex", "fid").read_text()
    found = re.findall(r"\$(\\mathbf\{)?([-+\d.]+)\}?(?:_\{\\pm ([\d.]+)\})?\$", text)
    numbers = [figure + f" ±{margin}" * bool(margin) for _, figure, margin in found]
    assert sorted(numbers) == sorted(
        cell.text for cell in page.select("td") if cell.text != "\N{EN DASH}"
    )
    best = [cell.text.split()[0] for cell in page.select("#accuracy .best, #others .best")]
    assert best and sorted(figure for bold, figure, _ in found if bold) == sorted(best)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_tex_sets_the_tables_and_figures_and_text_stays_text(folder, page, tmp_path):
    flags = "--output", tmp_path / "table.tex", "--figures", tmp_path / "figures"
    assert main(["report", str(folder), *map(str, flags)]) == 0
    drawn = sorted((tmp_path / "figures").glob("*.svg"))
    assert len(drawn) == len(page.select("figure"))
    assert all(ElementTree.parse(path).findall(".//{*}text") for path in drawn)
    (tmp_path / "x.tex").write_text("INCLUDED")
    images = "".join(rf"\includegraphics[width=4cm]{{figures/{path.stem}.pdf}} " for path in drawn)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}\input{{table}}\clearpage {images}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "paper.pdf", "-"], text=True)
    assert "INCLUDED" not in text
    assert r"%&\input{x}$b$#" in "".join(text.split())
    assert all(cell.text.split()[0] in text for cell in page.select("#accuracy td"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_a_large_study_fits_an_articles_pages(tmp_path):
    names, tasks = (
        [f"fid_base_lr_0.0001_seed_{n}" for n in range(20)],
        [*"abcdef", "long_name_" * 3],
    )
    for name in names:
        write(tmp_path / name / "results", plan(tasks), seeds=[0], own=["one"], rows=50)
    study(tmp_path, *({"name": name, "settings": {"Training.seed": name}} for name in names))
    fi.write_report(tmp_path, tmp_path / "table.tex")
    source = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", source]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert not re.findall("Overfull.*|Float too large.*", printed)


def test_the_csv_has_the_pages_numbers_and_no_formula(page):
    for section in ("accuracy", "differences"):
        address = page.select_one(f"#{section} a[download$=csv]")["href"]
        head, *rows = csv.reader(io.StringIO(unquote(address.partition(",")[2], "utf-8-sig")))
        assert {"'=1+1", "'=1+1 margin", TEX} <= set(head)
        shown = page.select_one(f"#{section} table").select("tr")[1:]
        for row, line in zip(rows, shown, strict=True):
            figures = " ".join(cell.text for cell in line.select("td")).replace("±", "").split()
            assert [cell for cell in row[2:] if cell] == figures
