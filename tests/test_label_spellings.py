"""Labels as people type them, and flags that nobody has filled in."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.metrics import F1ScoreMulti, RocAucMulti, accuracy_multi
from helpers import CUES, make_df, make_dls, make_quick_learner, words
from sklearn.metrics import f1_score
from targets import noisy_df
from torch.nn import functional as F

from longdoc_fastai import (
    CategoryBlock,
    ChunkedTextBlock,
    ChunkedTextDataLoaders,
    ColReader,
    DataBlock,
    LongDocClassifier,
    MicroF1,
    load_longdoc,
    longdoc_learner,
)


def loaders(arch, way, df, **options):
    if way == "table":
        return make_dls(arch, df, **options)
    df.to_csv("a.csv") if way == "csv" else df.to_excel("a.xlsx")
    return ChunkedTextDataLoaders.from_csv(f"a.{way}", arch=arch, chunk_len=16, bs=4, **options)


WAYS = ["table", "csv", "xlsx"]
TYPED = ["Yes", "yes ", "YES", "Yes", "Not  said", "not said"] * 3


@pytest.mark.parametrize("way", WAYS)
def test_case_and_spaces_make_no_new_class(arch, way):
    df = make_df().assign(label=TYPED, other=TYPED[::-1])
    for options in ({}, {"label_delim": ";"}):
        assert list(loaders(arch, way, df, **options).vocab) == ["Yes", "not said"]
    learn = longdoc_learner(loaders(arch, way, df, label_col=["label", "other"], absent="NOT SAID"))
    assert learn.target.choices == [["Yes", "not said"]] * 2 and learn.target.absent_outputs == (1, 3)
    learn.save_pretrained("model")
    assert (
        load_longdoc("model")
        .evaluate(df.assign(text=[words(20, seed) for seed in range(18)]))
        .per_label.support.tolist()
        == [12, 6] * 2
    )


def test_a_vocab_keeps_labels_apart_and_doubtful_ones_are_refused(arch):
    df = make_df().assign(label=["US", "us", "lease", "lease.", "A+", "A-"] * 3)
    assert len(make_dls(arch, df, vocab=df.label.unique()).vocab) == 6
    block = DataBlock((ChunkedTextBlock(arch), CategoryBlock), get_x=ColReader("text"), get_y=ColReader("label"))
    for make in (lambda: make_dls(arch, df), lambda: longdoc_learner(block.dataloaders(pd.concat([df] * 3)))):
        with pytest.raises(ValueError, match="look alike.*'lease' and 'lease.'") as error:
            make()
        assert "A+" not in str(error.value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "cells, vocab",
    [
        (["[lease, audit]", "[loan, audit]"], ["audit", "lease", "loan"]),
        (["[lease, audit]", "loan", "lease"], ["audit", "lease", "loan"]),
        (["[1, 3]", "[1, 2]"], [1, 2, 3]),
        (["[18, 25]", "[25, 40]"], ["[18, 25]", "[25, 40]"]),
    ],
)
def test_a_list_in_brackets_is_no_class(arch, way, cells, vocab):
    assert list(loaders(arch, way, make_df().assign(label=(cells * 9)[:18])).vocab) == vocab


@pytest.mark.parametrize("way", WAYS)
def test_a_blank_is_unknown_beside_noes_and_a_no_without_them(arch, way):
    df = make_df().assign(a=["Yes", "No", None] * 6, b=["x", None, None] * 6)
    dls = loaders(arch, way, df, label_col=["a", "b"])
    expected = [[1, 1], [0, 0], [-1, 0]]
    assert [y.tolist() for _, y in dls.train_ds][:3] == expected
    assert [y.tolist() for _, y in dls.test_dl(df, with_labels=True).dataset][:3] == expected


def half_filled(n):
    df = noisy_df(n)
    return df.assign(red=df.red.map({1: "Yes", 0: "No"}).where(df.index % 3 == 0))


def test_unknown_flags_count_in_no_loss_and_no_metric(arch):
    df = half_filled(90)
    learn = make_quick_learner(
        arch, df, {"label_col": CUES, "bs": 30}, metrics=[MicroF1(), F1ScoreMulti(), accuracy_multi]
    )
    learn.fit(1, 1e-2)
    scores, y = (one.as_subclass(torch.Tensor) for one in learn.get_preds(act=lambda scores: scores))
    known, given = y >= 0, scores.sigmoid() > learn.threshold
    micro = f1_score(y[known], given[known])
    macro = np.mean([f1_score(y[known[:, i], i], given[known[:, i], i]) for i in range(3)])
    loss = F.binary_cross_entropy_with_logits(scores[known], y[known], reduction="sum") / y.numel()
    assert list(learn.validate()) == pytest.approx(
        [float(loss), micro, macro, float((given == y)[known].float().mean())], abs=1e-5
    )
    learn.threshold = learn.threshold  # a fitted one is fitted again by folds
    assert (~known).sum() == 20 and learn.evaluate(df[60:]).summary[:2].tolist() == pytest.approx([micro, macro])
    learn.metrics = [RocAucMulti()]
    with pytest.raises(ValueError, match="roc_auc_score cannot leave out"):
        learn.fit(1)


def test_a_half_filled_column_is_learnt_from_what_is_filled(arch):
    df = half_filled(240).assign(is_valid=lambda df: df.index >= 180)
    learn = make_quick_learner(arch, df, {"label_col": CUES, "bs": 30})
    learn.fine_tune(0)
    assert learn.evaluate(noisy_df(200, seed=1)).per_label.recall["red"] > 0.8


def test_a_model_remembers_that_its_blanks_are_unknown(arch):
    df = half_filled(90)
    learn = make_quick_learner(arch, df, {"label_col": CUES, "bs": 30})
    learn.save_pretrained("model")
    for one in (learn, load_longdoc("model")):
        evaluation = one.evaluate(df[60:].assign(red=None))
        assert (evaluation.true[:, 0] == -1).all() and (evaluation.true[:, 1:] >= 0).all()


def test_the_estimator_refuses_two_spellings_of_a_class(arch):
    with pytest.raises(ValueError, match="differ only in letter case"):
        LongDocClassifier(arch).fit(make_df().text[:4], ["Yes", "no", "yes", "no"])
