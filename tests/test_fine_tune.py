"""What `fine_tune` does at every size, and what it says of it."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.metrics import F1ScoreMulti, PrecisionMulti, mae, rmse
from fasttransform import ItemTransform
from helpers import CUES, SAVED, make_df, make_quick_learner, record_encoder_calls, weights, words
from processes import run_ranks, start_ranks
from sklearn.metrics import f1_score, precision_score
from targets import noisy_df
from test_cli import longdoc
from test_words import needles

from longdoc_fastai import (
    Callback,
    CancelFitException,
    ClassificationInterpretation,
    GradientAccumulation,
    LongDocLearner,
    RegressionBlock,
    accuracy,
    longdoc_learner,
    rank_distrib,
)
from longdoc_fastai.learner import phases as warm_up
from longdoc_fastai.scoring import sentence_fit, word_fit


def test_the_warm_up_is_adamw_under_pytorchs_one_cycle_and_reads_each_chunk_once(arch):
    learn = make_quick_learner(arch, make_df(12, 6), {"bs": 12}, words=False, max_grad_norm=None, wd=0.1)
    (x, y), head = learn.dls.train.one_batch(), torch.nn.Linear(32, 2)
    head.load_state_dict(learn.model.head.out.state_dict())
    with torch.no_grad():
        vectors, mask = learn.model.eval().chunk_vectors(x)
    groups = [{"params": [head.weight], "weight_decay": 0.1}, {"params": [head.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-6)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-2, 31, pct_start=8.5 / 31, final_div_factor=1e9)
    for _ in range(30):
        optimizer.zero_grad()
        means = vectors.sum(dim=1) / mask.sum(dim=1, keepdim=True)
        torch.nn.functional.cross_entropy(head(means), y.as_subclass(torch.Tensor)).backward()
        optimizer.step(), schedule.step()
    calls = record_encoder_calls(learn.model)
    learn.fine_tune(0)
    torch.testing.assert_close(weights(learn.model.head), weights(head), atol=1e-4, rtol=0)
    assert sum(len(ids) for ids, *_ in calls) == sum(
        len(one.spans) for side in (learn.corpus.train, learn.corpus.valid) for one in side.documents
    )


def test_it_prints_the_users_epochs_and_one_score_to_quote(arch, capsys):
    learn = longdoc_learner(make_quick_learner(arch, needles(60, 24)).dls, metrics=accuracy)
    learn.fine_tune(1, keep_better=False)
    said, share = capsys.readouterr().out, learn.blend_report.share
    assert re.findall(r"(?:^|\r|\n)(\d+) +\d\.\d+ ", said) == ["0"] and "The trained encoder was kept." in said
    assert f"accuracy {learn.evaluate().summary.accuracy:.3f} on 24 validation rows" in said and "words=False" in said
    assert f"encoder counts for {share.encoder:.0%}" in said and share.encoder + share.words == pytest.approx(1)
    assert share.words > 0.6 and "WordScorer" in repr(learn.model)


def test_after_no_epochs_the_encoder_stays_frozen(arch):
    learn = make_quick_learner(arch)
    before = weights(learn.model.encoder)
    learn.fine_tune(0), learn.fit(1)
    assert torch.equal(weights(learn.model.encoder), before)


@pytest.mark.slow
def test_accumulated_steps_are_counted_and_a_fit_without_any_is_refused(arch):
    def peak_rate(*cbs):
        learn = make_quick_learner(arch, make_df(100, 4, longest=5), {"bs": 1}, words=False)
        learn.fine_tune(1, cbs=list(cbs), keep_better=False)
        return max(learn.recorder.lrs) / learn.lr

    assert (peak_rate(), peak_rate(GradientAccumulation(32))) == pytest.approx((1, 0.2), abs=0.01)
    with pytest.raises(ValueError, match="no step"):
        peak_rate(GradientAccumulation(101))


def test_a_saver_that_goes_back_to_the_frozen_encoder_says_so(arch):
    learn, saver = make_quick_learner(arch), SaveModelCallback(min_delta=100, reset_on_fit=False)
    with pytest.warns(UserWarning, match="SaveModelCallback went back to the frozen encoder"):
        learn.fine_tune(1, freeze_epochs=1, cbs=saver)


@pytest.mark.parametrize("metric, name", [(mae, "mae"), (rmse, "_rmse")])
def test_a_tracker_keeps_the_lowest_error(arch, metric, name):
    df = make_df().assign(label=lambda df: (df.label == "red") * 1.0)
    learn = make_quick_learner(arch, df, {"y_block": RegressionBlock}, metrics=metric)
    learn.fit(4, 1e-3, cbs=[SaveModelCallback(name), EarlyStoppingCallback(name, patience=9)])
    errors = [row[-1] for row in learn.recorder.values]
    assert learn.validate()[1] == pytest.approx(min(errors)) and min(errors) < max(errors)


def test_the_metrics_of_a_lone_label_are_scikit_learns(arch, capsys):
    df = noisy_df(90).assign(
        label=lambda df: [["rent"] * (label == "red" and i % 3 > 0) for i, label in enumerate(df.label)]
    )
    learn = make_quick_learner(arch, df, {"bs": 30}, metrics=[F1ScoreMulti(), PrecisionMulti(average="micro")])
    learn.fine_tune(0)
    _, true, given = learn.get_preds(with_decoded=True)
    expected = [metric(true.numpy(), given.numpy()) for metric in (f1_score, precision_score)]
    assert list(learn.validate()[1:]) == pytest.approx(expected) and 0 < expected[0] < 1
    ClassificationInterpretation.from_learner(learn).print_classification_report()
    assert re.search(rf"rent .* {expected[0]:.2f} +{int(true.sum())}\n", capsys.readouterr().out)


def cancel_on_one_rank(arch):
    def cancel(self):
        if rank_distrib():
            raise CancelFitException

    learn = make_quick_learner(arch)
    with learn.distrib_ctx():
        learn.fit(2, cbs=Callback(after_epoch=cancel))
        learn.validate()


def test_a_rank_that_cancels_its_fit_is_named_as_the_cause(arch):
    for rank in start_ranks(2, cancel_on_one_rank, arch):
        assert "out of step: rank 0 came to begin epoch 1" in rank.output and "different data" not in rank.output


def rare_labels(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = [[cue for cue in CUES if rng.random() < 0.12] for _ in range(n_rows)]
    shown = [[cue for cue in CUES if rng.random() < (0.9 if cue in row else 0.2)] for row in labels]
    return pd.DataFrame({"text": [" ".join([*row, words(12, rng.random())]) for row in shown], "label": labels})


@pytest.mark.sweep
@pytest.mark.parametrize("n_rows, valid_pct, n_trials", [(2000, 0, 9), (2100, 0, 1), (2700, 0.2, 0)])
def test_at_any_size_there_is_a_threshold_and_a_true_figure(arch, n_rows, valid_pct, n_trials):
    options = {"valid_col": None, "valid_pct": valid_pct, "bs": 3 if n_trials == 1 else 2000}
    learn, new = make_quick_learner(arch, rare_labels(n_rows), options, pool="mean"), rare_labels(1000, seed=1)
    learn.fine_tune(0)
    true = learn.evaluate(new).summary.micro_f1
    assert len(learn.corpus.inner_folds.trials) == n_trials and learn.threshold < 0.4 and true > 0.45
    assert learn.evaluate().summary.micro_f1 == pytest.approx(true, abs=0.08)
    if n_trials == 1:
        assert learn.evaluate().curve is None and len(learn.evaluate(with_curve=True).curve) == 2
        assert learn.doubtful_labels().index.isin(learn.evaluate().documents).mean() < 0.5


def test_without_any_unseen_row_for_the_encoder_the_scorers_give_the_threshold(arch):
    learn = make_quick_learner(arch, rare_labels(400), {"valid_col": None, "valid_pct": 0, "bs": 100})
    learn.fine_tune(0, freeze_epochs=1)
    assert learn.threshold < 0.45 and learn.evaluate(rare_labels(500, seed=1)).summary.micro_f1 > 0.42


def answers(arch, world=1):
    learn = make_quick_learner(arch, needles(), {"bs": 16 // world})
    with learn.distrib_ctx():
        learn.fine_tune(0)
    return learn.predict_df(needles(0, 8, seed=1))


@pytest.mark.slow
def test_the_answers_depend_neither_on_the_disk_nor_on_the_cores_or_ranks(arch, monkeypatch):
    monkeypatch.setattr(word_fit, "_BATCH_SIZE", 1000)
    monkeypatch.setattr(word_fit, "n_processes", lambda: 1)
    expected = answers(arch)
    monkeypatch.setattr(word_fit, "n_processes", lambda: 3)
    monkeypatch.setattr(word_fit, "MOST_BYTES", 0)
    monkeypatch.setattr(warm_up, "MOST_VECTOR_BYTES", 1)
    pd.testing.assert_frame_equal(answers(arch), expected, check_exact=True)
    pd.testing.assert_frame_equal(run_ranks(2, answers, arch, 2)[1], expected, atol=1e-3)


def test_a_sample_has_the_rare_labels_and_the_other_rows_are_still_scored(arch, monkeypatch):
    monkeypatch.setattr(word_fit, "MOST_PASSAGE_TOKENS", 1500)
    monkeypatch.setattr(sentence_fit, "_MOST_ANSWERS", 200)
    df = rare_labels(600).assign(label=lambda df: [row + ["rare"] * (i % 100 == 0) for i, row in enumerate(df.label)])
    learn = make_quick_learner(arch, df, {"valid_col": None, "valid_pct": 0, "bs": 200})
    for rows in (sentence_fit.sentence_sample(learn.corpus), learn.corpus.rows_to_learn(1500)):
        assert len(rows) <= 100 and learn.corpus.train.targets[rows, learn.target.labels.index("rare")].sum() == 6
    learn.fine_tune(0)
    assert len(learn.evaluate().documents) == 600 and learn.evaluate().summary.micro_f1 > 0.35


def test_one_large_group_is_not_all_that_is_held_out(arch):
    df = rare_labels(2100).assign(site=lambda df: np.where(df.index < 900, -1, df.index))
    corpus = make_quick_learner(arch, df, {"valid_col": None, "valid_pct": 0, "group_col": "site"}).corpus
    (trial,) = corpus.inner_folds.trials
    assert len(trial.test_rows) > 500 and trial.test_rows.min() >= 900


def test_a_saver_never_brings_back_another_runs_model(arch):
    make_quick_learner(arch, make_df(20, 4)).fit(1, cbs=SaveModelCallback())
    learn = make_quick_learner(arch)
    before = weights(learn.model.encoder)
    with pytest.warns(UserWarning, match="SaveModelCallback went back"):
        learn.fine_tune(1, float("inf"), cbs=SaveModelCallback())
    assert torch.equal(weights(learn.model.encoder), before)


class Swap(ItemTransform):
    def encodes(self, batch):
        return batch[0], 1 - batch[1]


def test_the_warm_up_gets_its_targets_through_the_users_transforms(arch):
    learn = make_quick_learner(arch, words=False)
    for dl in learn.dls:
        dl.after_batch.add(Swap())
    learn.fine_tune(0)
    assert (learn.predict_df(make_df()).prediction != make_df().label).mean() > 0.9


def planned(arch):
    learn = make_quick_learner(arch)
    with learn.distrib_ctx():
        return repr(learn.plan()), learn.plan().costs


def test_a_plan_counts_the_loader_the_exchange_and_the_disk(arch, monkeypatch):
    monkeypatch.setattr(word_fit, "MOST_BYTES", -(2**30))
    (alone, costs), (shared, on_ranks) = planned(arch), run_ranks(2, planned, arch)[0]
    assert costs.loading > 0 == costs.exchanging < on_ranks.exchanging and "· exchange" in shared
    assert "Temporary files 1,024 MB" in alone and "· loader" in alone


def test_predict_takes_a_precision_for_a_saved_model_and_not_for_an_export(arch, monkeypatch):
    make_quick_learner(arch).save_pretrained("model")
    make_df().to_csv("new.csv")
    asked = []
    monkeypatch.setattr(LongDocLearner, "to_bf16", lambda learn: asked.append("bf16") or learn)
    longdoc("predict", "model", "new.csv", "--precision", "bf16")
    refused = longdoc("predict", SAVED / "onnx-1/export", "new.csv", "--precision", "fp16", fails=True)
    assert asked == ["bf16"] and "runs on the CPU" in refused.stderr
