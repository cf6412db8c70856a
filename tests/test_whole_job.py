"""From a folder of PDF and Word files to a workbook and back, with the command line alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import CUES, TINY_BERT, all_rows, make_quick_learner, weights
from office import CLAUSES, SCAN, write_contracts, write_pdf
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from targets import noisy_df, trained
from test_cli import longdoc, small
from workbooks import answers_in, edit

from longdoc_fastai import ChunkedTextDataLoaders, continue_longdoc, load_longdoc, longdoc_learner
from longdoc_fastai.jobs.recipes import Recipe


def as_a_user(*arguments, exit_code=0):
    run = subprocess.run([sys.executable, "-m", "longdoc_fastai.cli", *arguments], capture_output=True, text=True)
    assert run.returncode == exit_code and "Traceback" not in run.stderr, run.stderr
    return run


@pytest.mark.slow
def test_the_whole_job():
    labels = write_contracts("contracts", 48)
    labels.assign(file=labels.file.str.upper().str[:4]).to_excel("labels.xlsx", index=False)
    options = ["--arch", TINY_BERT, "--epochs", "0", "--part-copies"]  # the made-up contracts are all much alike
    run = as_a_user("train", "labels.xlsx", "--folder", "contracts", "--out", "model", *options)
    assert "macro_f1" in run.stderr and "Confusion matrix" in Path("model/report.html").read_text()

    new = write_contracts("new", 18, first=100).set_index("file")
    write_pdf("new/scan.pdf", [SCAN])
    run = as_a_user("predict", "model", "new", "--out", "answers.xlsx", "--evidence", "--review", "0.7", exit_code=1)
    answers = answers_in("answers.xlsx").set_index("file")
    assert "scan.pdf" in run.stderr and answers.index[0] == "scan.pdf" and "OCR" in answers.error.iloc[0]
    for name, row in new.iterrows():
        assert answers.answer[name] == row.label and CLAUSES[row.label] in answers.passage[name].split("[2]")[0]
        assert str(answers.page[name]).startswith(str(row.page))
    assert "guess" in pd.read_excel("answers.xlsx", "Summary").label_status.tolist()

    edit(
        "answers.xlsx",
        lambda row: {"answer": "other"} if row["file"] in new.index[:6] else row["answer"] and {"checked": "x"},
    )
    options = ["--folder", "new", "--from", "model", "--out", "next", "--epochs", 0, "--new-labels"]
    result = longdoc("train", "answers.xlsx", *options)
    assert "new head" in result.stderr and load_longdoc("next").target.labels == ["lease", "loan", "other"]
    new.to_csv("truth.csv")
    result = longdoc("evaluate", "model", "truth.csv", "--folder", "new", "--out", "test.html")
    assert "gets 100% of the answers right" in result.stdout and Path("test.html").exists()


def test_text_stays_text_in_the_workbook():
    texts = ["=1+1", "@A1", "#N/A", "007", "a\x01b\x0c_x0041_ \ud83d", "<b>&amp;"]
    make_quick_learner(TINY_BERT).save_pretrained("model")
    Path("new.jsonl").write_text("".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts)))
    longdoc("predict", "model", "new.jsonl", "--out", "answers.xlsx", "--evidence")
    book = load_workbook("answers.xlsx")
    assert {cell.data_type for sheet in book for row in sheet for cell in row} <= {"s", "n", "b"}
    assert [cell.value for cell in book["Passages"]["D"][1:5]] == texts[:4]
    assert unescape(list(book["Texts"].values)[5][2]).startswith("a\x01b\x0c")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_in_a_code_page_costs_no_answer(arch):
    (learn := trained(arch, "single")).save_pretrained("model")
    Path("in").mkdir()
    Path("in", name := os.fsdecode(b"caf\xe9.txt")).write_text("w1 red w2 .")
    assert learn.predict_df(Path("in")).index.tolist() == learn.evidence_df(Path("in")).document.tolist() == [name]
    for suffix in ("xlsx", "csv", "jsonl", "parquet"):
        longdoc("predict", "model", "in", "--out", f"out.{suffix}", "--evidence")
    assert (
        pd.read_excel("out.xlsx", "Scores").n_tokens.tolist() == pd.read_parquet("out.parquet").n_tokens.tolist() == [4]
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_other_formats_have_the_errors_and_the_passages_too(arch, suffix):
    trained(arch, "multi").save_pretrained("model")
    Path("in").mkdir()
    for name in ("a.pdf", "b.txt"):
        Path("in", name).write_text("w1 red w2 .")
    longdoc("predict", "model", "in", "--out", f"out.{suffix}", "--evidence", "--review", 0.8, fails=True)
    read = {"csv": pd.read_csv, "jsonl": lambda name: pd.read_json(name, lines=True), "parquet": pd.read_parquet}[
        suffix
    ]
    table = read(f"out.{suffix}")
    assert table.error.notna().tolist() == [True, False] and table.n_tokens[1] == 4 and table.needs_review[0]
    assert read(f"out.passages.{suffix}")[["document", "label"]].to_numpy().tolist() == [["b.txt", "red"]]


@pytest.mark.slow
def test_cross_validation_scores_each_row_once_by_a_model_without_it(arch, monkeypatch):
    noisy_df(40).drop(columns="is_valid").to_csv("data.csv")
    seen, make = [], Recipe.learner
    monkeypatch.setattr(Recipe, "learner", lambda self, dls, **options: seen.append(dls) or make(self, dls))
    result = longdoc(
        "train", "data.csv", "--out", "model", *small(arch), "--epochs", 0, "--folds", 3, "--class-weights"
    )
    rows = [{*dls.train_ds.items.index, *dls.valid_ds.items.index} for dls in seen]
    assert sorted(row for fold in rows[1:4] for row in rows[0] - fold) == sorted(rows[0]) == sorted(rows[4])
    assert "40 documents" in result.stderr and "by fold" in Path("model/report.html").read_text()
    assert not list(Path("model").glob("*.ckpt"))


def test_early_stopping_keeps_the_best_epoch_and_leaves_the_users_files(arch):
    noisy_df(80).to_csv("data.csv")
    Path("model").mkdir()
    Path("model/report.html").write_text("mine")
    options = ["--valid-col", "is_valid", "--no-words", "--epochs", 30, "--lr", 3e-3, "--patience", 1, "--keep-last"]
    lines = longdoc("train", "data.csv", "--out", "model", *small(arch), *options).stderr.splitlines()
    epochs = [float(line.split()[3]) for line in lines if line[:1].isdigit() and ":" in line]
    assert len(epochs) < 30 and load_longdoc("model").evaluate(noisy_df(80)[60:]).summary.accuracy == max(epochs)
    assert Path("model/report.html").read_text() == "mine" and Path("model/longdoc-report.html").exists()
    assert not list(Path("model").glob("*.pth"))


def test_going_on_never_validates_on_what_was_trained_on(arch):
    trained(arch, "single").save_pretrained("model")
    (df := noisy_df(200).drop(columns="is_valid").replace({"label": {CUES[0]: "pink"}})).to_csv("more.csv")
    learn = continue_longdoc("model", "more.csv", new_labels=True)
    assert set(learn.dls.valid_ds.items.text).isdisjoint(df.text[:60]) and "pink" in learn.target.labels
    assert torch.equal(weights(learn.model.encoder), weights(trained(arch, "single").model.encoder))


def test_going_on_twice_remembers_the_first_training(arch):
    trained(arch, "single").save_pretrained("first")
    noisy_df(40, seed=7).drop(columns="is_valid").to_csv("more.csv")
    longdoc("train", "more.csv", "--from", "first", "--out", "second", "--epochs", 0, "--freeze-epochs", 1)
    with pytest.raises(ValueError, match=r"60 document\(s\) are left out, because the model was trained on them"):
        load_longdoc("second").evaluate(noisy_df(200)[:60])


def test_a_checked_table_still_loses_its_unreadable_files(arch):
    df = noisy_df(24).assign(prediction="red", n_tokens=9, error=None)
    df.loc[3, ["label", "error"]] = None, "It is a scan."
    df.to_csv("checked.csv")
    with pytest.warns(UserWarning, match="has an error in"):
        assert len(all_rows(ChunkedTextDataLoaders.from_csv(Path("checked.csv"), arch=arch))) == 23


def test_marks_keep_their_label_when_going_on_with_fewer_labels(arch):
    df = pd.DataFrame({"text": ["red blue", "blue red", "red red"] * 6, "label": list("abc") * 6})
    longdoc_learner(ChunkedTextDataLoaders.from_df(df, arch=arch)).save_pretrained("model")
    fewer = df[df.label != "a"]
    fewer.assign(why=[{label: "red"} for label in fewer.label]).to_csv("more.csv")
    dls = continue_longdoc("model", "more.csv", evidence_col="why").dls
    assert [dls.vocab[marks[0][0]] for marks in dls.corpus.train.marks] == dls.train.items.label.tolist()
