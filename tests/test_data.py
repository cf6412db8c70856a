"""From a DataFrame to batches: what must work, and what must be refused before training."""

import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_BERT, make_df, make_dls, make_learner, words

from longdoc_fastai import (
    CategoryBlock,
    ChunkedTextBlock,
    ColReader,
    ColSplitter,
    DataBlock,
    MultiCategoryBlock,
    RegressionBlock,
    Sections,
    longdoc_learner,
)
from longdoc_fastai.text.tokens import DocumentTokenizer


def changed(column, row, value, df=None):
    df = (make_df() if df is None else df).astype({column: object})
    df.at[row, column] = value
    return df


def test_each_document_is_tokenized_once(arch, monkeypatch):
    seen, encode = [], DocumentTokenizer.encode
    monkeypatch.setattr(DocumentTokenizer, "encode", lambda self, t, **kw: seen.append(t) or encode(self, t, **kw))
    learn = make_learner(arch)
    learn.fit(2)
    learn.get_preds(dl=learn.dls.test_dl(["red blue red"]))
    assert sorted(seen) == sorted({*make_df().text, "red blue red"})
    assert {document.ids.dtype for document in learn.dls.train.documents} == {np.dtype("uint16")}


def test_predicted_documents_are_not_kept(arch):
    learn = make_learner(arch)
    known = learn.dls.train_ds.chunk_text._known
    before = len(known)
    learn.predict_df([words(20, seed) for seed in range(5)])
    assert len(known) == before


def test_show_batch_has_the_text_and_its_counts(arch, capsys):
    df = pd.DataFrame({"text": [words(31), "red"], "label": ["long", "short"], "is_valid": False})
    make_dls(arch, df, overlap=4, shuffle=False).show_batch(trunc_at=30)
    header, long, short = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["text", "n_tokens", "n_chunks", "target"]
    assert long[1:6] == words(31).split()[:5] and long[-4].endswith("…") and long[-3:] == ["31", "3", "long"]
    assert short == ["1", "red", "1", "1", "short"]


def test_odd_texts_train_and_predict():
    texts = ["", " \n", "\u200b", "a [SEP] b [PAD]", "😀 ok", "nul \0 here", "lone \ud83d half", Sections(["a", ""])]
    df = pd.DataFrame({"text": pd.Series(texts, dtype=object), "label": ["a", "b"] * 4, "is_valid": [0] * 7 + [1]})
    learn = make_learner(TINY_BERT, df)
    learn.fit(1)
    table = learn.predict_df(texts)
    assert table.error[:3].notna().all() and table.p_a[3:].between(0, 1).all() and table.n_tokens[3] == 8
    assert [learn.predict(text)[0] for text in texts[3:]] == table.prediction[3:].tolist()


def test_fewer_rows_than_bs_still_train(arch):
    learn = make_learner(arch, make_df(3, 1), {"bs": 64})
    learn.fit(1)
    assert len(learn.recorder.losses) == 1


def test_no_batch_is_refused(arch):
    with pytest.raises(ValueError, match="no training batch.*drop_last=False"):
        make_learner(arch, make_df(3, 1), {"bs": 64, "drop_last": True}).fit(1)


def test_no_validation_rows(arch):
    learn = make_learner(arch, data={"valid_col": None, "valid_pct": 0})
    learn.fit(1)
    assert len(learn.dls.train_ds) == 18 and learn.predict("red")[0] in ("red", "green")


@pytest.mark.parametrize(
    "index",
    [range(18, 0, -1), [7] * 18, list("abcdefghijklmnopqr"), pd.MultiIndex.from_product([range(9), ["x", "y"]])],
    ids=["reversed", "repeated", "letters", "levels"],
)
def test_any_index_and_the_table_is_unchanged(arch, index):
    df = make_df().set_axis(index)
    before = df.copy(deep=True)
    found, expected = make_learner(arch, df).get_preds(), make_learner(arch).get_preds()
    assert all(map(torch.equal, found, expected))
    pd.testing.assert_frame_equal(df, before)


@pytest.mark.parametrize("labels", [(10, 3), (True, False), (2.0, 1.0)])
def test_labels_that_are_no_strings(arch, labels):
    learn = make_learner(arch, make_df().assign(label=list(labels) * 9))
    learn.fit(1)
    assert list(learn.dls.vocab) == sorted(labels)
    assert learn.get_preds()[1].tolist() == [1, 0] * 3
    assert learn.predict_df("red").prediction[0] in labels


@pytest.mark.parametrize(
    "train, valid", [(False, True), (0, 1), (0.0, 1.0), ("False", "True"), ("no", "yes"), ("train", " Valid")]
)
def test_valid_col(arch, train, valid):
    dls = make_dls(arch, make_df().assign(is_valid=[train] * 12 + [valid] * 6))
    assert dls.valid_ds.items.index.tolist() == list(range(12, 18)) and len(dls.train_ds) == 12


def test_columns_by_position_or_by_a_number_as_name(arch):
    expected = make_dls(arch).valid.one_batch()[0]
    assert torch.equal(make_dls(arch, text_col=0, label_col=1, valid_col=2).valid.one_batch()[0], expected)
    numbered = make_df().set_axis([2, 0, 1], axis=1)
    assert torch.equal(make_dls(arch, numbered, text_col=2, label_col=0, valid_col=1).valid.one_batch()[0], expected)


def test_a_vocab_keeps_its_order(arch):
    dls = make_dls(arch, vocab=["red", "unseen", "green"])
    assert list(dls.vocab) == ["red", "unseen", "green"] and dls.valid.one_batch()[1].tolist() == [0, 2, 0, 2]


YEARS = make_df().assign(label=np.arange(18.0))
REFUSED = {
    "column": (make_df().rename(columns={"text": "Text"}), {}, "no column 'text'.*text_col.*Did you mean 'Text'"),
    "label column": (make_df(), {"label_col": "kind"}, "no column 'kind'.*label_col"),
    "valid column": (make_df(), {"valid_col": "split"}, "no column 'split'.*valid_col"),
    "text": (changed("text", 5, None), {}, "text is missing in row 5 of column 'text'.*Drop"),
    "no text": (changed("text", 5, 7), {}, "Expected a text in row 5 of column 'text'.*int"),
    "label": (changed("label", 14, np.nan), {}, "label is missing in row 14 of column 'label'.*drop"),
    "blank label": (changed("label", 2, " "), {}, "label is missing in row 2"),
    "mixed labels": (changed("label", 2, 1), {}, "mix texts and numbers"),
    "validation label": (changed("label", 13, "blue"), {}, "only in the validation set, in row 13.*'blue'.*drop those"),
    "one class": (make_df().assign(label="red"), {}, "column 'label' hold a single class, 'red'.*Add"),
    "all validation": (make_df().assign(is_valid=True), {}, "no training rows: column 'is_valid'"),
    "empty": (make_df().iloc[:0], {}, "no training rows"),
    "valid_pct": (make_df(), {"valid_col": None, "valid_pct": 1}, "valid_pct"),
    "valid word": (changed("is_valid", 3, "maybe"), {}, "row 3 of column 'is_valid': 'maybe'.*Use"),
    "chunk_len": (make_df(), {"chunk_len": 513}, "beyond the 512 tokens.*chunk_len=512"),
    "no room": (make_df(), {"chunk_len": 2}, "chunk_len must be .* at least 3"),
    "overlap": (make_df(), {"overlap": 14}, "overlap=14 leaves no progress.*below 14"),
    "option": (make_df(), {"chunklen": 16}, "no option 'chunklen'. Did you mean 'chunk_len'"),
    "boundary": (make_df(), {"boundary": "sentences"}, "Did you mean 'sentence'"),
    "keep": (make_df(), {"max_chunks": 2, "keep": "first"}, "Unknown keep 'first'"),
    "bs": (make_df(), {"bs": 0}, "bs must be"),
    "fractions": (YEARS.assign(label=YEARS.label / 4), {}, "RegressionBlock"),
    "NaN target": (changed("label", 4, np.nan, YEARS), {"y_block": RegressionBlock}, "no number in row 4"),
    "word target": (changed("label", 0, "n/a", YEARS), {"y_block": RegressionBlock()}, "no number in row 0.*'n/a'"),
    "flag": (make_df().assign(a=1, b=[2] + [0] * 17), {"label_col": ["a", "b"]}, "neither 0 nor 1 in row 0"),
    "vocab": (make_df().assign(a=1, b=0), {"label_col": ["a", "b"], "vocab": ["a"]}, "1 labels for 2 label columns"),
    "no labels": (make_df().assign(label=""), {"label_delim": ";"}, "No training row.*has a label"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_data_is_refused(arch, case):
    df, options, message = REFUSED[case]
    with pytest.raises((ValueError, TypeError), match=message):
        make_dls(arch, df, **options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"token_budget": 15}, "token_budget=15 is below one chunk of 16.*Raise"),
        ({"pool": "atention"}, "Unknown pool 'atention'.*Did you mean 'attention'"),
        ({"chunk_pool": "median"}, "Unknown chunk_pool"),
        ({"backprop_frac": 0}, "backprop_frac must be above 0"),
        ({"n_out": 1}, "targets need 2 outputs"),
        ({"config": {"max_position_embeddings": 8}}, r"position_embeddings.weight \[8, 32\].*\[512, 32\]"),
        ({"metric": None}, "no option 'metric'. Did you mean 'metrics'"),
        ({"config": {"dropuot": 0}}, "no option 'dropuot'"),
    ],
)
def test_bad_learner_options_are_refused(arch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        longdoc_learner(make_dls(arch), **options)


def test_an_arch_that_cannot_be_found_or_lacks_its_tokenizer(arch, tmp_path):
    with pytest.raises(ValueError, match="'./no/such/folder' cannot be found.*hub.*folder"):
        ChunkedTextBlock("./no/such/folder")
    bare = shutil.copytree(arch, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(ValueError, match="save the tokenizer there too"):
        ChunkedTextBlock(bare)


@pytest.mark.parametrize(
    "df, y_block, get_y, message",
    [
        (changed("text", 13, None), CategoryBlock, ColReader("label"), "text is missing in row 13 of column 'text'"),
        (changed("label", 13, "blue"), CategoryBlock, ColReader("label"), "only in the validation set, in row 13"),
        (changed("label", 3, np.nan), CategoryBlock, ColReader("label"), "label is missing in row 3"),
        (make_df().astype({"is_valid": str}), CategoryBlock, ColReader("label"), "no training rows.*ColSplitter"),
        (make_df(), MultiCategoryBlock, ColReader("label"), "labels are no list"),
        (changed("label", 3, "red; green"), MultiCategoryBlock, ColReader("label", label_delim=";"), "spaces around"),
        (changed("label", 3, np.nan, YEARS), RegressionBlock, ColReader("label"), "no number in row 3"),
    ],
)
def test_bad_data_in_a_datablock_is_refused_before_training(arch, df, y_block, get_y, message):
    block = DataBlock((ChunkedTextBlock(arch), y_block), get_x=ColReader("text"), get_y=get_y, splitter=ColSplitter())
    with pytest.raises(ValueError, match=message):
        longdoc_learner(block.dataloaders(df))


def test_dropped_text_is_reported_once_for_each_set(arch):
    df = pd.DataFrame({"text": [words(42), words(14), words(44)], "label": list("aba"), "is_valid": [0, 0, 1]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn = make_learner(arch, df, {"max_chunks": 2})
        learn.fit(2)
        learn.get_preds(dl=learn.dls.test_dl([words(56, seed=1)]))
        learn.predict_df([words(35), "red"])
        learn.predict_df("red")
    assert [str(w.message).split("from ")[1] for w in caught if "max_chunks" in str(w.message)] == [
        "2 of 3 documents: 30.0% of all tokens (30 of 100).",
        "1 of 1 documents: 50.0% of all tokens (28 of 56).",
        "1 of 2 documents: 19.4% of all tokens (7 of 36).",
    ]


@pytest.mark.filterwarnings("ignore:max_chunks")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_random_chunks_change_each_epoch_but_not_in_validation(arch, num_workers):
    df = make_df(4, 4).assign(text=[words(400, seed) for seed in range(8)])
    dls = make_dls(arch, df, max_chunks=3, keep="random", shuffle=False, num_workers=num_workers)
    [(first, _)], [(second, _)] = dls.train, dls.train
    assert first.shape[1] == 3 and not torch.equal(first, second)
    [(first, _)], [(second, _)] = dls.valid, dls.valid
    assert torch.equal(first, second)
