"""The widget in JupyterLab, in Chromium, with a real kernel."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import nbformat
import pandas as pd
import pytest
from office import BOILERPLATE, CLAUSES
from playwright.sync_api import expect, sync_playwright
from processes import free_port
from test_browser import CHROMIUM, MARKUP

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]
pytest.importorskip("jupyterlab")

QUESTIONS = {"rent": "The tenant shall pay the rent.", "<b>pets</b>": "The tenant may keep pets."}
TEXT = f"😀 {' '.join(BOILERPLATE)}\n{MARKUP}\f{CLAUSES['lease']} {' '.join(BOILERPLATE)}\n\nA parrot is welcome."
CELL = f"from longdoc_fastai import *\nLabeller('in', {QUESTIONS!r})"


@pytest.fixture
def page():
    Path("in").mkdir()
    for name in ("a.txt", "b.txt"):
        Path("in", name).write_text(TEXT, encoding="utf-8")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel), "label.ipynb")

    port, token = free_port(), secrets.token_hex()
    folders = {f"JUPYTER_{kind}_DIR": str(Path(kind).absolute()) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env = os.environ | folders | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    options += ["--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=env) as server, sync_playwright() as play:
        try:
            for _ in range(600):
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/api"):
                    break
                time.sleep(0.1)
            page = play.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1400, "height": 900})
            page.set_default_timeout(120_000)
            expect.set_options(timeout=30_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/label.ipynb?token={token}")
            yield page
        finally:
            server.terminate()


def run_the_cell(page, restart=False):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    if restart:
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
    page.wait_for_selector(".ld-labeller")


def select(page, words, ends_outside=False):
    """With the mouse. Of words that the document has twice, the last."""
    find = """words => {
        const walker = document.createTreeWalker(document.querySelector('.ld-text'), NodeFilter.SHOW_TEXT);
        let node;
        while (walker.nextNode()) if (walker.currentNode.data.includes(words)) node = walker.currentNode;
        const start = node.data.lastIndexOf(words), range = new Range();
        range.setStart(node, start), range.setEnd(node, start + words.length);
        return range.getBoundingClientRect().toJSON();
    }"""
    box = page.evaluate(find, words)
    page.mouse.move(box["left"] + 1, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["right"] - 1, box["y"] + box["height"] / 2, steps=3)
    if ends_outside:
        pane = page.locator(".ld-text").bounding_box()
        page.mouse.move(pane["x"] + pane["width"] + 12, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()


def last_row():
    return pd.read_csv("labels.csv", keep_default_na=False).iloc[-1][["question", "answer", "mark"]].tolist()


def check_mouse_and_keys(page):
    """From the first of a document's two questions."""
    title, n_rows = page.locator(".ld-labeller h3"), len(pd.read_csv("labels.csv"))
    # The second click of a slow double click comes when the next question is already there.
    box = page.locator(".ld-answer >> text=yes").bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(title).to_have_text("<b>pets</b>")
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)

    select(page, "parrot is", ends_outside=True)
    page.keyboard.press("ArrowDown")
    expect(page.locator(".ld-selection span")).to_have_text("parrot is welcome.")
    assert len(pd.read_csv("labels.csv")) == n_rows + 1
    page.click(".ld-selection >> text=Remove")
    select(page, "shall")
    mark = page.inner_text(".ld-selection span")
    assert " ".join(TEXT.split()).count(mark) == 1 and "shall" in mark

    # All three keys are pressed before the first is saved.
    press = "keys => keys.forEach(key => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', {key})))"
    page.evaluate(press, ["ArrowLeft", "2", "3"])
    expect(title).to_have_text("That was the last question.")
    rows = pd.read_csv("labels.csv")[["question", "answer"]].to_numpy().tolist()
    assert rows[n_rows:] == [["rent", "yes"], ["rent", "no"], ["<b>pets</b>", "not mentioned"]]


def test_label_select_undo_restart_and_go_on(page):
    title, place = page.locator(".ld-labeller h3"), page.locator(".ld-place")
    run_the_cell(page)
    first = place.inner_text().split()[0]
    assert MARKUP in page.inner_text(".ld-text") and page.evaluate("window.ran") is None
    expect(page.locator(".ld-chosen")).to_contain_text(CLAUSES["lease"])
    page.click(".ld-answer >> text=yes")
    expect(title).to_have_text("<b>pets</b>")
    assert last_row()[:2] == ["rent", "yes"] and CLAUSES["lease"] in last_row()[2]

    page.keyboard.press("/")
    page.keyboard.type("PARROT is")
    expect(page.locator(".ld-this-match")).to_have_text("parrot is")
    page.fill(".ld-labeller input", "")
    select(page, "parrot is welcome")
    expect(page.locator(".ld-selection span")).to_have_text("parrot is welcome")
    page.keyboard.press("2")
    expect(title).to_have_text("rent")
    assert last_row() == ["<b>pets</b>", "no", "parrot is welcome"] and first not in place.inner_text()

    page.keyboard.press("u")
    expect(place).to_contain_text(f"{first} · question 2")
    assert last_row() == ["<b>pets</b>", "", ""]

    run_the_cell(page, restart=True)
    expect(place).to_contain_text(f"{first} · question 2")
    page.click(".ld-labeller >> text=Back")
    expect(page.locator(".ld-given")).to_contain_text("yes")
    expect(page.locator(".ld-marked").last).to_contain_text("The tenant shall pay")
    page.keyboard.press("ArrowRight")
    expect(title).to_have_text("<b>pets</b>")
    page.keyboard.press("3")
    expect(title).to_have_text("rent")
    assert last_row() == ["<b>pets</b>", "not mentioned", ""] and page.locator(".jp-Cell").count() == 1

    check_mouse_and_keys(page)

    ink = title.evaluate("title => getComputedStyle(title).color")
    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(title).not_to_have_css("color", ink)
