"""No command replaces a person's work, and `predict` keeps its answers whatever stops it."""

import os
import resource
import shutil
import signal
import subprocess
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import SAVED, words
from openpyxl import load_workbook
from processes import start_ranks
from targets import KINDS, noisy_df, trained
from test_cli import MODULE, longdoc, small

from longdoc_fastai import load_longdoc
from longdoc_fastai.files import holding_output
from longdoc_fastai.jobs.predicting import keeping_answers
from longdoc_fastai.jobs.training import TrainingRun
from longdoc_fastai.predict.pipeline import DocumentPipeline


@pytest.fixture
def model(arch):
    trained(arch, "single").save_pretrained("model")
    noisy_df(80, seed=1).to_csv("new.csv")
    Path("one.txt").write_text("w1 red w2 .")
    return "model"


@pytest.fixture
def n_read(monkeypatch):
    """Counts the documents that are predicted, and raises `stop` at the 70th."""
    calls, read = SimpleNamespace(count=0, stop=None), DocumentPipeline.read

    def counted(pipeline, text):
        calls.count += 1
        if calls.stop and calls.count == 70:
            calls.stop()
        return read(pipeline, text)

    monkeypatch.setattr(DocumentPipeline, "read", counted)
    return calls


def test_a_workbook_with_a_note_stays_and_an_unchanged_one_is_replaced(model, n_read):
    command = ["predict", model, "new.csv", "--out", "answers.xlsx"]
    longdoc(*command), longdoc(*command)
    book = load_workbook("answers.xlsx")
    book["Answers"]["M2"] = "my note"
    book.save("answers.xlsx")
    assert "--overwrite" in longdoc(*command, fails=True).stderr and n_read.count == 160
    assert load_workbook("answers.xlsx")["Answers"]["M2"].value == "my note"
    longdoc(*command, "--overwrite")
    assert load_workbook("answers.xlsx")["Answers"]["M2"].value is None


@pytest.mark.parametrize(
    "command, out", [("predict new.csv", "out.csv"), ("evaluate new.csv", "out.html"), ("explain one.txt", "out.html")]
)
def test_only_our_own_unchanged_output_is_replaced(model, command, out):
    name, source = command.split()
    Path("labels.csv").write_text("mine")
    longdoc(name, model, source, "--out", "labels.csv", fails=True)
    assert "is the input" in longdoc(name, model, source, "--out", source, "--overwrite", fails=True).stderr
    longdoc(name, model, source, "--out", out), longdoc(name, model, source, "--out", out)
    Path(out).write_bytes(edited := b"A note. " + Path(out).read_bytes())
    longdoc(name, model, source, "--out", out, fails=True)
    assert (Path("labels.csv").read_text(), Path(out).read_bytes()) == ("mine", edited)
    longdoc(name, model, source, "--out", out, "--overwrite")


def test_the_file_of_passages_is_guarded_too(model):
    Path("out.passages.csv").write_text("mine")
    longdoc("predict", model, "new.csv", "--out", "out.csv", "--evidence", fails=True)
    assert Path("out.passages.csv").read_text() == "mine" and not Path("out.csv").exists()


def test_train_replaces_neither_another_task_nor_the_users_files(arch, model):
    noisy_df(80).to_csv("new.csv")
    train = ["train", "new.csv", "--out", model, *small(arch), "--epochs", 1, "--no-words"]
    assert "another task" in longdoc(*train, "--label-col", "size", fails=True).stderr
    mine = [Path(model, name) for name in ("resume-best.pth", "report.html", "longdoc-report.html")]
    for file in mine:
        file.write_text("mine")
    assert "longdoc-report.html" in longdoc(*train, fails=True).stderr and load_longdoc(model).model.blend
    mine.pop().unlink()
    longdoc(*train, "--keep-best"), longdoc(*train)
    assert [file.read_text() for file in mine] == ["mine"] * 2
    longdoc(*train, "--label-col", "size", "--overwrite")
    assert load_longdoc(model).target.columns == ["size"]


def test_train_and_export_leave_an_export_of_another_task(arch):
    shutil.copytree(SAVED / "onnx-1/export", "export")
    noisy_df(20).to_csv("data.csv")
    trained(arch, "multi").save_pretrained("model")
    assert "an ONNX export" in longdoc("train", "data.csv", "--out", "export", *small(arch), fails=True).stderr
    assert "another task" in longdoc("export", "model", "--out", "export", fails=True).stderr


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_after_ctrl_c_the_same_command_goes_on(model, n_read, suffix):
    options = ["predict", model, "new.csv", "--top", 1, "--review", 0.8, "--out"]
    n_read.stop = interrupt
    assert "64 answer(s) are kept" in longdoc(*options, f"out.{suffix}", fails=True).stderr
    longdoc(*options, f"out.{suffix}")
    assert n_read.count == 70 + 16 and not list(Path().glob("*unfinished*"))
    longdoc(*options, f"whole.{suffix}")
    read = pd.read_csv if suffix == "csv" else partial(pd.read_excel, sheet_name="Passages")
    assert read(f"out.{suffix}").equals(read(f"whole.{suffix}")) and len(read(f"out.{suffix}")) == 80


def predict_until_killed():
    read, calls = DocumentPipeline.read, count(1)
    DocumentPipeline.read = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 70 else read(*given)
    longdoc("predict", "model", "in", "--out", "out.csv")


@pytest.mark.slow
def test_after_a_kill_it_goes_on_and_reads_an_edited_file_again(model, n_read):
    Path("in").mkdir()
    for i in range(80):
        Path("in", f"{i:02}.txt").write_text("w1 red w2 .")
    assert start_ranks(0, predict_until_killed)[0].exit_code == -signal.SIGKILL
    facts = Path("in/00.txt").stat()
    Path("in/00.txt").write_text("w1 green w2")
    os.utime("in/00.txt", ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert Path("in/00.txt").stat().st_size == facts.st_size
    longdoc("predict", model, "in", "--out", "out.csv")
    assert n_read.count == 17 and pd.read_csv("out.csv").prediction.tolist() == ["green"] + ["red"] * 79
    assert not list(Path().glob(".*.partial"))


def test_a_second_command_on_the_same_output_is_refused(arch, model, n_read):
    commands = [["predict", model, "new.csv", "--out", "out.csv"], ["train", "new.csv", "--out", "new", *small(arch)]]
    runs = []
    n_read.stop = lambda: runs.extend(
        subprocess.run([*MODULE, *map(str, one)], capture_output=True) for one in commands
    )
    with holding_output(Path("new/longdoc.json")):
        longdoc(*commands[0])
    assert [(run.returncode, b"Another command is writing" in run.stderr) for run in runs] == [(1, True)] * 2
    assert len(pd.read_csv("out.csv")) == 80 and not Path("new").exists() and not list(Path().glob(".*.lock"))


def test_a_model_that_is_saved_while_train_runs_stays(arch, model, monkeypatch):
    monkeypatch.setattr(TrainingRun, "fit", lambda *_: shutil.copytree(model, "new", dirs_exist_ok=True))
    run = longdoc("train", "new.csv", "--out", "new", *small(arch), "--epochs", 0, "--overwrite", fails=True)
    assert "was changed" in run.stderr and load_longdoc("new").model.blend


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_file_that_is_saved_meanwhile_stays_and_costs_no_answer(model, n_read, options):
    n_read.stop = lambda: Path("out.csv").write_text("mine")
    longdoc("predict", model, "new.csv", "--out", "out.csv", *options, fails=True)
    longdoc("predict", model, "new.csv", "--out", "other.parquet")
    assert (Path("out.csv").read_text(), len(pd.read_parquet("other.parquet")), n_read.count) == ("mine", 80, 80)


def test_a_file_that_another_program_holds_costs_no_answer(model, n_read, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch:  # as Windows does while Excel has the file open
        patch.setattr(Path, "replace", refuse)
        assert "80 answer(s) are kept" in longdoc("predict", model, "new.csv", "--out", "a.xlsx", fails=True).stderr
    longdoc("predict", model, "new.csv", "--out", "a.xlsx")
    assert n_read.count == len(pd.read_excel("a.xlsx")) == 80


@pytest.mark.parametrize("most_bytes", [10_000, 100_000])
def test_a_full_disk_under_a_workbook_is_one_message(most_bytes):
    pytest.importorskip("onnxruntime")
    pd.DataFrame({"text": [words(1000, seed) for seed in range(60)]}).to_csv("new.csv")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    command = [*MODULE, "predict", SAVED / "onnx-1/export", "new.csv", "--out", "answers.xlsx"]
    command.insert(1, "-B")  # or the limit cuts the byte code that Python keeps
    run = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert run.returncode == 1 and run.stderr.splitlines()[-1].startswith("Error:"), run.stderr
    assert "Traceback" not in run.stderr and not Path("answers.xlsx").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_parquet_is_written_though_the_first_files_are_unreadable(arch, kind):
    trained(arch, kind).save_pretrained("model")
    Path("in").mkdir()
    for i in range(260):
        Path("in", f"{i:03}.doc").touch()
    Path("in/last.txt").write_text("w1 red w2 .")
    review = ["--review", 0.8] * (kind != "regression")
    longdoc("predict", "model", "in", "--out", "out.parquet", "--evidence", *review, fails=True)
    table = pd.read_parquet("out.parquet")
    assert table.error.isna().tolist() == table.iloc[:, 1].notna().tolist() == [False] * 260 + [True]


def test_runs_that_overlap_keep_their_answers_apart():
    with keeping_answers(Path("kept.sqlite")) as first:
        with keeping_answers(Path("kept.sqlite")) as second:
            second.add({b"a": 2})
        first.add({b"a": 1})
        assert first.get(b"a") == 1
    assert not list(Path().glob("kept*"))
