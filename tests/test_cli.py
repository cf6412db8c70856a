"""The `longdoc` command: in this process where that shows enough, and in real ones where it doesn't."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from helpers import make_df, make_learner, save_small_encoder, weights, words
from processes import LOOPBACK, free_port

from longdoc_fastai import load_longdoc
from longdoc_fastai.cli.app import main

MODULE = [sys.executable, "-m", "longdoc_fastai.cli"]


def longdoc(*arguments, fails=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result


def small(arch):
    return ["--arch", arch, "--chunk-len", "16", "--token-budget", "64", "--freeze-epochs", "1"]


def write_folder(folder, df):
    for number, row in enumerate(df.itertuples()):
        Path(folder, row.label).mkdir(parents=True, exist_ok=True)
        Path(folder, row.label, f"{number:02}.txt").write_text(row.text)


@pytest.fixture(scope="module")
def model(arch, tmp_path_factory):
    learn, folder = make_learner(arch), tmp_path_factory.mktemp("model")
    learn.fit(2, 1e-3)
    learn.save_pretrained(folder)
    return folder


def test_help_loads_no_heavy_library():
    for arguments in (["--help"], ["train", "--help"], ["train"]):
        command = [sys.executable, "-X", "importtime", *MODULE[1:], *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert "Usage: longdoc" in result.stdout + result.stderr and "| click" in result.stderr
        assert not any(name in result.stderr for name in ("torch", "pandas", "numpy", "fastcore"))


def test_train_gives_the_model_of_the_python_api(arch):
    make_df().rename(columns={"text": "Body", "label": "Kind"}).to_excel("data.xlsx")
    columns = ["--text-col", "body", "--label-col", "kind", "--valid-col", "is_valid"]
    result = longdoc(
        "train", "data.xlsx", "--out", "model", *small(arch), *columns, "--epochs", 2, "--bs", 4, "--lr", 1e-3
    )
    learn = make_learner(arch, dropout=True, token_budget=64)
    learn.fine_tune(2, 1e-3, freeze_epochs=1)
    assert torch.equal(weights(load_longdoc("model").model), weights(learn.model))
    assert result.stdout == "" and "accuracy" in result.stderr
    assert {Path(name).suffix for name in os.listdir("model")} == {".json", ".safetensors", ".html", ".md"}
    assert len(longdoc("predict", "model", "data.xlsx").stdout.splitlines()) == 19


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_predict_writes_predict_df_in_order_with_its_ids(model, suffix):
    df = pd.DataFrame({"id": [f"{i:04}" for i in range(600)], "text": [words(i % 30, i) for i in range(600)]})
    df.to_csv("new.csv", index=False)
    assert "20 empty text" in longdoc("predict", model, "new.csv", "--out", f"out.{suffix}", fails=True).stderr
    found = {
        "csv": lambda: pd.read_csv("out.csv", dtype={"id": str}),
        "tsv": lambda: pd.read_csv("out.tsv", dtype={"id": str}, sep="\t"),
        "jsonl": lambda: pd.read_json("out.jsonl", lines=True, dtype={"id": str}),
        "parquet": lambda: pd.read_parquet("out.parquet"),
    }[suffix]()
    expected = pd.concat([df.id, load_longdoc(model).predict_df(df)], axis=1)
    assert found.pop("error").fillna("").tolist() == expected.pop("error").fillna("").tolist()
    assert found.dropna().shape == (580, 6)
    pd.testing.assert_frame_equal(found.dropna(), expected.dropna(), check_dtype=False, atol=1e-6)


def test_folders_single_files_and_tables_without_a_header_or_rows(arch, model):
    write_folder("documents", make_df(6, 0))
    longdoc("train", "documents", "--out", "model", *small(arch), "--epochs", 1, "--valid-pct", 0)
    rows = list(csv.DictReader(longdoc("predict", "model", "documents").stdout.splitlines()))
    assert [row["file"] for row in rows[:4]] == ["green/01.txt", "green/03.txt", "green/05.txt", "red/00.txt"]
    (row,) = csv.DictReader(longdoc("predict", "model", "documents/red/00.txt").stdout.splitlines())
    assert row["file"] == "00.txt" and float(row["p_red"]) == pytest.approx(float(rows[3]["p_red"]), abs=1e-6)
    Path("bare.csv").write_text("a,red red\nb,green\n")
    found = longdoc("predict", model, "bare.csv", "--no-header", "--text-col", 1, "--id-col", 0).stdout
    assert [(row["0"], row["n_tokens"]) for row in csv.DictReader(found.splitlines())] == [("a", "2"), ("b", "1")]
    Path("none.csv").write_text("text\n")
    longdoc("predict", model, "none.csv", "--out", "none.parquet")
    assert pd.read_parquet("none.parquet").shape == (0, 6)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ({"label": ["a|b", "", "b"] * 6}, ["--label-delim", "|"]),
        ({"a": [0, 1] * 9, "b": [1, 1, 0] * 6}, ["--label-col", "a", "--label-col", "b"]),
        ({"label": [7, -1] * 9}, []),
        ({"label": np.arange(18) / 4}, ["--regression"]),
        ({"a": -np.arange(18), "b": np.arange(18)}, ["--regression", "--label-col", "a", "--label-col", "b"]),
    ],
)
def test_every_kind_of_target(arch, labels, options):
    df = make_df().assign(**labels)
    df.to_csv("data.csv")
    longdoc("train", "data.csv", "--out", "model", *small(arch), "--epochs", 1, *options)
    expected = load_longdoc("model").predict_df(df).prediction.tolist()
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        longdoc("predict", "model", "data.csv", "--out", name)
    from_lines = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    for found in (from_lines, pd.read_parquet("out.parquet").prediction.tolist()):
        for cell, wanted in zip(found, expected, strict=True):
            assert np.asarray(cell).tolist() == (pytest.approx(wanted) if "--regression" in options else wanted)
    assert "'" not in Path("out.csv").read_text()


def test_no_id_or_label_becomes_a_formula(arch):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "a;=1", '=HYPERLINK("a")']
    df = make_df(8, 8).assign(label=["=cmd", "@b"] * 8, **{"=key": texts * 2})
    df.to_json("data.jsonl", orient="records", lines=True)
    make_learner(arch, df).save_pretrained("model")
    for name in ("out.csv", "out.jsonl"):
        longdoc("predict", "model", "data.jsonl", "--id-col", "=key", "--out", name)
    for delimiter in ",;":
        with open("out.csv", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert len(cells) > 16 and not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells)
    assert pd.read_json("out.jsonl", lines=True)["=key"].tolist() == texts * 2


def test_predict_holds_a_few_documents_at_a_time(model):
    def peak(n_documents):
        pd.DataFrame({"text": ["red" + " " * 100_000] * n_documents}).to_csv("new.csv.gz")
        tracemalloc.start()
        longdoc("predict", model, "new.csv.gz", "--out", "out.csv")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) + 3e6 > peak(160)  # all at once would be 10 MB more


def test_a_failed_prediction_leaves_the_earlier_file(model):
    Path("out.csv").write_text("earlier")
    Path("new.csv").write_text("id,text\n" + "1,red\n" * 300 + '2,"red\n')
    assert "line 302" in longdoc("predict", model, "new.csv", "--out", "out.csv", "--overwrite", fails=True).stderr
    assert Path("out.csv").read_text() == "earlier" and sorted(os.listdir())[1:] == ["new.csv", "out.csv"]
    assert len(list(Path().glob(".longdoc-unfinished-*"))) == 1


def test_a_model_trained_without_a_header_reads_the_right_column(arch):
    make_df()[["label", "text"]].to_csv("bare.csv", header=False, index=False)
    make_df()[["text", "label"]].to_csv("named.csv", index=False)
    columns = ["--no-header", "--text-col", 1, "--label-col", 0]
    longdoc("train", "bare.csv", "--out", "model", "--arch", arch, "--epochs", 0, "--no-words", *columns)
    for source in (["bare.csv", "--no-header"], ["named.csv"]):
        rows = csv.DictReader(longdoc("predict", "model", *source).stdout.splitlines())
        assert [int(row["n_tokens"]) for row in rows] == make_df().text.str.split().str.len().tolist()
    assert "no column 'text'" in longdoc("predict", "model", "bare.csv", fails=True).stderr


def test_a_diverged_model_is_neither_saved_nor_believed(arch):
    make_df().to_csv("data.csv")
    assert (
        "diverged"
        in longdoc("train", "data.csv", "--out", "new", *small(arch), "--lr", 1e12, "--keep-last", fails=True).stderr
    )
    assert not Path("new/longdoc.json").exists()
    learn = make_learner(arch)
    learn.fit(3, 1e12)
    for method in (learn.predict_df, learn.explain):
        with pytest.raises(ValueError, match="diverged"):
            method("red")


def test_ids_that_start_late_are_not_lost_silently(model):
    Path("new.jsonl").write_text('{"text": "red"}\n{"id": 7, "text": "red"}\n')
    assert "have an id" in longdoc("predict", model, "new.jsonl", fails=True).stderr


def test_plan_and_explain(arch, model):
    make_df().to_csv("data.csv")
    assert "Peak memory" in longdoc("plan", "data.csv", "--arch", arch, "--chunk-len", 16).stdout
    Path("one.txt").write_text(text := words(30) + " red red red")
    result = longdoc("explain", model, "one.txt", "--label", "red", "--out", "page.html")
    explanation = load_longdoc(model).explain(text, "red")
    page = Path("page.html").read_text()
    assert result.stdout.strip() == repr(explanation) and explanation._repr_html_().split("Model:")[0] in page
    assert f"Model: {model.name}" in page and "Data: one.txt" in page


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train data.csv --out new --text-col body", "no column 'body'"),
        ("train data.csv --out new --pool atention", "Did you mean 'attention'"),
        ("train data.csv --out new --max-chars 5", "--max-chars"),
        ("train data.csv --out data.csv", "is a file"),
        ("train data.csv --out theirs", "will not overwrite"),
        ("train theirs --out new --label-col kind", "is for a table"),
        ("predict theirs data.csv", "no saved model"),
        ("predict MODEL data.csv --out data.csv", "is the input"),
        ("predict MODEL data.csv --out theirs", "is a folder"),
        ("predict MODEL data.csv --out new.doc", "End its name in"),
        ("predict MODEL data.csv --id-col key", "no column 'key'"),
        ("explain MODEL theirs/a.txt --label pink", "no label 'pink'"),
    ],
)
def test_a_mistake_is_one_line(arch, model, command, message):
    make_df().drop(columns="is_valid").to_csv("data.csv")
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("{}")
    Path("theirs/a.txt").write_text("red")
    arguments = [model if word == "MODEL" else word for word in command.split()]
    result = longdoc(*arguments, *["--arch", arch] * command.startswith("train"), fails=True)
    assert message in result.stderr and len(result.stderr.splitlines()) == 1 and not result.stdout
    assert sorted(os.listdir()) == ["data.csv", "theirs"]


@pytest.mark.slow
def test_a_killed_run_is_resumed_by_the_same_command(arch):
    make_df(40, 4).to_csv("data.csv")
    arguments = ["train", "data.csv", *small(arch), "--bs", "1", "--epochs", "3", "--checkpoint-every", "0.3", "--out"]
    with subprocess.Popen([*MODULE, *arguments, "killed"], stderr=subprocess.PIPE) as run:
        while not Path("killed/resume.ckpt").exists() and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    assert "differs in" in longdoc(*arguments, "killed", "--bs", "2", fails=True).stderr.splitlines()[-1]
    longdoc(*arguments, "killed")
    longdoc(*arguments, "unbroken")
    assert torch.equal(weights(load_longdoc("killed").model), weights(load_longdoc("unbroken").model))
    assert sorted(os.listdir("killed")) == sorted(os.listdir("unbroken"))


@pytest.mark.slow
def test_accelerate_launch_gives_the_model_of_one_process(tmp_path):
    arch = save_small_encoder(tmp_path / "arch", "bert", hidden_dropout_prob=0.0)
    make_df().to_csv("data.csv")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), *MODULE[1:]]
    arguments = ["train", "data.csv", "--arch", arch, "--chunk-len", "16", "--epochs", "2", "--out"]
    environment = os.environ | LOOPBACK | {"ACCELERATE_USE_CPU": "true"}
    result = subprocess.run([*launch, *arguments, "two", "--bs", "2"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stderr.count("Saved the model") == 1, result.stderr
    longdoc(*arguments, "one", "--bs", 4)
    torch.testing.assert_close(
        weights(load_longdoc("two").model), weights(load_longdoc("one").model), atol=1e-5, rtol=0
    )
    assert not Path("two/resume.ckpt").exists()


def test_the_help_of_train_begins_with_what_most_people_need():
    sections = longdoc("train", "--help").stdout.split("\n\n")
    first = next(section for section in sections if "\n  --" in section)
    assert re.findall(r"^  (--\S+)", first, re.MULTILINE) == ["--out", "--folder", "--time-limit"]
    assert set(re.findall(r"--\w+", sections[-1])) == {"--overwrite", "--out", "--debug", "--help"}


@pytest.mark.slow
def test_a_run_with_a_checkpoint_of_version_2_keeps_its_split_and_its_best_epoch(arch):
    make_df(30, 0).drop(columns="is_valid").to_csv("data.csv")
    arguments = ["train", "data.csv", "--arch", arch, "--epochs", 1, "--freeze-epochs", 1, "--keep-last", "--out"]
    with patch("longdoc_fastai.jobs.training.TrainingRun.clean_up"):
        longdoc(*arguments, "out", "--seed", 0, "--valid-pct", 0.2)
        expected = weights(load_longdoc("out").model)
        assert "differs in" in longdoc(*arguments, "out", fails=True).stderr
        torch.save(torch.load("out/resume.ckpt") | {"checkpoint_version": 2}, "out/resume.ckpt")
        assert "RandomSplitter" in longdoc(*arguments, "out", "--seed", 1, fails=True).stderr
        Path("out/resume-best.pth").write_text("weights")
        assert "had ended" in longdoc(*arguments, "out").stderr
    assert torch.equal(weights(load_longdoc("out").model), expected)
    assert Path("out/.longdoc-resume-best.pth").read_text() == "weights"
