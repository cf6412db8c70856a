"""Only what a person has checked teaches, and rounds add up."""

import json
import random
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CUES, SAVED, all_rows, make_quick_learner, weights
from openpyxl import load_workbook
from targets import KINDS, noisy_df, trained
from test_cli import longdoc
from workbooks import answers_in, edit, tick_all

from longdoc_fastai import ChunkedTextDataLoaders, continue_longdoc, load_longdoc, longdoc_learner

QUESTIONS = {cue: f"w1 {cue} w2" for cue in CUES}
SMALL = ["--epochs", 0, "--bs", 64]


def write_documents(n=24, seed=1):
    """The true answer to each question, by file."""
    Path("in").mkdir(exist_ok=True)
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    df = noisy_df(n, seed).set_axis([f"{i:03}.txt" for i in range(n)])
    for name, text in df.text.items():
        Path("in", name).write_text(text)
    return pd.DataFrame({cue: df.text.str.contains(cue).map({True: "yes", False: "not mentioned"}) for cue in CUES})


def start():
    truth = write_documents()
    longdoc("start", "in", "--questions", "questions.json")
    return truth


def read(tables, arch, **options):
    dls = ChunkedTextDataLoaders.from_files(tables, "in", arch=arch, valid_pct=0, **options)
    return all_rows(dls)


def cells(df, columns=CUES):
    return {
        (name, column): row[column] for name, row in df.iterrows() for column in columns if not pd.isna(row.get(column))
    }


@pytest.mark.slow
def test_three_rounds_equal_training_on_the_checked_cells_alone(arch):
    truth, rng, checked, tables = start(), random.Random(0), {}, []

    def review(row):
        cell = row["file"], row["question"]
        if row["checked"] or rng.random() > 0.3:
            return None
        checked[cell] = truth.loc[cell]
        return {"checked": "x"} if row["answer"] == checked[cell] else {"answer": checked[cell]}

    for name in ("answers.xlsx", "second.xlsx", "third.xlsx"):
        if tables:
            longdoc("predict", "model", "in", "--out", name, *(part for one in tables for part in ("--labels", one)))
            shown = answers_in(name).set_index(["file", "question"])
            assert shown.answer[shown.checked == "earlier"].to_dict() == checked
        edit(name, review)
        tables.append(name)
        longdoc("train", *tables, "--folder", "in", "--out", "model", "--arch", arch, *SMALL)

    assert 30 < len(checked) < 60
    pd.Series(checked).unstack().loc[list(dict(list(checked)))].rename_axis("file").to_csv("by_hand.csv")
    options = ["--questions", "questions.json", "--folder", "in", "--arch", arch, *SMALL]
    longdoc("train", "by_hand.csv", "--out", "reference", *options)
    found, expected = (load_longdoc(name) for name in ("model", "reference"))
    pd.testing.assert_frame_equal(found.predict_df(Path("in")), expected.predict_df(Path("in")), atol=1e-4)
    assert found.descriptions == QUESTIONS and found.target.absent == "not mentioned"


def test_the_first_workbook_has_passages_links_and_drop_downs_and_no_answers(arch):
    truth = start()
    sheet, table = load_workbook("answers.xlsx")["Answers"], answers_in("answers.xlsx")
    assert len(table) == 72 and set(table.answer) == {""} and set(table.wording) == set(QUESTIONS.values())
    assert all(row.question in row.passage for row in table.itertuples() if truth.loc[row.file, row.question] == "yes")
    assert Path(unquote(sheet["A2"].hyperlink.target).replace("\\", "/")).samefile(f"in/{table.file[0]}")
    assert {str(rule.sqref): rule.formula1 for rule in sheet.data_validations.dataValidation} == {
        "D2:D73": "Questions!$D$2:$F$2",
        "E2:E73": '"x"',
    }
    with pytest.raises(ValueError, match="no answer that a person"):
        read("answers.xlsx", arch)


def test_a_mark_is_a_number_a_quotation_or_an_edited_passage_and_never_the_models_own(arch):
    truth = start()
    numbered, quoted, edited, ticked = truth.index[truth.red == "yes"][:4]
    typed = {
        numbered: {"mark": 1},
        quoted: {"mark": "RED  w2"},
        edited: {"passage": "w1 red"},
        ticked: {"checked": "x"},
    }
    edit(
        "answers.xlsx",
        lambda row: row["question"] == "red" and row["file"] in typed and typed[row["file"]] | {"answer": "yes"},
    )
    marks = read("answers.xlsx", arch)["marked passages"]
    assert "w1 red w2" in marks[numbered]["red"][0] and marks[ticked] == {}
    assert (marks[quoted], marks[edited]) == ({"red": ["RED w2"]}, {"red": ["w1 red"]})
    edit("answers.xlsx", lambda row: row["answer"] and {"mark": 7})
    with pytest.raises(ValueError, match=r"In row \d+ of answers.xlsx, the mark is '7'"):
        read("answers.xlsx", arch)


def test_the_later_table_wins_cell_by_cell(arch):
    start()
    first = pd.DataFrame({"file": ["000", "001"], "red": ["no", "no"], "blue": ["no", None]})
    edit("answers.xlsx", lambda row: (row["file"], row["question"]) == ("000.txt", "red") and {"answer": "yes"})
    others = {("000.txt", "blue"): "no", ("001.txt", "red"): "no"}
    assert cells(read([first, "answers.xlsx"], arch)) == others | {("000.txt", "red"): "yes"}
    assert cells(read(["answers.xlsx", first], arch)) == others | {("000.txt", "red"): "no"}


@pytest.fixture
def predicted(arch):
    """A workbook of guesses, in which one is ticked and one corrected."""
    write_documents()
    trained(arch, "single").save_pretrained("model")
    longdoc("predict", "model", "in", "--out", "answers.xlsx")
    guesses = answers_in("answers.xlsx").set_index("file").answer
    other = next(cue for cue in CUES if cue != guesses["001.txt"])
    edit("answers.xlsx", lambda row: {"000.txt": {"checked": "x"}, "001.txt": {"answer": other}}.get(row["file"]))
    return {"000.txt": guesses["000.txt"], "001.txt": other}


def labels_of(table, **options):
    return all_rows(continue_longdoc("model", table, folder="in", **options).dls).label.to_dict()


def test_it_may_be_sorted_renamed_and_saved_as_csv(predicted):
    table = answers_in("answers.xlsx").sort_values("passage").assign(note="mine").drop(columns="mark")
    table.to_excel("sorted.xlsx", sheet_name="Round 1", index=False)
    table.to_csv("saved.csv", sep=";", index=False)
    assert (
        labels_of("answers.xlsx", file_col="Document")
        == labels_of("sorted.xlsx")
        == labels_of("saved.csv")
        == predicted
    )


def test_a_sheet_that_cannot_tell_guesses_from_labels_is_refused(predicted):
    table = answers_in("answers.xlsx")
    table.iloc[:, :5].to_excel("cut.xlsx", index=False)
    table.assign(fingerprint=table.fingerprint[::-1].tolist()).to_excel("mixed.xlsx", index=False)
    for name, cause in {"cut.xlsx": "lost its hidden column", "mixed.xlsx": "sorted without"}.items():
        with pytest.raises(ValueError, match=cause):
            labels_of(name)


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_saves_it_without_checking_anything(predicted):
    command = ["soffice", f"-env:UserInstallation={Path('profile').absolute().as_uri()}", "--headless", "--convert-to"]
    subprocess.run([*command, "xlsx", "--outdir", "saved", "answers.xlsx"], check=True, capture_output=True)
    assert labels_of("saved/answers.xlsx") == predicted


def test_a_remark_is_no_tick(predicted):
    edit("answers.xlsx", lambda row: row["file"] == "002.txt" and {"checked": "wrong"})
    with pytest.raises(ValueError, match="the column checked says 'wrong'"):
        labels_of("answers.xlsx")


def test_a_copy_finds_its_moved_file_and_never_undoes_a_later_correction(predicted, arch):
    shutil.copytree("in", "top/2024")
    longdoc("predict", "model", "top", "--out", "second.xlsx", "--labels", "answers.xlsx")
    shown = answers_in("second.xlsx").query("checked == 'earlier'").set_index("file").answer
    assert shown.to_dict() == {f"2024/{name}": answer for name, answer in predicted.items()}
    other = next(cue for cue in CUES if cue != predicted["000.txt"])
    edit("answers.xlsx", lambda row: row["file"] == "000.txt" and {"answer": other})
    with pytest.raises(ValueError, match="has a copy of the answer to 'label' for '2024/000.txt'"):
        ChunkedTextDataLoaders.from_files(["answers.xlsx", "second.xlsx"], "top", arch=arch)


def test_a_table_without_any_of_the_questions_is_refused(predicted, arch):
    with pytest.raises(ValueError, match=r"has no column for \['label'\]"):
        read(["answers.xlsx", pd.DataFrame({"file": ["002.txt"], "Kind": ["red"]})], arch)


def test_no_command_replaces_checked_answers(predicted):
    before = Path("answers.xlsx").read_bytes()
    for command in (["predict", "model", "in"], ["start", "in", "--questions", "questions.json"]):
        assert "--labels" in longdoc(*command, "--out", "answers.xlsx", "--overwrite", fails=True).stderr
    assert Path("answers.xlsx").read_bytes() == before


def test_the_flagged_answer_itself_is_coloured_and_the_scores_have_no_answers(arch):
    write_documents()
    trained(arch, "questions").save_pretrained("model")
    longdoc("predict", "model", "in", "--out", "answers.xlsx", "--review", 0.8)
    flags = load_longdoc("model").predict_df(Path("in"), review=0.8)
    book = load_workbook("answers.xlsx")
    coloured = {(row[0].value, row[1].value): bool(row[2].fill.fill_type) for row in book["Answers"].iter_rows(2)}
    assert coloured == {(name, q): flags.loc[name, f"needs_review_{q}"] for name, q in coloured}
    assert len(set(coloured.values())) == 2 and book["Answers"].max_column <= 11
    assert not any(
        cell.value.startswith(("prediction", "answer")) for name in ("Scores", "Passages") for cell in book[name][1]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["multi", "flags"])
def test_a_label_that_nobody_checked_is_unknown_and_not_withheld(arch, kind):
    write_documents()
    (learn := trained(arch, kind)).save_pretrained("model")
    longdoc("predict", "model", "in", "--out", "answers.xlsx")
    edit("answers.xlsx", lambda row: row["question"] == "red" and {"answer": "yes", "checked": "x"})
    later = continue_longdoc("model", "answers.xlsx", folder="in", valid_pct=0)
    assert later.dls.corpus.train.targets.tolist() == [[1 if one == "red" else -1 for one in learn.target.labels]] * 24
    longdoc("train", "answers.xlsx", "--folder", "in", "--from", "model", "--out", "next", *SMALL)
    after = load_longdoc("next").predict_df(Path("in"))
    assert after.p_red.mean() > learn.predict_df(Path("in")).p_red.mean() + 0.2
    assert np.allclose(after.p_blue, learn.predict_df(Path("in")).p_blue, atol=0.1)


def test_a_checked_label_joins_those_that_one_cell_lists(arch):
    write_documents()
    trained(arch, "multi").save_pretrained("model")
    longdoc("predict", "model", "in", "--out", "answers.xlsx")
    pd.DataFrame({"file": ["000.txt", "001.txt"], "tags": ["red; blue", ""]}).to_csv("first.csv")
    typed = {("000.txt", "red"): "no", ("001.txt", "green"): "yes"}
    edit(
        "answers.xlsx",
        lambda row: (one := typed.get((row["file"], row["question"]))) and {"answer": one, "checked": "x"},
    )
    assert read(["first.csv", "answers.xlsx"], arch, label_delim=";").tags.tolist() == [["blue"], ["green"]]


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["in", "new.csv"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_ticked_workbook_is_a_table_of_the_models_answers(arch, kind, source):
    (learn := trained(arch, kind)).save_pretrained("model")
    write_documents()
    df = noisy_df(24, seed=1).assign(id="same")
    df.loc[0, "text"] += " w3" * 12_000
    df.to_csv("new.csv")
    longdoc("predict", "model", source, "--out", "answers.xlsx", "--top", 2)
    tick_all("answers.xlsx")
    folder = {"folder": Path("in")} if source == "in" else {}
    found = load_longdoc("model").evaluate("answers.xlsx", **folder).summary.iloc[0]
    assert found == pytest.approx(float(kind != "regression"), abs=1e-4)
    later = continue_longdoc("model", "answers.xlsx", **folder)
    assert later.target.labels == learn.target.labels and torch.equal(weights(later.model), weights(learn.model))
    assert source == "in" or set(all_rows(later.dls).text) == set(df.text)
    factory = ChunkedTextDataLoaders.from_files if folder else ChunkedTextDataLoaders.from_csv
    assert factory("answers.xlsx", arch=arch, **folder).c == learn.target.n_out


def test_a_slip_is_named_and_a_new_label_must_be_allowed(predicted):
    edit("answers.xlsx", lambda row: row["file"] == "002.txt" and {"answer": "gren"})
    command = ["train", "answers.xlsx", "--folder", "in", "--from", "model", "--out", "next", *SMALL]
    message = longdoc(*command, fails=True).stderr
    assert all(part in message for part in ("'gren'", "Did you mean 'green'", "002.txt", "--new-labels"))
    assert not Path("next").exists()
    longdoc(*command, "--new-labels")
    assert "gren" in load_longdoc("next").target.labels


def test_a_typed_01_is_the_class_01(arch):
    write_documents()
    df = noisy_df(30).replace({"label": dict(zip(CUES, ["01", "02", "03"], strict=True))})
    make_quick_learner(arch, df).save_pretrained("model")
    longdoc("predict", "model", "in", "--out", "answers.xlsx")
    assert load_workbook("answers.xlsx")["Answers"]["C2"].number_format == "@"
    edit("answers.xlsx", lambda row: row["file"] == "000.txt" and {"answer": 1, "checked": "x"})
    pd.DataFrame({"file": ["000.txt"], "label": [1]}).to_excel("own.xlsx")
    assert labels_of("answers.xlsx") == labels_of("own.xlsx") == {"000.txt": "01"}


def test_a_batch_may_lack_the_absent_answer(arch):
    trained(arch, "questions").save_pretrained("model")
    (df := noisy_df(60, seed=3))[df.shade == "dark"].drop(columns="is_valid").to_csv("dark.csv")
    longdoc("train", "dark.csv", "--from", "model", "--out", "next", *SMALL)
    assert load_longdoc("next").target == load_longdoc("model").target


@pytest.mark.parametrize("form", ["json", "csv", "xlsx"])
def test_a_file_of_questions_names_the_columns_and_describes_them(arch, form):
    table = pd.DataFrame(
        {"Name": ["label", "shade"], "Question": ["w1", "w2"], "Answers": ["red;green; blue", "dark;none"]}
    )
    {"json": lambda name: table.to_json(name, orient="records"), "csv": table.to_csv, "xlsx": table.to_excel}[form](
        f"q.{form}"
    )
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(noisy_df(20), questions=f"q.{form}", arch=arch, valid_pct=0))
    assert learn.target.choices == [CUES, ["dark", "none"]] and learn.descriptions == {"label": "w1", "shade": "w2"}


class TestAWorkbookOfTheLastRelease:
    @pytest.fixture(autouse=True)
    def copy(self):
        shutil.copy(SAVED / "release-0.2.0/answers.xlsx", "old.xlsx")

    def checked(self, **options):
        df = all_rows(continue_longdoc(SAVED / "release-0.2.0/blended-questions", "old.xlsx", **options).dls)
        return cells(df, ["label", "law"])

    def test_gives_its_corrections_whichever_column_they_are_in(self):
        first, second = answers_in("old.xlsx").iloc[:2].to_dict("records")
        other = {"green": "red", "red": "green", "a": "none", "none": "a"}
        typed = {
            first["document"]: {"label": other[first["label"]]},
            second["document"]: {"prediction_law": other[second["law"]]},
        }
        edit("old.xlsx", lambda row: typed.get(row["document"]))
        assert self.checked() == {
            (str(first["document"]), "label"): other[first["label"]],
            (str(second["document"]), "law"): other[second["law"]],
        }

    def test_says_how_to_count_the_other_rows(self):
        with pytest.raises(ValueError, match="column checked"):
            self.checked()
        table = answers_in("old.xlsx")
        table.assign(checked=["x"] + [""] * (len(table) - 1)).to_excel("old.xlsx", sheet_name="Answers", index=False)
        assert len(self.checked()) == 2
        table.drop(columns="n_chunks").to_excel("old.xlsx", sheet_name="Answers", index=False)
        assert len(self.checked()) == 2 * len(table)


def test_an_earlier_workbook_counts_whatever_its_columns_are_called(arch):
    write_documents()
    answers = pd.DataFrame({"file": ["000.txt", "001.txt"], "label": ["red", "blue"], "prediction": "green"})
    answers = answers.assign(p_green=0.9, p_red=0.1, n_tokens=9, n_chunks=1)
    with pd.ExcelWriter("old.xlsx") as book:
        answers.to_excel(book, sheet_name="Answers", index=False)
        answers[["file"]].rename(columns={"file": "document"}).assign(label="green").to_excel(
            book, sheet_name="Passages"
        )
    assert read("old.xlsx", arch, file_col="Document").label.tolist() == ["red", "blue"]
    answers.to_csv("old.csv")
    with pytest.raises(ValueError, match="which labels a person has checked"):
        read("old.csv", arch)
