"""What a model says of itself comes from parts that never saw the row."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_quick_learner, words
from processes import run_ranks
from scipy.stats import binom
from targets import noisy_df
from test_cli import longdoc
from test_groups import edited

from longdoc_fastai import Predictor, ResumeCallback, continue_longdoc, load_longdoc
from longdoc_fastai.corpus.kinds import OneLabel
from longdoc_fastai.reports.evaluation import Scores

ALL_ROWS = {"valid_col": None, "valid_pct": 0, "bs": 32}


def random_labels(n, copies=1, n_edits=0):
    rng = random.Random(0)
    labels = [rng.choice(["red", "green"]) for _ in range(n)]
    rows = [(edited(words(50, i), n_edits, copy), label) for copy in range(copies) for i, label in enumerate(labels)]
    return pd.DataFrame(rows, columns=["text", "label"])


def frozen(arch, df, **data):
    learn = make_quick_learner(arch, df, ALL_ROWS | data)
    learn.fine_tune(0)
    return learn


@pytest.mark.sweep
@pytest.mark.parametrize("n_edits", [0, 1])
def test_random_labels_on_copies_are_no_better_than_guessing(arch, n_edits):
    df = random_labels(30, copies=4, n_edits=n_edits)
    learn = frozen(arch, df)
    evaluation = learn.evaluate()
    assert evaluation.summary.accuracy < 0.68 and "no better than guessing" in evaluation.verdict
    assert "120 documents are in 30 group(s)" in " ".join(evaluation.notes)
    if n_edits:
        assert frozen(arch, df, group_col=False).evaluate().summary.accuracy > 0.9


def test_the_training_table_gets_its_held_out_scores(arch):
    (df := random_labels(60)).to_csv("a.csv")
    said = longdoc("train", "a.csv", "--out", "model", "--arch", arch, "--epochs", 0, "--bs", 32).stderr
    learn = load_longdoc("model")
    evaluation = learn.evaluate("a.csv")
    assert len(learn.history.training_keys) == len(evaluation.documents) == 60 and evaluation.summary.accuracy < 0.68
    assert evaluation.verdict in " ".join(said.split()) and evaluation.verdict in Path("model/report.html").read_text()
    again = continue_longdoc("model", df, bs=32)
    again.fine_tune(0)
    assert len(again.evaluate().documents) == 60 and again.evaluate().summary.accuracy < 0.68


@pytest.mark.slow
def test_a_trained_encoder_on_few_rows_is_reported_by_real_folds(arch):
    noisy_df(24)[["text", "label"]].to_csv("a.csv")
    longdoc("train", "a.csv", "--out", "frozen", "--arch", arch, "--epochs", 0, "--bs", 24)
    options = ["--epochs", 1, "--freeze-epochs", 1]
    said = longdoc("train", "a.csv", "--out", "model", "--from", "frozen", *options).stderr
    assert "none is left for a report" in longdoc("train", "a.csv", "--out", "next", "--from", "model", *options).stderr
    learn = load_longdoc("model")
    assert "Fold 5 of 5" in said and "generator" not in said and len(learn.history.training_keys) == 24
    assert learn.evaluate("a.csv").verdict in " ".join(said.split()) and "On 24 documents" in said


@pytest.mark.sweep
@pytest.mark.parametrize("freeze_epochs", [None, 1])
def test_a_validation_rows_label_has_no_say_in_its_score(arch, freeze_epochs):
    df, outputs = noisy_df(100).drop(columns="label"), []
    flags = pd.DataFrame(np.random.default_rng(0).random((100, 12)) < 0.4).add_prefix("q").astype(int)
    for flip in (False, True):
        flags.loc[70] = flags.loc[70] ^ int(flip)
        learn = make_quick_learner(arch, df.join(flags), {"label_col": list(flags), "bs": 32})
        learn.fine_tune(0, freeze_epochs=freeze_epochs)
        outputs.append(learn.evaluate().rows)
    same = (outputs[0].outputs == outputs[1].outputs).all(axis=1)
    if freeze_epochs is None:  # the trials decide all, so these are the model's own answers
        assert same.all() and np.allclose(outputs[1].outputs, learn.get_preds()[0], atol=1e-5)
    else:
        assert same[10] and not same.all() and outputs[0].thresholds[10] == outputs[1].thresholds[10]
        assert not np.allclose(outputs[1].outputs, learn.get_preds()[0], atol=1e-3)
        in_sample = Scores(learn.target, learn.get_preds(with_decoded=True)[2].numpy(), outputs[1].targets)
        assert learn.evaluate().summary.micro_f1 < in_sample.summary().micro_f1


def test_blank_rows_are_left_out_and_too_few_rows_are_called_so(arch, capsys):
    df = noisy_df(61).drop(columns="is_valid").assign(shade="dark")
    df.loc[15:, ["label", "shade"]] = None
    learn = frozen(arch, df, label_col=["label", "shade"], valid_pct=0.2, seed=0)
    assert "46 of the 61 rows have no label" in capsys.readouterr().out and len(learn.dls.valid_ds) == 3
    few, whole = learn.evaluate(), learn.evaluate(df)
    assert (
        "too few" in few.verdict and few.comparison.low.isna().all() and "accuracy" not in repr(few) + few._repr_html_()
    )
    assert sorted(whole.documents) == list(range(15)) and whole.overview.remark["shade"] == "always answers 'dark'"


@pytest.mark.parametrize("n_rows, share", [(10, 0.5), (12, 0.95), (20, 0.8), (60, 0.9)])
def test_the_interval_holds_the_true_score_though_each_row_has_copies(n_rows, share):
    target, chance = OneLabel(2, ["a", "b"]), 0
    for n_right in range(n_rows + 1):
        right, groups = (np.arange(n_rows) < n_right).astype(int).repeat(3)[:, None], np.arange(n_rows).repeat(3)
        ends = Scores(target, right, np.ones_like(right), groups).intervals().loc["accuracy"]
        chance += binom.pmf(n_right, n_rows, share) * (ends.low <= share <= ends.high)
    assert 0.94 <= chance < 0.999


def planted():
    df = noisy_df(80).rename(index="doc{}".format)
    df = df.assign(label=np.where(df.text.str.contains("red"), "red", "other"))
    wrong = ["doc3", "doc20", "doc41", "doc70"]
    df.loc[wrong, "label"] = df.label[wrong].map({"red": "other", "other": "red"})
    return df, wrong


@pytest.mark.sweep
@pytest.mark.parametrize("fit", [lambda learn: learn.fine_tune(0), lambda learn: learn.fine_tune(1)], ids="01")
def test_planted_labels_are_the_most_doubtful(arch, fit):
    df, wrong = planted()
    fit(learn := make_quick_learner(arch, df, {"bs": 32}))
    doubtful = learn.doubtful_labels()
    assert doubtful.index[:4].isin(wrong).sum() >= 3 and (doubtful.label == df.label[doubtful.index]).all()
    learn.save_pretrained("model")
    df.to_csv("a.csv")
    longdoc("evaluate", "model", "a.csv", "--doubtful", "doubts.xlsx")
    sheet = pd.read_excel("doubts.xlsx")
    assert sheet.confidence.tolist() == pytest.approx(doubtful.confidence.tolist(), abs=1e-4)


def test_after_a_plain_fit_the_words_dispute_the_training_labels(arch):
    df, wrong = planted()
    learn = make_quick_learner(arch, df.assign(is_valid=False))
    learn.fit(1)
    assert learn.doubtful_labels().index[:4].isin(wrong).sum() >= 3


def test_a_checkpoint_of_version_2_resumes_though_some_of_its_validation_rows_are_left_out_now(arch):
    df = noisy_df(80)
    df.loc[62, ["text", "label"]] = df.text[0], df.label[0]

    def run():
        learn = make_quick_learner(arch, df, {"bs": 30})
        learn.fine_tune(1, freeze_epochs=1, cbs=ResumeCallback())
        return learn.evaluate().outputs

    expected, checkpoint = run(), torch.load("models/resume.ckpt")
    (scores,) = [part["scores"] for part in values_in(checkpoint) if "scores" in part]
    scores["checked"] = torch.cat([scores["checked"][:2], torch.zeros(1, 3), scores["checked"][2:]])
    torch.save(checkpoint | {"checkpoint_version": 2}, "models/resume.ckpt")
    assert len(expected) == 19 and np.allclose(run(), expected, atol=1e-5)


def values_in(nested):
    for value in nested.values():
        if isinstance(value, dict):
            yield value
            yield from values_in(value)


def figures_of(arch, bs):
    learn = make_quick_learner(arch, noisy_df(48), ALL_ROWS | {"bs": bs, "label_col": "tags", "label_delim": ";"})
    with learn.distrib_ctx():
        learn.fine_tune(0)
    evaluation = learn.evaluate()
    return evaluation.outputs, evaluation.curve, evaluation.verdict


@pytest.mark.slow
def test_two_ranks_give_the_figures_of_one(arch):
    outputs, curve, verdict = figures_of(arch, 32)
    assert curve[:, 0].round().tolist() == [10, 24, 43] and curve[-1, 1] > curve[0, 1]
    for found in run_ranks(2, figures_of, arch, 16):
        assert np.allclose(found[0], outputs, atol=1e-4) and np.allclose(found[1], curve) and found[2] == verdict


@pytest.mark.slow
def test_an_export_reviews_by_the_folds_and_names_no_row(arch):
    pytest.importorskip("onnxscript")
    learn, new = frozen(arch, noisy_df(90), label_col="tags", label_delim=";"), noisy_df(30, seed=1)
    learn.export_onnx("export")
    table, predictor = learn.predict_df(new, review=0.7), Predictor("export")
    assert not table.needs_review.all() and not predictor.find_record().training.keys.any()
    assert predictor.predict_df(new, review=0.7).labels_to_review.equals(table.labels_to_review)
    assert "missed and not flagged" in table.attrs["review"]


def test_guessing_is_the_commonest_answer_of_the_rows_in_the_report(arch):
    df = noisy_df(300).query("label != 'blue'")
    train = pd.concat([df[df.label == "red"][:30], df[df.label == "green"][:20]]).assign(is_valid=False)
    test = pd.concat([df[df.label == "green"][20:65], df[df.label == "red"][30:35]]).assign(is_valid=True)
    evaluation = make_quick_learner(arch, pd.concat([train, test])).evaluate()
    assert "would score 90%" in evaluation.verdict and "clearly better" not in evaluation.verdict
    assert "wrong labels" not in evaluation._repr_html_()


@pytest.mark.slow
def test_a_model_that_cannot_know_the_groups_claims_nothing_for_new_ones(arch):
    df = noisy_df(240).drop(columns="is_valid").assign(patient=np.arange(240) % 30)
    first = make_quick_learner(arch, df[:120], {"valid_col": None, "group_col": "patient", "bs": 30})
    first.fine_tune(0)
    first.save_pretrained("first")
    assert "may be of groups" in load_longdoc("first").evaluate(df[120:]).verdict
    for table, can_know in ((df[120:], False), (df, True)):
        later = continue_longdoc("first", table)
        later.fine_tune(0)
        later.save_pretrained(f"later-{can_know}")
        assert ("had not seen" in later.evaluate(later.dls.train if not can_know else df).verdict) == can_know
        assert ("had not seen" in Path(f"later-{can_know}/README.md").read_text()) <= can_know
        for model in (later, load_longdoc(f"later-{can_know}")):
            assert model.predict_df(noisy_df(30, seed=1), review=0.3).needs_review.all() != can_know
