"""The HTML report and the notebook representation: content, escaping, size and layout."""

import os
import pickle
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import rankgam

ROW_COUNT = 200
MARKUP_NAMES = ["<script>alert(1)</script>", "=1+1", "$x_1$", "[red]", "{{7*7}}"]
MARKUP_LEVEL = '"><img src=x>'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# Loads the report in a 375 px iframe, and sets the title to the script count, the decoded image
# count, the horizontal overflow in pixels and the heading.
MOBILE_VIEWPORT_HTML = """<iframe src="report.html" style="width: 375px; border: 0" onload="
  const page = this.contentDocument, root = page.documentElement;
  document.title = [page.scripts.length, [...page.images].filter(i => i.naturalWidth).length,
    root.scrollWidth - root.clientWidth, page.querySelector('h1').innerText].join('|')
"></iframe>"""


class ParsedPage(HTMLParser):
    """The tags, link targets and whitespace-normalised text of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(4)
    frame = pd.DataFrame(rng.random((ROW_COUNT, 3)), columns=MARKUP_NAMES[:3])
    frame[MARKUP_NAMES[3]] = rng.choice([MARKUP_LEVEL, "plain"], ROW_COUNT)
    y = (
        5 * frame[MARKUP_NAMES[0]]
        + np.sin(6 * frame[MARKUP_NAMES[1]])
        + (frame[MARKUP_NAMES[3]] == MARKUP_LEVEL)
    )
    frame[MARKUP_NAMES[4]] = y + 0.1 * rng.standard_normal(ROW_COUNT) + 50 * (frame.index == 7)
    return frame.set_axis([f"<b>{row}" for row in range(ROW_COUNT)])


@pytest.fixture(scope="module")
def model(table):
    return rankgam.fit(table, MARKUP_NAMES[4])


@pytest.fixture(scope="module")
def html(model):
    figure_numbers = pyplot.get_fignums()
    report = model.report()
    assert pyplot.get_fignums() == figure_numbers
    return report


def test_sections_are_in_expected_order(html):
    assert re.findall("<h2>(.*)</h2>", html) == [
        *("Findings", "Effects", "Tables", "Diagnostics", "Excluded columns and rows")
    ]


def test_reported_values_match_model(model, table, html):
    slope, text = model.coefficients().loc[MARKUP_NAMES[0]], ParsedPage(html).text
    assert f"+{slope.estimate:.3g} per unit ({slope.lower:.3g} to {slope.upper:.3g})" in text
    assert f"{model.diagnostics()['outlier'].sum()} of 200 rows" in text
    assert f"<b>7 {table[MARKUP_NAMES[4]].iloc[7]:.3g}" in text


def test_names_are_escaped_and_resources_are_inline(html):
    page = ParsedPage(html)
    assert all(name in page.text for name in [*MARKUP_NAMES, MARKUP_LEVEL])
    assert not {"script", "b", "link"} & set(page.tags)
    assert all(link.startswith("data:image/png;base64,") for link in page.links)
    assert "url(" not in html


def test_unpickled_null_model_reports_no_effects_or_residuals(table):
    model = rankgam.fit(table[[MARKUP_NAMES[2], MARKUP_NAMES[4]]], MARKUP_NAMES[4])
    text = ParsedPage(pickle.loads(pickle.dumps(model)).report()).text
    assert "No column showed a clear effect" in text
    assert "shows no residuals" in text


def test_million_row_report_is_subsampled_below_3_mb(model, table):
    large_table = table.astype({MARKUP_NAMES[3]: "category"}).reset_index(drop=True)
    report = model.report(data=large_table.iloc[np.arange(1_000_000) % ROW_COUNT])
    assert "a random sample of 50,000 rows" in ParsedPage(report).text
    assert len(report.encode()) < 3_000_000


def test_notebook_html_is_fragment_with_scoped_css(model):
    html = model._repr_html_()
    page = ParsedPage(html)
    assert not {"html", "body", "img", "script"} & set(page.tags)
    assert all(name in page.text for name in MARKUP_NAMES)
    selectors = ",".join(re.findall(r"^([^<\n{]+) \{ ", html, re.MULTILINE)).split(",")
    assert all(selector.strip().startswith(".rankgam") for selector in selectors)


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
def test_report_renders_in_chromium_at_mobile_width(html, tmp_path):
    (tmp_path / "report.html").write_text(html, encoding="utf-8")
    (tmp_path / "mobile.html").write_text(MOBILE_VIEWPORT_HTML)
    command = [CHROMIUM, *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", (tmp_path / "mobile.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    image_count = ParsedPage(html).tags.count("img")
    assert f"<title>0|{image_count}|0|Model of {MARKUP_NAMES[4]}</title>" in dom
