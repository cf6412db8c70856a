"""Tables from labelling tools and from Excel give the labels, names and passages that they mean."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_df, make_quick_learner
from openpyxl import load_workbook
from test_cli import longdoc
from test_formats import SAMPLES

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner
from longdoc_fastai.io.tables import read_table
from longdoc_fastai.text.inputs import Table

TOPICS = {"rent": "pay the rent", "repair": "good repair", "notice": "days of notice"}
pytestmark = pytest.mark.filterwarnings("ignore:The text in")


def rows_of(source, **options):
    factory = ChunkedTextDataLoaders.from_df if isinstance(source, pd.DataFrame) else ChunkedTextDataLoaders.from_csv
    return factory(source, arch="google/bert_uncased_L-2_H-128_A-2", valid_pct=0, **options)


@pytest.mark.parametrize("way", ["doccano", "label studio", "its frame", "its csv"])
def test_several_labels(way):
    source, column = (
        (SAMPLES / "doccano.csv", "label") if way == "doccano" else (SAMPLES / "label-studio.json", "topic")
    )
    if way.startswith("its"):
        source = pd.read_json(source)
    if way == "its csv":
        source.to_csv(source := Path("a.csv"))
    dls = rows_of(source, label_col=column)
    for row, text in enumerate(dls.train_ds.items.text):
        assert set(dls.train_ds.decode(dls.train_ds[row])[1]) == {name for name, cue in TOPICS.items() if cue in text}
    assert longdoc_learner(dls).target.labels == sorted(TOPICS)


def test_a_rejected_row_does_not_have_its_label():
    rows = rows_of(SAMPLES / "prodigy.jsonl").train_ds.items
    assert len(rows) == 16 and all(TOPICS[row.label] in row.text for row in rows.itertuples())
    assert len(rows_of(SAMPLES / "prodigy.jsonl", label_col="answer").train_ds) == 24


@pytest.mark.parametrize(
    "cell", [{"a": 1}, '{"a": 1}', "{'a': [1]}", ["a", {"b": 1}], "['a', ['b']]", [["a"]], '[{"a": 1}]']
)
@pytest.mark.parametrize("columns", ["label", ["label", "other"]])
def test_no_dict_or_mixed_list_becomes_a_class(cell, columns):
    df = pd.DataFrame({"text": list("abcd"), "label": ["x", "y", "x", cell], "other": list("uvuv")})
    df.to_json("a.jsonl", orient="records", lines=True)
    for source in (df, Path("a.jsonl")):
        with pytest.raises(ValueError, match="is a dict.* of column 'label'"):
            rows_of(source, label_col=columns)


def test_a_hash_that_could_mean_either_is_refused():
    df = pd.DataFrame({"text": list("abc"), "label": ["a#b", "b#c", "a#c"]})
    with pytest.raises(ValueError, match="label_delim='#'"):
        rows_of(df)
    assert list(rows_of(df, label_delim="#").vocab) == ["a", "b", "c"]
    assert list(rows_of(df.assign(label=["C#", "F#", "C"])).vocab) == ["C", "C#", "F#"]


@pytest.mark.parametrize(
    "in_cell, between_rows, is_converted", [("\r\n", "\n", 0), ("\r\n", "\r\n", 0), ("\n", "\n", 1)]
)
def test_offsets_into_a_cell_with_windows_line_ends_are_refused(arch, in_cell, between_rows, is_converted):
    with Path("a.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator=between_rows, quoting=csv.QUOTE_ALL)
        writer.writerow(["text", "label", "why"])
        for label in ("red", "green"):
            text = in_cell.join(["w10"] * 6 + [f"w1 {label} w2"])
            writer.writerow([text, label, json.dumps({label: [[text.index(label), text.index(" w2")]]})])
    if is_converted:
        Path("a.csv").write_bytes(Path("a.csv").read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(ValueError, match="Windows line ends.*Give quotations"):
        ChunkedTextDataLoaders.from_csv("a.csv", arch=arch, evidence_col="why", valid_pct=0)


def test_excel_keeps_its_zeros_and_its_odd_styles():
    padded = read_table(Table(SAMPLES / "padded-numbers.xlsx", ["file", "label"]))
    assert padded.file.iloc[0] == "00001" and set(padded.label) == {"0110", "0220"}
    assert len(read_table(Table(SAMPLES / "empty-fill.xlsx", [0]))) > 1


def test_a_long_id_is_written_whole(arch):
    make_quick_learner(arch).save_pretrained("model")
    make_df()[:1].assign(id=1790000000000000123).to_parquet("new.parquet")
    longdoc("predict", "model", "new.parquet", "--out", "a.xlsx")
    assert {sheet["A2"].value for sheet in load_workbook("a.xlsx") if sheet.title != "Questions"} == {
        "1790000000000000123"
    }
