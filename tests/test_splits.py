"""Which rows are for validation, and one row out for each row in."""

import csv
import warnings
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from fastai.data.transforms import RandomSplitter
from helpers import make_df, make_dls, make_learner, words

from longdoc_fastai import ChunkedTextDataLoaders, RegressionBlock, load_longdoc
from longdoc_fastai.cli.app import main

DF = pd.DataFrame({"text": [words(9, seed) for seed in range(40)], "label": ["red", "red", "red", "green"] * 10})


def valid_texts(dls):
    return sorted(dls.valid.items.text)


def test_is_valid_is_used_unless_a_random_split_is_asked_for_and_every_way_in_splits_alike(arch):
    df = DF.assign(is_valid=DF.index < 4)
    df.to_csv("a.csv")
    expected = sorted(DF.text[:4])
    assert valid_texts(make_dls(arch, df, valid_col=None, seed=0)) == expected
    assert valid_texts(ChunkedTextDataLoaders.from_csv("a.csv", arch=arch, seed=0)) == expected
    CliRunner().invoke(main, ["train", "a.csv", "--out", "model", "--arch", arch, "--epochs", "0"])
    assert valid_texts(load_longdoc("model", DF).dls) == expected
    assert len(valid_texts(make_dls(arch, df, valid_col=None, valid_pct=0.2, seed=0))) == 8


def test_copies_stay_on_one_side_of_a_random_split(arch):
    dls = make_dls(arch, pd.concat([DF] * 4), valid_col=None, seed=0)
    assert len(dls.valid_ds) == 32 and set(dls.valid.items.text).isdisjoint(dls.train.items.text)


def test_a_loaded_model_gets_the_split_that_it_had_and_never_validates_on_a_trained_row(arch):
    learn = make_learner(arch, DF, {"valid_col": None})
    learn.save_pretrained("first")
    load_longdoc("first").save_pretrained("model")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*too good")
        assert valid_texts(load_longdoc("model", DF[::-1]).dls) == valid_texts(learn.dls)
        load_longdoc("model", learn.dls)
    grown = pd.concat([DF, pd.DataFrame({"text": ["w1 w1"], "label": ["red"]})])
    assert set(valid_texts(load_longdoc("model", grown).dls)) - {"w1 w1"} == set(valid_texts(learn.dls))
    assert set(valid_texts(load_longdoc("model", DF, valid_pct=0.5).dls)) <= set(valid_texts(learn.dls))
    assert not valid_texts(load_longdoc("model", DF, valid_pct=0).dls)
    for data in (DF.assign(is_valid=DF.index < 20), make_dls(arch, grown[1:], valid_col=None, valid_pct=0.5, seed=0)):
        with pytest.raises(ValueError, match=r"trained on \d+ of these 20 validation rows"):
            load_longdoc("model", data)
    learn.save_pretrained("model", with_validation=False)
    with pytest.warns(UserWarning, match="no record of its documents"):
        load_longdoc("model", DF[1:])


@pytest.mark.parametrize("options", [{}, {"label_delim": ";"}])
def test_a_class_with_one_row_stays_in_training_and_other_splits_stay_fastais(arch, options):
    df, n_moved = DF.assign(label=["blue", *DF.label[1:]]), 0
    for seed in range(12):
        drawn = list(RandomSplitter(0.2, seed)(df)[1])
        dls = make_dls(arch, df, valid_col=None, seed=seed, **options)
        assert dls.valid.items.index.tolist() == [row for row in drawn if row != 0] and len(dls.vocab) == 3
        n_moved += 0 in drawn
    assert 0 < n_moved < 12


def test_a_validation_set_that_rare_labels_have_emptied_is_named(arch):
    with pytest.warns(UserWarning, match="Only 0 of the 8 rows"):
        make_dls(arch, DF.assign(label=[["a", f"t{i}"] for i in range(40)]), valid_col=None, seed=0)


def test_stratify(arch):
    for seed in range(5):
        rows = make_dls(arch, DF, valid_col=None, seed=seed, stratify=True).valid.items
        assert rows.label.value_counts().to_dict() == {"red": 6, "green": 2}
    numbers = make_dls(arch, DF.assign(label=range(40)), valid_col=None, stratify=True, y_block=RegressionBlock)
    assert sorted(numbers.valid.items.label // 5) == list(range(8))
    with pytest.raises(ValueError, match="stratify is for a random split"):
        make_dls(arch, stratify=True)


def test_a_text_on_both_sides_is_counted(arch):
    df = pd.concat([DF.assign(is_valid=False), DF[:3].assign(is_valid=True), make_df(0, 2)])
    with pytest.warns(UserWarning, match="3 of 5 validation texts are in the training set too"):
        make_dls(arch, df)


def test_a_vocab_is_obeyed_or_refused_when_loading(arch):
    make_learner(arch).save_pretrained("model")
    assert load_longdoc("model", vocab=["green", "red"]).target.labels == ["green", "red"]
    with pytest.raises(ValueError, match="but the model has"):
        load_longdoc("model", make_df(), vocab=["red", "green"])


@pytest.mark.parametrize(
    "name, content, n_tokens",
    [
        ("a.csv", "text\nred\n\ngreen blue\n\n\n", [1, 0, 2]),
        ("a.csv", 'text\n\nred\n""\n', [0, 1, 0]),
        ("a.csv", "text,label\nred,a\n\n,b\n", [1, 0]),
        ("a.xlsx", None, [1, 0, 2]),
        ("a.json", '[{"text": "red"},\n {"text": null}]', [1, 0]),
        ("a.txt", "Text\tlabel\nred\ta\ngreen blue\tb\n", [1, 2]),
        ("a.csv", "text\r\r\nred\r\r\ngreen blue\r\r\n", [1, 2]),
        ("a.txt", "A title\ntext,label\nred,a\ngreen blue,b\n", [1, 2]),
        ("a.txt", "Text\nred\nblue\n", [3]),
        ("a.txt", "red, green\nblue, text\n", [6]),
    ],
)
def test_predict_gives_a_row_for_each_document(arch, name, content, n_tokens):
    make_learner(arch).save_pretrained("model")
    if content is None:
        pd.DataFrame({"text": ["red", None, "green blue"]}).to_excel(name, index=False)
    else:
        Path(name).write_text(content)
    rows = csv.DictReader(CliRunner().invoke(main, ["predict", "model", name]).stdout.splitlines())
    assert [0 if "is empty" in row["error"] else int(row["n_tokens"]) for row in rows] == n_tokens
