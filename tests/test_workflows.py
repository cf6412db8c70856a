"""What the command line can do, Python does through the same functions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_df, make_dls, make_quick_learner, quiet
from targets import noisy_df
from test_cli import longdoc

from longdoc_fastai import continue_longdoc, evaluate_folds, load_learner, load_longdoc, longdoc_learner


def trained_texts(learn):
    return set(learn.dls.train_ds.items.text)


def test_each_way_of_going_on_keeps_the_split_of_a_table_that_has_grown(arch):
    df = noisy_df(41).drop(columns="is_valid", errors="ignore")
    first = make_quick_learner(arch, df[:40], {"valid_col": None, "seed": 3})
    first.save_pretrained("model")
    for later in (
        load_longdoc("model", df),
        continue_longdoc("model", df),
        continue_longdoc("model", df.assign(label=df.label + "2"), new_labels=True),
    ):
        assert trained_texts(first) <= trained_texts(later) <= trained_texts(first) | {df.text.iloc[40]}


def test_going_on_with_labels_in_capitals_keeps_the_head(arch):
    df = noisy_df(40)
    first = make_quick_learner(arch, df)
    first.save_pretrained("model")
    df.assign(label=df.label.str.upper()).to_csv("upper.csv")
    pd.testing.assert_frame_equal(
        continue_longdoc("model", "upper.csv").predict_df(df), first.predict_df(df), atol=1e-5
    )


def test_a_model_that_has_lost_its_record_in_an_export_says_so(arch):
    df = noisy_df(40).drop(columns="is_valid", errors="ignore")
    make_quick_learner(arch, df, {"valid_col": None}).export()
    load_learner("export.pkl").save_pretrained("model")
    with pytest.warns(UserWarning, match="no record of its documents"):
        load_longdoc("model", df)


def test_folds_score_each_row_once_by_a_model_that_has_not_met_it(arch):
    df, learners = noisy_df(40), []

    def fit(learn, fold):
        learners.append(learn)
        quiet(learn).fit(1)

    evaluation = evaluate_folds(make_dls(arch, df), 2, fit=fit)
    assert sorted(evaluation.documents) == list(df.index)
    for row, outputs in zip(evaluation.documents, evaluation.outputs, strict=True):
        (learn,) = (one for one in learners if all(row not in dl.items.index for dl in one.dls))
        np.testing.assert_allclose(outputs, learn.predict(df.text[row])[2], atol=1e-5)


def test_class_weights_are_scikit_learns(arch):
    from sklearn.utils import compute_class_weight

    dls = make_dls(arch, noisy_df(41))
    expected = compute_class_weight("balanced", classes=np.array(dls.vocab), y=dls.train_ds.items.label.tolist())
    np.testing.assert_allclose(longdoc_learner(dls, class_weights=True).loss_func.func.weight, expected, rtol=1e-6)


def test_the_held_out_heads_train_with_the_users_decay_and_class_weights(arch):
    def held_out(**options):
        (learn := make_quick_learner(arch, noisy_df(40), {"bs": 20}, words=False, **options)).fine_tune(0)
        return learn.current_record().training.outputs[:, 0]

    usual, weighted = held_out(), held_out(loss_func=torch.nn.CrossEntropyLoss(torch.tensor([9.0, 1.0, 1.0])))
    assert np.array_equal(usual, held_out()) and held_out(wd=20.0).std() < usual.std() / 2
    assert weighted.mean() > usual.mean() + 0.1


def test_train_does_not_replace_a_model_of_other_documents_with_the_same_labels(arch):
    for seed in (0, 1):
        noisy_df(70, seed=seed).to_csv(f"{seed}.csv")
    options = "--out", "model", "--arch", arch, "--epochs", "0", "--freeze-epochs", "1", "--no-words"
    longdoc("train", "0.csv", *options)
    assert "none of these documents" in longdoc("train", "1.csv", *options, fails=True).stderr
    longdoc("train", "0.csv", *options)


def test_going_on_with_a_named_column_keeps_the_absent_answer(arch):
    df = noisy_df(80)
    make_quick_learner(arch, df, {"absent": "red"}).save_pretrained("model")
    assert continue_longdoc("model", df, label_col="label", valid_col="is_valid").target.absent == "red"


def test_rows_that_are_split_anew_keep_what_their_blanks_mean(arch):
    df = noisy_df(80)
    df = df.assign(red=df.red.map({1: "x"}), blue=df.blue.where(df.index % 2 == 0))
    dls, found = make_dls(arch, df, label_col=["red", "blue"]), []
    evaluate_folds(dls, 2, fit=lambda learn, fold: found.append(learn.target.with_noes))
    assert found == [("blue",)] * 2


def test_marks_go_into_a_pickle_of_the_loaders_and_not_into_an_export(arch):
    df = noisy_df(80)
    learn = make_quick_learner(arch, df.assign(why=[{label: "w1"} for label in df.label]), {"evidence_col": "why"})
    assert pickle.loads(pickle.dumps(learn.dls)).corpus.train.marks == learn.dls.corpus.train.marks != []
    learn.export()
    assert not load_learner("export.pkl").dls.corpus.train.marks and learn.dls.corpus.train.marks


def test_any_option_of_a_learner_reaches_it_when_going_on(arch):
    make_quick_learner(arch).save_pretrained("model")
    learn = continue_longdoc("model", make_df(), lr=0.125, moms=(0.5, 0.5, 0.5), bs=3)
    assert (learn.lr, learn.moms, learn.dls.bs) == (0.125, (0.5, 0.5, 0.5), 3)
