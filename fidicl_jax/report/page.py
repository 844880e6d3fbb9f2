"""Renders a report as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from fidicl_jax.report import charts, sheets
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.report.examples import Breakdown
from fidicl_jax.report.exhibits import Sections
from fidicl_jax.report.findings import Findings
from fidicl_jax.report.intervals import Estimate

_TEMPLATES = Path(__file__).with_name("templates")


def of_findings(found: Findings, sections: Sections) -> str:
    breakdown = Breakdown(found.runs)
    # With no "<" in it, the data cannot end its script element.
    data = json.dumps(breakdown.data(), ensure_ascii=False, separators=(",", ":"))
    context = {"data": data.replace("<", "\\u003c"), "place": breakdown.place}
    template = "study.html" if found.study else "page.html"
    return _render(template, found=found, study=found.study, sections=sections, **context)


def of_gains(gains: GainsReport, sections: Sections) -> str:
    return _render("gains.html", gains=gains, sections=sections)


def of_check(check: Mapping[str, Any], name: str) -> str:
    """Renders a `Check`, given as plain values, of the labelled file called `name`."""
    curve, wanted = check["evaluation"]["curve"], check["calibration"]
    points = [(100 * point["coverage"], Estimate(100 * point["precision"])) for point in curve]
    chart = charts.lines(
        "Precision against coverage",
        [charts.Line("", points, charts.Styles(["fid"])("fid") | {"markersize": 3})],
        levels={"the precision that is wanted": 100 * wanted["precision"]} if wanted else {},
        xlabel="rows that get a label, in percent",
        ylabel="precision, in percent",
        xlim=(0, 102),
    )
    return _render("check.html", name=Path(name).name, chart=chart, most=100, **check)


def _render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script, salts = (_TEMPLATES / "page.js").read_text(encoding="utf-8"), map(str, count())
    environment.filters |= {
        "figure": "{:.1f}".format,
        "svg": lambda chart: chart.inline(next(salts)),
        # Excel reads a CSV as UTF-8 only if it starts with a byte-order mark.
        "csv_address": lambda sheet: _address("text/csv", "\ufeff" + sheet.csv()),
        "latex_address": lambda sheet: _address("application/x-tex", sheets.latex([sheet])),
    }
    # The page's policy lets this one script run, and no other.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, digest=digest, **context)


def _address(kind: str, text: str) -> str:
    return f"data:{kind};charset=utf-8,{quote(text, safe='/,:$+=', errors='replace')}"
