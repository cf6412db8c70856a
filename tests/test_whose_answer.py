"""A model's guess is never learnt, and a person's answer is never lost, whatever the cells hold."""

import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import TINY_BERT, all_rows, make_df, make_quick_learner, words
from test_cli import longdoc
from workbooks import answers_in, edit, tick_all

from longdoc_fastai import ChunkedTextDataLoaders, RegressionBlock

TEXTS = [f"w{i} red w2 ." for i in range(4)]


def save_model(arch, data=None, **columns):
    make_quick_learner(arch, make_df().assign(**columns), data).save_pretrained("model")
    pd.DataFrame({"text": TEXTS}).to_csv("new.csv", index=False)


def rows(tables, arch, **options):
    return all_rows(ChunkedTextDataLoaders.from_csv(tables, arch=arch, valid_pct=0, **options))


def summary(*tables, source="new.csv", fails=False):
    options = [part for table in tables for part in ("--labels", table)]
    result = longdoc("predict", "model", source, "--out", "summary.csv", *options, fails=fails)
    return result.stderr if fails else pd.read_csv("summary.csv")


@pytest.mark.parametrize("scale", [1e-7, 1, 1e10])
def test_a_number_of_any_size_is_a_guess_until_it_is_typed_and_then_keeps_its_digits(arch, scale):
    save_model(arch, {"y_block": RegressionBlock()}, label=[scale * (2 + i / 7) for i in range(18)])
    longdoc("predict", "model", "new.csv", "--out", "a.xlsx")
    edit("a.xlsx", lambda row: row["document"] == "1" and {"answer": 1234567.89})
    table = summary("a.xlsx")
    assert table.label_status.tolist() == ["checked", "guess", "guess", "guess"] and table.label[0] == 1234567.89


def test_an_escape_in_a_passage_is_no_mark():
    save_model(TINY_BERT)
    texts = ["The tenant may keep pets_x000d_ here.", "The rent is due \ud83d monthly.", "Rent_x000D_ is due."]
    Path("new.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    longdoc("predict", "model", "new.jsonl", "--out", "a.xlsx", "--nearest")
    assert set(summary("a.xlsx", source="new.jsonl").label_status) <= {"guess", "flagged"}


def test_a_correction_holds_against_every_copy(arch):
    save_model(arch)
    pd.DataFrame({"text": [TEXTS[0], *TEXTS]}).to_csv("new.csv", index=False)
    longdoc("predict", "model", "new.csv", "--out", "a.xlsx")
    edit("a.xlsx", lambda row: {"answer": "red", "checked": "x"})
    longdoc("predict", "model", "new.csv", "--out", "b.xlsx", "--labels", "a.xlsx")
    edit("b.xlsx", lambda row: row["document"] == "1" and {"answer": "green"})
    assert summary("a.xlsx", "b.xlsx").label.tolist() == ["green", "green", "red", "red", "red"]
    edit("a.xlsx", lambda row: row["document"] == "3" and {"answer": "green"})
    assert "has a copy of the answer" in summary("a.xlsx", "b.xlsx", fails=True)
    edit("a.xlsx", lambda row: row["document"] == "2" and {"answer": "green"})
    assert "the same text in a row above" in summary("a.xlsx", fails=True)


def test_a_question_may_have_the_name_of_a_column_of_the_summary(arch):
    names = ["rent", "rent_status", "error"]
    save_model(arch, {"label_col": names}, **dict.fromkeys(names, ["low", "high"] * 9))
    longdoc("predict", "model", "new.csv", "--out", "a.xlsx")
    table = summary("a.xlsx").assign(text=TEXTS)
    assert table[names].isin(["low", "high"]).all(axis=None) and set(table.rent_status_) == {"guess"}
    table.to_csv("with_texts.csv")
    with pytest.raises(ValueError, match="is a summary"):
        rows("with_texts.csv", arch, label_col="Rent")


def test_a_replaced_file_loses_its_answer_when_it_is_predicted_alone(arch):
    save_model(arch)
    Path("in").mkdir()
    Path("in/a.txt").write_text(TEXTS[0])
    longdoc("predict", "model", "in", "--out", "a.xlsx")
    tick_all("a.xlsx")
    assert summary("a.xlsx", source="in/a.txt").label_status[0] == "checked"
    Path("in/a.txt").write_text(TEXTS[1])
    assert summary("a.xlsx", source="in/a.txt").label_status[0] == "guess"


@pytest.mark.parametrize("columns", [["label"], ["label", "other"]])
def test_of_a_csv_file_of_predictions_only_the_ticked_rows_count(arch, columns):
    save_model(arch, {"label_col": columns}, **dict.fromkeys(columns, ["+", "-"] * 9))
    longdoc("predict", "model", "new.csv", "--out", "out.csv")
    table = pd.read_csv("out.csv").assign(text=TEXTS, checked=["x", "x", "", ""], split=[0, 0, 1, 1])
    names = [name for name in table if name.startswith("prediction")]
    table.loc[:1, names] = [["+"] * len(names), ["-"] * len(names)]
    table.to_csv("ticked.csv", index=False)
    dls = ChunkedTextDataLoaders.from_csv("ticked.csv", label_col=names, valid_col="split", arch=arch)
    assert all_rows(dls).text.tolist() == TEXTS[:2]


def test_a_blank_or_a_question_mark_changes_no_earlier_answer(arch):
    first, later = (
        pd.DataFrame({"text": TEXTS[:2], "a": [1, 0], "b": 1}),
        pd.DataFrame({"text": TEXTS[:3], "a": [None, 1, None], "b": None}),
    )
    assert rows([first, later], arch, label_col=["a", "b"])[["a", "b"]].to_numpy().tolist() == [[1, 1], [1, 1], [0, 0]]
    lists = pd.DataFrame({"text": TEXTS[:2], "label": [["a"], ["b"]]})
    assert rows([lists, lists.assign(label=[None, ["a"]])], arch).label.tolist() == [["a"], ["a"]]

    save_model(arch, label=[["a"], ["b"]] * 9)
    longdoc("predict", "model", "new.csv", "--out", "a.xlsx")
    edit("a.xlsx", lambda row: (row["document"], row["question"]) == ("1", "b") and {"answer": "?"})
    assert len(answers_in("a.xlsx")) == 8 and rows([lists, "a.xlsx"], arch).label.tolist() == [["a"], ["b"]]
    asked = pd.DataFrame({"text": TEXTS, "a": ["x1", "x2", "?", "x1"], "b": ["x1", "x2"] * 2})
    assert rows([asked], arch, label_col=["a", "b"]).a.tolist() == ["x1", "x2", None, "x1"]


def test_tables_that_only_look_wrong_are_read(arch):
    pd.DataFrame({"question": "Why?", "answer": TEXTS, "mark": ["pass", "fail"] * 2}).to_csv("exam.csv", index=False)
    assert rows("exam.csv", arch, text_col="answer", label_col="mark").mark.tolist() == ["pass", "fail"] * 2
    pd.DataFrame({"text": [words(20_000)[:32_767], "red"], "label": [0, 1]}).to_csv("long.csv")
    assert len(rows("long.csv", arch, may_be_cut=False)) == 2
