"""The widget, by the messages that its page sends. test_labeller_browser.py has the page."""

import resource
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import CUES
from targets import noisy_df, trained
from test_cli import longdoc
from test_rounds import QUESTIONS, cells, read, write_documents
from workbooks import answers_in

from longdoc_fastai import Labeller
from longdoc_fastai.apps import labeller as module


@pytest.fixture(autouse=True)
def no_helper_process(request, monkeypatch):
    if "figures" not in request.node.name:
        monkeypatch.setattr(module.Labeller, "_find_figures", lambda self: None)


def click(labeller, action, answer=None, marks=()):
    shown = labeller.widget.question
    choice = {} if answer is None else {"answer": shown["answers"].index(answer), "marks": list(marks)}
    labeller.handle({"step": shown["step"], "action": action} | choice)


def place(labeller):
    return labeller.widget.document.get("name"), labeller.widget.question.get("name")


def answer_truly(labeller, n_answers, no="not mentioned"):
    given = {}
    for _ in range(n_answers):
        cell, text = place(labeller), labeller.widget.document["text"]
        given[cell] = "yes" if cell[1] in text else no
        click(labeller, "answer", given[cell], [f"w1 {cell[1]} w2"])
    return given


def test_every_click_is_on_disk_and_from_files_reads_it(arch):
    write_documents()
    given = answer_truly(Labeller("in", QUESTIONS), 8)
    df = read("labels.csv", arch)
    assert cells(df) == given and len(df) == 3
    marked = {(name, question) for name, marks in df["marked passages"].items() for question in marks}
    assert marked == {cell for cell, answer in given.items() if answer == "yes"}


def test_back_skip_and_undo_and_a_restart_after_each(arch):
    write_documents(2)
    labeller = Labeller("in", QUESTIONS)
    first = place(labeller)[0]
    for action, answer, expected in [("answer", "yes", "green"), ("skip", None, "blue"), ("undo", None, "green")]:
        click(labeller, action, answer)
        assert place(labeller) == place(Labeller("in", QUESTIONS)) == (first, expected)
    click(labeller, "back")
    assert labeller.widget.question["given"] == 0
    click(labeller, "answer", "no")
    assert cells(read("labels.csv", arch)) == {(first, "red"): "no"}
    click(labeller, "undo")
    assert cells(read("labels.csv", arch)) == {(first, "red"): "yes"}


def test_skipped_questions_come_again_at_the_end():
    labeller = Labeller(["w1 red w2"], QUESTIONS)
    click(labeller, "skip"), answer_truly(labeller, 2)
    assert labeller.widget.question["is_done"] and labeller.widget.question["n_open"] == 1
    click(labeller, "skipped")
    assert place(labeller) == place(Labeller(["w1 red w2"], QUESTIONS)) == ("0", "red")


def test_a_double_click_answers_one_question():
    labeller = Labeller(["w1 red w2"], QUESTIONS)
    message = {"step": labeller.widget.question["step"], "action": "answer", "answer": 0, "marks": []}
    labeller.handle(message), labeller.handle(message)
    assert len(pd.read_csv("labels.csv")) == 1


def test_an_answer_that_cannot_be_saved_is_not_taken():
    labeller = Labeller(["w1 red w2"], QUESTIONS)
    Path("labels.csv").write_text("file;question\n")
    click(labeller, "answer", "yes")
    assert "not saved" in labeller.widget.question["problem"] and place(labeller) == ("0", "red")
    assert Path("labels.csv").read_text() == "file;question\n"


def test_answers_stay_with_their_texts_when_the_table_is_sorted(arch):
    df = noisy_df(9)[["text"]]
    given = answer_truly(Labeller(df, QUESTIONS), 9)
    later = Labeller(df[::-1].reset_index(drop=True), QUESTIONS, arch=arch).dataloaders().train_ds.items
    assert cells(later.set_index("text")) == {(df.text[int(row)], name): one for (row, name), one in given.items()}
    df.to_csv("texts.csv")
    assert "texts too" in longdoc("train", "labels.csv", "--arch", arch, "--out", "model", fails=True).stderr
    longdoc("train", "texts.csv", "labels.csv", "--arch", arch, "--out", "model", "--epochs", 0)


def test_no_cell_of_the_table_is_a_formula_and_each_comes_back_as_it_was(arch):
    Path("in").mkdir()
    Path("in/=a.txt").write_text("=1+1;@SUM(2) 😀 w1")
    questions = {"-q": {"question": "+w1", "answers": ["=yes", "a;b"]}}
    click(Labeller("in", questions), "answer", "=yes", ["=1+1;@SUM(2)"])
    assert not any(str(cell).startswith(tuple("=+-@")) for cell in pd.read_csv("labels.csv").iloc[0])
    restarted = Labeller("in", questions)
    click(restarted, "back")
    shown = restarted.widget.question
    assert (shown["given"], shown["marks"]) == (0, [{"text": "=1+1;@SUM(2)", "start": 0, "end": 12}])
    assert shown["passages"][0]["end"] == 18  # the emoji counts twice


def test_another_file_of_the_same_name_gets_no_answer():
    write_documents(1)
    answer_truly(Labeller("in", QUESTIONS), 3)
    Path("in/000.txt").write_text("w7")
    with pytest.warns(UserWarning, match="have changed since"):
        assert place(Labeller("in", QUESTIONS)) == ("000.txt", "red")


def test_an_unreadable_file_is_named_and_passed_over():
    write_documents(2)
    Path("in/broken.pdf").write_text("half a download")
    answer_truly(labeller := Labeller("in", QUESTIONS), 6)
    assert labeller.widget.question["is_done"] and "broken.pdf" in labeller.widget.question["unread"][0]


def test_one_label_and_several_labels(arch):
    df = noisy_df(12)
    one = Labeller(df, {"colour": "w1"}, "one.csv", answers=CUES, arch=arch)
    for _ in range(12):
        assert not one.widget.question["offers_first"]
        click(one, "answer", df.label[int(place(one)[0])])
    learn = one.learner()
    assert learn.target.kind == "single" and learn.dls.train_ds.items.colour.sort_index().equals(
        df.label.astype(object)
    )

    answer_truly(several := Labeller(df, QUESTIONS, "several.csv", answers=["yes", "no"], arch=arch), 4, no="no")
    corpus = several.learner().corpus
    assert corpus.target.kind == "flags" and (corpus.train.targets == -1).sum() == 2


def test_it_goes_through_doubtful_labels_and_flagged_answers(arch):
    df, learn = noisy_df(180), trained(arch, "flags")
    doubts = learn.doubtful_labels()[:3]
    options = {"labels": [df, "labels.csv"], "answers": ["yes", "no"]}
    labeller = Labeller(df, QUESTIONS, only=doubts, **options)
    for name, row in doubts.iterrows():
        assert place(labeller) == place(Labeller(df, QUESTIONS, only=doubts, **options)) == (str(name), row.label)
        assert labeller.widget.question["given"] == int(not row.is_labelled)
        click(labeller, "answer", "no" if row.is_labelled else "yes")
    table = Labeller(df, QUESTIONS, arch=arch, **options).dataloaders().train_ds.items
    assert labeller.widget.question["is_done"] and len(table) == df.text.nunique()
    assert all(table.loc[name, row.label] != row.is_labelled for name, row in doubts.iterrows())

    assert place(Labeller(df, QUESTIONS, only=doubts[1:], **options)) == (str(doubts.index[1]), doubts.label.iloc[1])

    flags = learn.predict_df(df.text[:30], review=0.96)
    expected = [label for labels in flags.labels_to_review for label in labels]
    assert [name for _, name in Labeller(df, QUESTIONS, "more.csv", only=flags).progress.cells] == expected != []


def test_only_takes_a_name_or_a_mask_and_goes_through_a_list_again():
    df = noisy_df(6)[["text"]].set_axis(list("abcdef"))
    for only in ("b", ["b"], df.index == "b", pd.Series(df.index == "b", df.index)):
        labeller = Labeller(df, QUESTIONS, only=only)
        assert place(labeller) == ("b", "red") and labeller.widget.question["n_open"] == 3
        answer_truly(labeller, 1), click(labeller, "skip"), answer_truly(labeller, 1)
        assert labeller.widget.question["is_done"] and labeller.widget.question["n_open"] == 1
        click(labeller, "skipped")
        assert place(labeller) == ("b", "green")
        answer_truly(labeller, 1)
    with pytest.raises(ValueError, match="Several documents have the name 'a'"):
        Labeller(df.set_axis(list("aabbcc")), QUESTIONS, "other.csv", only=["a"])


def test_a_skip_on_the_last_question_goes_to_those_that_are_open():
    write_documents(2)
    first = Labeller("in", QUESTIONS)
    opening = place(first)
    first.progress.place = 5
    click(first, "skip")
    assert place(first) == opening


def test_the_workbook_shows_the_widgets_answers(arch):
    write_documents()
    given = answer_truly(Labeller("in", QUESTIONS), 6)
    longdoc("train", "labels.csv", "--folder", "in", "--arch", arch, "--out", "model", "--epochs", 0)
    longdoc("predict", "model", "in", "--out", "answers.xlsx", "--labels", "labels.csv")
    assert cells(read("answers.xlsx", arch)) == given and len(answers_in("answers.xlsx")) == 72
    assert (
        "no command replaces"
        in longdoc("predict", "model", "in", "--out", "labels.csv", "--overwrite", fails=True).stderr
    )
    assert len(Labeller("in", QUESTIONS, ["answers.xlsx", "more.csv"]).book.cells) == 6


@pytest.mark.slow
def test_the_figures_come_from_another_process(arch):
    write_documents()
    labeller = Labeller("in", QUESTIONS, arch=arch)
    answer_truly(labeller, 72)
    labeller.wait()
    figures = labeller.widget.figures
    assert figures["interval"][0] < figures["score"] <= figures["interval"][1] and figures["n_labelled"] == 24
    assert [line["documents"] for line in figures["questions"]] == [24] * 3 and "24 documents" in figures["verdict"]
    assert all(line["right"] > line["by guessing"] for line in figures["questions"])


@pytest.mark.slow
def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['anywidget'] = None; from longdoc_fastai import *; Labeller(['a'], ['b'])"
    assert (
        "longdoc_fastai[widget]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_skip_or_an_undo_in_a_second_widget_erases_no_answer(arch):
    write_documents(1)
    first, second = Labeller("in", QUESTIONS), Labeller("in", QUESTIONS)
    name = place(first)[0]
    click(first, "answer", "yes"), click(second, "skip"), click(second, "skip")
    click(first, "answer", "no"), click(second, "undo")
    assert [one.answer for one in Labeller("in", QUESTIONS).book.by_document()[name].values()] == ["no", "yes"]


def test_a_full_disk_and_another_folder_cost_no_answer(monkeypatch):
    write_documents(2)
    labeller, file = Labeller("in", QUESTIONS), Path("labels.csv").absolute()
    click(labeller, "answer", "yes")
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        click(labeller, "answer", "yes", ['a "long" passage, ' * 5])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "not saved" in labeller.widget.question["problem"] and file.read_bytes() == before
    monkeypatch.chdir("in")
    answer_truly(labeller, 5)
    assert len(pd.read_csv(file)) == 6 and not Path("labels.csv").exists()
