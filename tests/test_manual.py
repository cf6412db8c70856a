"""The code in the README and the guides runs, on made-up documents and a small encoder, and their links work."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import TINY_BERT, make_df, make_learner, words
from office import write_pdf
from workbooks import edit

from longdoc_fastai import demo
from longdoc_fastai.cli.app import main
from longdoc_fastai.diagnose import sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("longdoc ")]


def run_the_commands(page, arch):
    for command in commands(page):
        arguments = shlex.split(command, comments=True)[1:]
        result = CliRunner().invoke(main, arguments + (["--arch", arch] if arguments[0] in ("train", "plan") else []))
        assert result.exit_code == 0, result.output
        if command.startswith("longdoc start"):
            edit("answers.xlsx", lambda row: {"answer": {"pets": "yes", "law": "Ohio"}[row["question"]]})


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name)
def test_the_code_runs(page, arch, monkeypatch):
    df = make_df()
    df.to_csv("contracts.csv")
    df[["text"]].to_csv("new.csv")
    Path("contract.txt").write_text(words(300))
    for row in df.itertuples():
        Path("contracts", row.label).mkdir(parents=True, exist_ok=True)
        Path("contracts", row.label, f"{row.Index}.txt").write_text(row.text)
    df.assign(file=df.index.astype(str)).drop(columns="text").to_excel("labels.xlsx")
    Path("new").mkdir()
    write_pdf("new/contract.pdf", [words(50)])
    monkeypatch.setattr(demo, "load_addresses", make_df)
    monkeypatch.setattr(sweep, "run_in_a_fresh_process", sweep.Trial.run)  # test_memory.py starts real ones
    if page.name == "train.md":  # the small encoder's tokenizer has no mask token
        arch = TINY_BERT
    learn = make_learner(arch)
    names = {} if page.name == "README.md" else {"df": df, "arch": arch, "text": words(300), "learn": learn}
    if names:
        exec("from longdoc_fastai import *; dls = learn.dls", names)
    if page.name == "labelling.md":
        Path("questions.json").write_text('{"pets": "red", "law": {"question": "green", "answers": ["Ohio", "Iowa"]}}')
        run_the_commands(page, arch)
    for code in blocks(page, "python"):
        exec(code.replace(TINY_BERT, arch), names)
    if page.name != "labelling.md":
        run_the_commands(page, arch)
    assert names["learn"].predict("red")[0] in ("red", "green")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], name


def test_the_sites_check_finds_a_missing_page_picture_or_heading():
    pytest.importorskip("nbclient", reason="The site's check cannot apply without the tools that build it.")
    Path("site/docs").mkdir(parents=True)
    Path("site/docs/guide.html").write_text('<h2 id="scans">Scans</h2><img src="gone.png">')
    links = ["docs/guide.html#scans", "docs/guide.html#gone", "docs/gone.html", "https://example.org/page"]
    Path("site/index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    assert runpy.run_path(str(ROOT / "docs/build_site.py"))["broken_links"](Path("site")) == [
        "docs/guide.html: gone.png",
        "index.html: docs/gone.html",
        "index.html: docs/guide.html#gone",
    ]
