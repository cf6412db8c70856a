"""The explanation's page and the report, in Chromium."""

import shutil
from pathlib import Path

import pytest
from helpers import make_df, make_learner, words
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

LABEL = '</title><i id="planted">x</i>'
MARKUP = "</mark><script>window.ran=1</script><img src=x onerror=window.ran=1>&amp;"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def explanation(arch):
    learn = make_learner(arch, make_df().replace({"label": {"red": LABEL}}), {"chunk_len": 64}, token_budget=64)
    learn.fit(2, 1e-3)
    return learn.explain(f"red red {MARKUP} {words(240)} {'w' * 300} green", LABEL)


# Jupyter shows the bare element, without the page's policy against scripts.
@pytest.mark.parametrize("as_in_jupyter", [False, True])
def test_markup_appears_as_text(browser, explanation, as_in_jupyter):
    explanation.save("page.html")
    if as_in_jupyter:
        Path("page.html").write_text(f'<meta charset="utf-8">{explanation._repr_html_()}')
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("page.html").resolve().as_uri())
    assert MARKUP in page.inner_text("body") and LABEL in page.inner_text("body")
    assert page.locator("script, img, #planted").count() == 0 and page.evaluate("window.ran") is None
    assert len(requests) == 1


@pytest.mark.parametrize("theme, ink", [("light", "rgb(0, 0, 0)"), ("dark", "rgb(255, 255, 255)")])
def test_the_page_follows_the_theme_and_fits_a_phone(browser, explanation, theme, ink):
    explanation.save("page.html")
    page = browser.new_page(color_scheme=theme, viewport={"width": 360, "height": 700})
    page.goto(Path("page.html").resolve().as_uri())
    assert page.locator("mark").first.evaluate("mark => getComputedStyle(mark).color") == ink
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_report_opens_on_its_verdict_and_folds_the_tables_away(browser, arch):
    learn = make_learner(arch, make_df(30, 0).replace({"label": {"red": LABEL}}), {"bs": 30}, token_budget=1024)
    learn.fine_tune(0)
    (evaluation := learn.evaluate()).save("report.html")
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto(Path("report.html").resolve().as_uri())
    shown = page.inner_text("body")
    assert shown.index(evaluation.verdict) < shown.index(LABEL) < shown.index("Would more labels help?")
    assert (
        "macro_f1" not in shown and page.locator("circle").first.is_visible() and not page.locator("#planted").count()
    )
    page.click("text=All figures")
    assert "macro_f1" in page.inner_text("body") and page.evaluate("document.documentElement.scrollWidth") <= 360
