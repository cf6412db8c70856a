"""The code in the README and the guides runs, on made-up documents and a small encoder, and their links work."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from helpers import TINY_BERT, flat, make_df, make_learner, relative_error, save_small_encoder, weights, words
from office import write_pdf
from processes import LOOPBACK, free_port
from workbooks import edit

from longdoc_fastai import demo
from longdoc_fastai.cli.app import main
from longdoc_fastai.jobs import checking as sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PYTORCH = ROOT / "docs/pytorch.md"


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


WITH_CODE = [page for page in PAGES if page != PYTORCH and (blocks(page, "python") or commands(page))]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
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


@pytest.mark.slow
def test_the_plain_loop_learns_and_under_ddp_equals_one_process():
    arch = save_small_encoder(Path("encoder"), "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    make_df(8, 0, longest=700).to_csv("documents.csv")
    alone, on_ranks = blocks(PYTORCH, "python")
    start = f"import pandas as pd, torch; arch, df = {arch!r}, pd.read_csv('documents.csv'); torch.manual_seed(0)\n"
    exec(start + alone, names := {})
    shared = alone.rpartition("model = new_model()")[0]
    Path("train.py").write_text(f"{start}{shared}{on_ranks}torch.save(model.module.state_dict(), os.environ['RANK'])")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    subprocess.run([*launcher, "--master-port", str(free_port()), "train.py"], check=True, env=os.environ | LOOPBACK)

    torch.manual_seed(0)
    model = names["new_model"]()
    before, optimizer = weights(model), torch.optim.AdamW(model.parameters(), lr=3e-5)
    names["train"](model, [names["collate"](names["rows"])] * 2, optimizer)  # two ranks of four make one batch
    for rank in "01":
        assert relative_error(flat(torch.load(rank).values()) - before, weights(model) - before) < 0.05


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
