"""The page in Chromium, on a phone and on a desktop."""

import re
import shutil
import subprocess
from statistics import fmean
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import fidicl_jax as fi
from fidicl_jax.results.folder import Cell, ResultFolder
from tests.report.folders import HOSTILE, plan, write

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
TASKS = ["news", HOSTILE, *"uvwxyz"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    plans = [plan(TASKS, fusion, shots) for fusion in ("fid", "mine") for shots in (8, 2, 4)]
    plans += [plan(TASKS, "zero-shot", 0), plan(TASKS, "fid", 8, "other_task")]
    path = write(
        tmp_path_factory.mktemp("results"),
        *plans,
        own=("plain", HOSTILE),
        rows=24,
        text=HOSTILE,
        skill={"mine": 1},
        model="work/my-run/export",
        notes=[HOSTILE],
        identity={HOSTILE: HOSTILE},
        query_rows=dict.fromkeys(TASKS, 24),
    )
    fi.write_report(path)
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=[375, 1280])
def page(request, browser, folder):
    size = {"width": request.param, "height": 800}
    context = browser.new_context(viewport=size, offline=True)
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on(
        "request", lambda sent: sent.url.startswith(("file:", "data:")) or problems.append(sent)
    )
    page.goto((folder / "report.html").as_uri())
    yield page
    assert not problems
    assert page.title().startswith("Evaluation of")
    assert not page.locator("#planted").count()
    context.close()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_first_look(page):
    expect(page.locator(".lead")).to_be_in_viewport()
    expect(page.locator(".lead")).to_contain_text("from mine, 8 shots")
    expect(page.locator("#accuracy .level").first).to_contain_text("chance")
    expect(page.locator("#differences h2")).to_have_text("Differences from mine, 8 shots")
    expect(page.locator(".run h3")).to_have_text("my-run")
    assert "paper" not in page.evaluate(
        "[...document.querySelectorAll('h1, p, li, tr, svg')].map(e => e.textContent).join()"
    )
    rows = page.locator("#others th[scope=row]").all_text_contents()
    assert [row.split()[1] for row in rows if row.startswith("mine")] == ["2", "4", "8"]
    assert fits(page)


def test_from_a_number_to_its_examples_by_keyboard(page, folder):
    cell = Cell("news", "plain", "fid", 8, 1, "none")
    results = {result.cell: result for result in ResultFolder(folder).results()}
    ours, theirs = results[cell], results[cell._replace(fusion="mine")]
    for section, rows in (
        ("accuracy", np.not_equal(ours.predictions, 0)),
        ("differences", np.not_equal(ours.predictions, theirs.predictions)),
    ):
        row = page.locator(f"#{section} tr", has_text=re.compile(r"^fid, 8 shots my-run")).first
        row.locator("a").nth(1).press("Enter")
        expect(page.locator("#templates h2")).to_be_in_viewport()
        page.locator("#behind summary", has_text="plain: ").press("Enter")
        page.locator("#behind summary", has_text=f"seed 1: {100 * ours.accuracy:.1f}").press(
            "Enter"
        )
        expect(page.locator("#behind .example")).to_have_count(int(rows.sum()))
        first = int(np.flatnonzero(rows)[0])
        example = page.locator("#behind .example", has=page.get_by_text(f"row {first}", exact=True))
        assert example.locator("p").first.text_content() == f"{HOSTILE} {first}"
        for score in ours.scores[first]:
            expect(example).to_contain_text(f"{score:z.2f}")
        assert fits(page)


def test_tables_and_charts_can_be_taken_away(page):
    def downloaded(selector):
        with page.expect_download() as download:
            page.locator(selector).first.click()
        return download.value.path().read_text("utf-8-sig")

    assert downloaded("#accuracy a:text('CSV')").startswith("model,method,mean of 8,")
    assert r"\toprule" in downloaded("#accuracy a:text('LaTeX')")
    chart = ElementTree.fromstring(downloaded("#shots button"))
    assert {"fid", "mine"} <= {one.text for one in chart.findall(".//{*}text")}
    page.locator("#accuracy table").select_text()
    copied = page.evaluate("getSelection().toString()").strip().splitlines()
    assert [line.count("\t") for line in copied] == [1 + len(TASKS)] * 6


def test_a_dark_theme(page):
    def brightness(name):
        colour = page.evaluate(f"getComputedStyle(document.body).{name}")
        return fmean(map(int, re.findall(r"\d+", colour)))

    assert brightness("color") < 60 < 200 < brightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert brightness("backgroundColor") < 60 < 200 < brightness("color")
    expect(page.locator("svg").first).to_have_css("filter", re.compile("invert"))


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_printing_loses_nothing(page, tmp_path):
    cells = page.locator("td").all_text_contents()
    page.pdf(path=tmp_path / "page.pdf")
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "page.pdf", "-"], text=True)
    text = "".join(text.split())
    assert not [cell for cell in cells if "".join(cell.split()) not in text]
    assert "z:plain" in text and "seed1:" in text and "Rightanswer:yes" in text
