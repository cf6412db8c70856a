"""Labels as people write them, through every way in."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import make_df, make_dls, make_quick_learner
from openpyxl import Workbook

from longdoc_fastai import (
    ChunkedTextBlock,
    ChunkedTextDataLoaders,
    ColReader,
    DataBlock,
    MultiCategoryBlock,
    RegressionBlock,
    load_longdoc,
    longdoc_learner,
)
from longdoc_fastai.cli.app import main

NFC, NFD = "caf\u00e9", "cafe\u0301"
LISTS, ONE_HOT = [["food", "it's long"], [], ["food"]], [[1, 1], [0, 0], [1, 0]]
FLAGS = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
DAYS = pd.to_datetime(["2024-01-01", "2025-01-01", "2024-01-01"])
# The label columns, the options, and the vocab and the targets that they mean.
CASES = {
    "flags": ({"label": FLAGS}, {"vocab": ["c", "a", "b"]}, ["c", "a", "b"], FLAGS),
    "flags without names": ({"label": list(np.array(FLAGS))}, {}, [0, 1, 2], FLAGS),
    "flags and a block": ({"label": FLAGS}, {"y_block": MultiCategoryBlock}, [0, 1, 2], FLAGS),
    "lists": ({"label": LISTS}, {}, LISTS[0], ONE_HOT),
    "arrays": ({"label": [np.array(row, str) for row in LISTS]}, {}, LISTS[0], ONE_HOT),
    "lists as JSON": ({"label": list(map(json.dumps, LISTS))}, {"label_delim": ","}, LISTS[0], ONE_HOT),
    "yes and no": (
        {"a": ["Yes", "No", "y"], "b": ["TRUE", " no", "0"]},
        {"label_col": ["a", "b"]},
        ["a", "b"],
        ONE_HOT,
    ),
    "two forms": ({"label": [NFD, "bar", NFC]}, {}, ["bar", NFC], [1, 0, 1]),
    "two forms in lists": (
        {"label": [f"bar;{NFD}", "", "bar"]},
        {"label_delim": ";", "vocab": ["bar", NFC]},
        ["bar", NFC],
        ONE_HOT,
    ),
    "one form stays": ({"label": [NFD, "bar", NFD]}, {}, ["bar", NFD], [1, 0, 1]),
    "brackets": ({"label": ["[a]", "[b]", "[a]"]}, {}, ["[a]", "[b]"], [0, 1, 0]),
    "ranges": ({"label": ["[0-5]", "[5-10]", "[0-5]"]}, {}, ["[0-5]", "[5-10]"], [0, 1, 0]),
    "intervals": ({"label": ["[1, 5]", "[6, 9]", "[1, 5]"]}, {}, ["[1, 5]", "[6, 9]"], [0, 1, 0]),
    "brackets and a delimiter": (
        {"label": ["[a, x];[c]", "", "[a, x]"]},
        {"label_delim": ";"},
        ["[a, x]", "[c]"],
        ONE_HOT,
    ),
    "lists without quotes": ({"label": ["[food, long]", "[]", "[food]"]}, {}, ["food", "long"], ONE_HOT),
    "sets": ({"label": ["{'a', 'b'}", "set()", "a"]}, {}, ["a", "b"], ONE_HOT),
    "tuples": ({"label": ["(1, 2)", "()", "(1,)"]}, {}, [1, 2], ONE_HOT),
    "flags and a delimiter": (
        {"label": ["1;0;1", "", "0;1;0"]},
        {"label_delim": ";", "vocab": list("cab")},
        list("cab"),
        FLAGS,
    ),
    "flags in JSON": ({"label": ["[true, false, true]", "[]", "[false, true, false]"]}, {}, [0, 1, 2], FLAGS),
    "pyarrow": ({"label": pd.array([1.0, 2.0, 1.0], "double[pyarrow]")}, {}, [1, 2], [0, 1, 0]),
    "numbers": ({"label": [[1.5, 2], [0, 1], [3, 4]]}, {"y_block": RegressionBlock}, [], [[1.5, 2], [0, 1], [3, 4]]),
}


def table(columns):
    return pd.DataFrame({"text": ["red", "green", "blue"]} | columns)


def targets(dl):
    return [y.tolist() for _, y in sorted(dl.dataset, key=lambda item: item[0][0, 1])]


def from_file(arch, path, **options):
    return ChunkedTextDataLoaders.from_csv(path, arch=arch, valid_pct=0, **options)


@pytest.mark.parametrize("case", CASES)
def test_every_way_in_reads_the_same_targets(arch, case):
    columns, options, vocab, expected = CASES[case]
    df = table(columns)
    df.to_csv("a.csv")
    df.to_json("a.jsonl", orient="records", lines=True)
    df.to_parquet("a.parquet")
    frames = [df, pd.read_csv("a.csv", keep_default_na=False), datasets.Dataset.from_pandas(df)]
    loaders = [make_dls(arch, frame, valid_col=None, valid_pct=0, **options) for frame in frames]
    loaders += [from_file(arch, name, **options) for name in ("a.csv", "a.jsonl", "a.parquet")]
    for dls in loaders:
        assert (list(getattr(dls, "vocab", [])), targets(dls.train)) == (vocab, expected)
    longdoc_learner(loaders[0], token_budget=64).save_pretrained("model")
    for frame in frames:
        assert targets(load_longdoc("model", frame, valid_pct=0).dls.train) == expected
        assert targets(load_longdoc("model").dls.test_dl(frame, with_labels=True)) == expected


@pytest.mark.parametrize("labels", [pd.cut([1, 7, 2], [0, 5, 10]), DAYS, DAYS.date], ids=["cut", "times", "dates"])
def test_intervals_and_dates_train_and_are_saved_as_texts(arch, labels):
    df = table({"label": labels})
    learn = make_quick_learner(arch, df, {"valid_col": None, "valid_pct": 0})
    learn.fit(1)
    learn.save_pretrained("model")
    loaded = load_longdoc("model", df, valid_pct=0)
    assert loaded.predict_df(df).prediction.tolist() == [str(label) for label in learn.predict_df(df).prediction]
    assert targets(loaded.dls.train) == [0, 1, 0]


def test_flags_in_a_datablock_and_flags_of_another_number_are_refused(arch):
    df = pd.concat([table({"label": FLAGS})] * 3)
    block = DataBlock(
        (ChunkedTextBlock(arch), MultiCategoryBlock), get_x=ColReader("text"), get_y=lambda row: row.label
    )
    with pytest.raises(ValueError, match="lists of 0 and 1.*encoded=True"):
        longdoc_learner(block.dataloaders(df))
    with pytest.raises(ValueError, match="not 2 flags"):
        make_dls(arch, df, valid_col=None, vocab=["a", "b"])


@pytest.mark.parametrize(
    "cells, options, expected",
    [
        (["1.250", "12.000", "7"], {}, "could have a decimal mark or a thousands separator. Pass decimal='.'"),
        (["1,250", "12,000", "7"], {}, "Pass decimal=',' or thousands=','"),
        (["1,5", "2.5", "7"], {}, "no number in line 2"),
        (["1.250", "12.000", "7"], {"thousands": "."}, [1250, 12_000, 7]),
        (["1.250", "12.000", "7"], {"decimal": "."}, [1.25, 12, 7]),
        (["1,250", "12,000", "7"], {"decimal": ","}, [1.25, 12, 7]),
        (["1 250,5", "12", "7"], {"decimal": ",", "thousands": " "}, [1250.5, 12, 7]),
        (["1.250", "0.500", "7"], {}, [1.25, 0.5, 7]),
        (["1.250", "2,5", "7"], {}, [1250, 2.5, 7]),
        (["1,250.5", "12,000", "-7"], {}, [1250.5, 12_000, -7]),
        (["1.250", "1.000.000", "7"], {}, [1250, 1e6, 7]),
    ],
)
def test_numbers_in_a_semicolon_file(arch, cells, options, expected):
    table({"label": cells}).to_csv("a.csv", sep=";")
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            from_file(arch, "a.csv", y_block=RegressionBlock, **options)
    else:
        assert targets(from_file(arch, "a.csv", y_block=RegressionBlock, **options).train) == expected


def test_the_command_line_takes_the_remedy(arch):
    make_df().assign(label=["1.250", "12.000"] * 9).to_csv("a.csv", sep=";")
    command = ["train", "a.csv", "--out", "model", "--arch", arch, "--regression", "--epochs", "0", "--stratify"]
    assert "--thousands" in CliRunner().invoke(main, command).stderr
    assert CliRunner().invoke(main, [*command, "--thousands", ".", "--max-memory", "8000000000"]).exit_code == 0
    assert load_longdoc("model").model.head.mean > 1000


def test_a_record_without_its_label_key_is_named(arch):
    Path("a.jsonl").write_text('{"text": "red", "label": ["a"]}\n{"text": "green", "lable": ["b"]}\n')
    with pytest.warns(UserWarning, match="'label' is missing in line 2"):
        from_file(arch, "a.jsonl")


def sheet(rows, merged=None, **cells):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    if merged:
        book.active.merge_cells(merged)
    book.save("a.xlsx")
    return "a.xlsx"


def test_what_only_a_sheet_has(arch):
    rows, columns = (
        [["text", "a", "b"], ["red", 1, 1], ["green", None, 0], ["blue", None, 0]],
        {"label_col": ["a", "b"]},
    )
    assert targets(from_file(arch, sheet(rows, "B2:B4"), **columns).train) == [[1, 1], [1, 0], [1, 0]]
    stray = sheet(rows, XFD1048576="note", D9="#N/A")
    assert targets(from_file(arch, stray, **columns).train) == [[1, 1], [0, 0], [0, 0]]
    for options in (columns, {"label_col": "a", "label_delim": ";"}):
        with pytest.raises(ValueError, match="formula has failed in row 3 of column 'a': '#N/A'"):
            from_file(arch, sheet(rows, B3="#N/A"), **options)
        with pytest.raises(ValueError, match="'a' has a formula with no stored value in row 3"):
            from_file(arch, sheet(rows, B3="=C3"), **options)


def test_a_parquet_file_from_huggingface_keeps_the_names_of_its_classes(arch):
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(text=datasets.Value("string"), label=label, tags=datasets.List(label))
    columns = {"text": ["red", "green", "blue"], "label": [1, 0, -1], "tags": [[0, 1], [-1], [0]]}
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.to_parquet("a.parquet")
    for read in (from_file, lambda arch, _, **options: make_dls(arch, dataset, valid_col=None, valid_pct=0, **options)):
        dls = read(arch, "a.parquet", label_col="tags")
        assert (list(dls.vocab), targets(dls.train)) == (["neg", "pos"], ONE_HOT)
        with pytest.raises(ValueError, match="label is missing"):
            read(arch, "a.parquet")
    assert targets(from_file(arch, "a.parquet", y_block=RegressionBlock).train) == [1, 0, -1]
    with pytest.raises(ValueError, match="not in the vocab in row 1"):
        from_file(arch, "a.parquet", vocab=[-1, 0])


def test_an_odd_date_in_another_column_of_a_parquet_file(arch):
    table({"label": [0, 1, 0], "when": np.array(["20000-01-01"] * 3, "datetime64[s]")}).to_parquet("a.parquet")
    assert targets(from_file(arch, "a.parquet").train) == [0, 1, 0]


def test_integer_labels_are_texts_in_predict_and_numbers_in_predict_df(arch):
    learn = make_quick_learner(arch, make_df().assign(label=[10, 2] * 9))
    label = learn.predict_df("red").prediction[0]
    assert label in (10, 2) and learn.predict("red")[0] == str(label)
