"""The end of the analyst's job: the summary, the order of a workbook, and what each page says."""

import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CUES, make_quick_learner
from openpyxl import load_workbook
from targets import noisy_df, trained
from test_cli import longdoc
from test_rounds import QUESTIONS, SMALL, read, start, write_documents
from workbooks import answers_in, edit

from longdoc_fastai import ChunkedTextDataLoaders, Labeller, load_longdoc


def answer_from_the_top(workbook, truth, n_documents):
    names = answers_in(workbook).query("checked == ''").file.unique()[:n_documents].tolist()
    edit(
        workbook,
        lambda row: row["file"] in names and {"answer": truth.loc[row["file"], row["question"]], "checked": "x"},
    )
    return names


@pytest.fixture
def first_round(arch):
    truth = write_documents(60)
    longdoc("start", "in", "--questions", "questions.json")
    names = answer_from_the_top("answers.xlsx", truth, 12)
    longdoc("train", "answers.xlsx", "--folder", "in", "--out", "model", "--arch", arch, *SMALL)
    return truth, names


def test_the_summary_tells_checked_flagged_and_guessed_answers_apart(arch):
    write_documents()
    (learn := trained(arch, "questions")).save_pretrained("model")
    expected = learn.predict_df(Path("in"), review=0.8)
    longdoc("predict", "model", "in", "--out", "first.xlsx")
    own = next(cue for cue in CUES if cue != expected.prediction_label["000.txt"])
    edit("first.xlsx", lambda row: (row["file"], row["question"]) == ("000.txt", "label") and {"answer": own})
    for suffix in ("xlsx", "csv", "parquet"):
        longdoc("predict", "model", "in", "--out", f"last.{suffix}", "--labels", "first.xlsx", "--review", 0.8)

    answers = expected[["prediction_label", "prediction_shade"]].to_numpy(object)
    statuses = expected[["needs_review_label", "needs_review_shade"]].map({True: "flagged", False: "guess"}.get)
    statuses = statuses.to_numpy(object)
    answers[0, 0], statuses[0, 0] = own, "checked"
    for table in (pd.read_excel("last.xlsx", "Summary"), pd.read_csv("last.csv"), pd.read_parquet("last.parquet")):
        assert table.file.tolist() == expected.index.tolist()
        assert table[["label", "shade"]].to_numpy().tolist() == answers.tolist()
        assert table[["label_status", "shade_status"]].to_numpy().tolist() == statuses.tolist()
    assert set(statuses.flat) == {"checked", "flagged", "guess"}
    assert load_workbook("last.xlsx").sheetnames == ["Answers", "Summary", "Questions", "Scores", "Passages"]
    with pytest.raises(ValueError, match="summary|guess"):
        ChunkedTextDataLoaders.from_files("last.csv", "in", label_col=["label", "shade"], arch=arch)


def test_the_figures_rest_on_the_documents_that_came_at_random(first_round, arch):
    truth, first = first_round
    in_widget = [key for key, question in Labeller("in", QUESTIONS).progress.cells if question == "red"]
    assert answers_in("answers.xlsx").file.unique().tolist() == in_widget != sorted(in_widget)

    longdoc("predict", "model", "in", "--out", "second.xlsx", "--labels", "answers.xlsx", "--review", 0.9)
    second = answer_from_the_top("second.xlsx", truth, 12)
    n_fair = next(n for n, name in enumerate(in_widget) if name not in first + second)
    assert 16 <= n_fair < 24 and answers_in("second.xlsx").file.unique()[-12:].tolist() == sorted(first)
    longdoc("train", "answers.xlsx", "second.xlsx", "--folder", "in", "--out", "model", "--arch", arch, *SMALL)
    report = Path("model/report.html").read_text()
    assert f"On {n_fair} documents" in report and f"{24 - n_fair} document(s) were checked because" in report
    assert f"Made on {date.today()}" in report and "second.xlsx" in report


def test_a_workbook_has_three_passages_with_the_questions_words_in_bold():
    Path("in").mkdir()
    Path("in/a.txt").write_text(" ".join(f"Tenants may keep {n} pets on the {n}th floor of it." for n in range(4, 9)))
    Path("questions.json").write_text(json.dumps({"pets": "The tenant may keep pets."}))
    longdoc("start", "in", "--questions", "questions.json")
    sheet = load_workbook("answers.xlsx", rich_text=True)["Answers"]
    passage = next(cell.value for title, cell in zip(*sheet.rows, strict=True) if title.value == "passage")
    assert re.findall(r"\[(\d)\]", str(passage)) == ["1", "2", "3"]
    assert {part.text for part in passage if hasattr(part, "font") and part.font.b} == {"Tenants", "keep", "pets"}
    assert sheet.sheet_properties.pageSetUpPr.fitToPage and sheet.page_setup.orientation == "landscape"


def test_a_question_for_a_value_is_refused_before_any_work():
    write_documents(1)
    Path("questions.json").write_text(json.dumps({"date": "What is the effective date?"}))
    assert "extracts no values" in longdoc("start", "in", "--questions", "questions.json", fails=True).stderr
    with pytest.raises(ValueError, match="List the answers"):
        Labeller("in", "questions.json")
    assert Labeller("in", "questions.json", answers=["early", "late"]).widget.question["answers"] == ["early", "late"]


def test_an_unfamiliar_document_says_so_everywhere(arch):
    write_documents(2)
    (learn := trained(arch, "questions")).save_pretrained("model")
    Path("in/strange.txt").write_text(text := " ".join(f"w{20 + i % 19}" for i in range(60)))
    longdoc("predict", "model", "in", "--out", "answers.xlsx", "--review", 0.8)
    rows = answers_in("answers.xlsx").query("file == 'strange.txt'")
    assert set(rows.confidence) == {0} and all("unfamiliar" in reason for reason in rows.flagged)
    assert "confidence" not in " ".join(pd.read_excel("answers.xlsx", "Scores"))
    page = learn.explain(text)._repr_html_()
    assert "wording of this document is unfamiliar" in page and "% sure" not in page
    assert "unfamiliar" not in learn.explain(noisy_df(1).text[0])._repr_html_()


def test_a_page_has_the_document_every_label_and_the_threshold(arch):
    text, learn = "w3 w4 w5 . w1 red w2 . w7 w7 w7 w7 .", trained(arch, "multi")
    learn_with_one_label = trained(arch, "single")
    assert "w7 w7 w7 w7" in learn_with_one_label.explain(text)._repr_html_().split("The document")[1]
    page = learn.explain(text)._repr_html_()
    assert all(cue in page for cue in CUES) and f"yes is given above {learn.threshold:.0%}" in page


def test_mistakes_go_by_the_names_that_predict_gives(arch):
    trained(arch, "single").save_pretrained("model")
    df = noisy_df(30, seed=5).assign(label="red", text=lambda df: df.text.str.replace(" . ", " .\n"))
    df.to_csv("rows.csv", index=False)
    df.assign(id=[f"case {i}" for i in range(30)]).to_csv("named.csv", index=False)
    learn = load_longdoc("model")
    wrong = (learn.predict_df(df.text).prediction != "red").to_numpy().nonzero()[0]
    assert sorted(map(int, learn.evaluate("rows.csv").errors.index)) == (wrong + 1).tolist()
    assert set(learn.evaluate("named.csv").errors.index) == {f"case {i}" for i in wrong}


@pytest.mark.slow
def test_a_question_whose_rare_answer_is_missed_gets_a_remark(arch):
    df = noisy_df(200)
    df["rare"] = np.where(
        df.text.str.contains("blue") | (df.is_valid & (df.index % 2 == 0) & (df.red == 1)), "yes", "no"
    )
    df = df[~df.is_valid | (df.blue == 0) | (df.index % 5 == 0)]
    learn = make_quick_learner(arch, df, {"label_col": ["label", "rare"]})
    learn.fine_tune(0)
    assert re.match(r"finds only \d+ of the \d+ answers other than 'no'", learn.evaluate().overview.remark["rare"])


class TestAnswersThatNoLongerHold:
    @pytest.fixture(autouse=True)
    def labelled(self):
        self.names = answer_from_the_top("answers.xlsx", start(), 4)

    def test_a_reworded_question_is_quoted_both_ways(self, arch):
        with pytest.warns(UserWarning, match="answered as 'w1 red w2', and it is now 'w1 not red'"):
            read("answers.xlsx", arch, questions=QUESTIONS | {"red": "w1 not red"})

    def test_a_replaced_file_teaches_nothing(self, arch):
        file = Path("in", self.names[0])
        file.write_text(file.read_text()[::-1])
        with pytest.warns(UserWarning, match="have changed since they were labelled"):
            assert set(read("answers.xlsx", arch).index) == set(self.names[1:])

    def test_a_numbered_mark_needs_its_passages(self, arch):
        edit("answers.xlsx", lambda row: row["checked"] and {"mark": 1})
        answers_in("answers.xlsx").drop(columns="passage").to_excel("cut.xlsx", index=False)
        with pytest.raises(ValueError, match=r"the mark is '1', but there are 0 passage\(s\)"):
            read("cut.xlsx", arch)


def test_each_guess_counts_once_however_many_workbooks_show_it(first_round, arch):
    for name in ("second.xlsx", "third.xlsx"):
        longdoc("predict", "model", "in", "--out", name, "--labels", "answers.xlsx")
    tables = ["answers.xlsx", "second.xlsx", "third.xlsx"]
    said = longdoc("train", *tables, "--folder", "in", "--out", "model", "--arch", arch, *SMALL).stderr
    assert re.findall(r"(\d+)[^.]*the model's own", said.replace("36", "")) == [str(48 * 3)]


def test_the_summary_has_a_persons_answer_to_a_document_that_the_model_cannot_read(arch):
    write_documents(12)
    Path("in/000.txt").write_text("Страна большая и красивая. " * 9)
    trained(arch, "questions").save_pretrained("model")
    Path("questions.json").write_text(json.dumps({"label": {"question": "Its colour", "answers": CUES}}))
    longdoc("start", "in", "--questions", "questions.json")
    edit("answers.xlsx", lambda row: (row["file"], row["question"]) == ("000.txt", "label") and {"answer": "red"})
    for out in ("last.csv", "last.xlsx"):
        said = longdoc("predict", "model", "in", "--out", out, "--labels", "answers.xlsx", fails=True).stderr
    assert "only the sheet Summary shows them" in said
    for table in (pd.read_csv("last.csv"), pd.read_excel("last.xlsx", "Summary")):
        first = table.iloc[0].dropna()
        assert first.drop("error").to_dict() == {"file": "000.txt", "label": "red", "label_status": "checked"}
        assert set(table.label_status[1:]) == {"guess"}
