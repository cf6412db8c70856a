"""`time_limit` and the warning of a long fit. The speeds are given, so no test depends on this machine's."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import make_df, make_quick_learner, record_encoder_calls, weights
from processes import run_ranks
from targets import noisy_df

from longdoc_fastai import Callback, Predictor, ResumeCallback, SaveModelCallback, load_longdoc, rank_distrib
from longdoc_fastai.learner import costs, time_budget
from longdoc_fastai.learner.costs import Schedule, ScorerSpeeds, Speeds
from longdoc_fastai.scoring.blend import WordScorer

DF = make_df(24, 8)


def set_speed(patch, seconds_a_token):
    speeds = Speeds(seconds_a_token, 3 * seconds_a_token, optimizer=0, head=0)
    patch.setattr(costs, "measure_speeds", lambda *arguments: speeds)


class Watch(Callback):
    """Notes each schedule with which the encoder is trained, and dies at a step."""

    def __init__(self, dies_at=None):
        self.schedules, self.dies_at, self.n_steps = set(), dies_at, 0

    def before_step(self):
        if not self.model.has_fixed_vectors:
            self.schedules.add(Schedule(self.n_epoch, self.model.backprop_frac))
            self.n_steps += 1
            if self.n_steps == self.dies_at:
                raise KeyboardInterrupt


def limit_for(learn, schedule):
    """A limit that `schedule` just fits. The fit really takes next to no time."""
    found = learn.measure_costs()
    return found.blend + found.training(schedule) / 0.89


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", [Schedule(3), Schedule(3, 0.25), Schedule(1, 0.125)])
def test_the_model_is_that_of_the_fullest_schedule_that_fits(arch, monkeypatch, schedule):
    set_speed(monkeypatch, 10)
    timed, watch = make_quick_learner(arch, DF, token_budget=64), Watch()
    timed.fine_tune(time_limit=limit_for(timed, schedule), freeze_epochs=1, keep_better=False, cbs=watch)
    assert watch.schedules == {schedule} and timed.model.backprop_frac == 1
    plain = make_quick_learner(arch, DF, token_budget=64, backprop_frac=schedule.backprop_frac)
    plain.fine_tune(schedule.epochs, freeze_epochs=1, keep_better=False)
    pd.testing.assert_frame_equal(timed.predict_df(DF), plain.predict_df(DF), atol=1e-4)


def test_with_time_for_one_pass_the_encoder_stays_frozen(arch, monkeypatch):
    set_speed(monkeypatch, 10)
    learn = make_quick_learner(arch, DF)
    before = weights(learn.model.encoder)
    learn.fine_tune(time_limit=1.2 * learn.measure_costs().frozen)
    assert torch.equal(weights(learn.model.encoder), before) and not learn.model.blend.ignores_encoder


def test_without_time_for_a_pass_the_scorers_are_a_whole_model(arch, monkeypatch):
    set_speed(monkeypatch, 10)
    learn = make_quick_learner(arch, DF)
    calls = record_encoder_calls(learn.model)
    with pytest.warns(UserWarning, match="only the word and sentence scorers"):
        learn.fine_tune(time_limit=60)
    answers = learn.predict_df(DF)
    assert learn.predict("red w1 red")[0] == "red" and not calls
    assert (answers.prediction == DF.label).mean() > 0.9 and learn.evaluate().summary is not None
    learn.save_pretrained("model")
    learn.export_onnx("export")
    for opened in (load_longdoc("model"), Predictor("export")):
        pd.testing.assert_frame_equal(opened.predict_df(DF), answers, atol=1e-5)
    with pytest.raises(ValueError, match="Allow more time"):
        make_quick_learner(arch, DF, words=False).fine_tune(time_limit=60)


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_model_that_has_learnt_is_not_given_up_for_lack_of_time(arch, monkeypatch, epochs):
    learn = make_quick_learner(arch, DF)
    learn.fine_tune(epochs, freeze_epochs=1, keep_better=False)
    before = learn.predict_df(DF)
    set_speed(monkeypatch, 10)
    with pytest.raises(ValueError, match="Allow more time"):
        learn.fine_tune(time_limit=60)
    pd.testing.assert_frame_equal(learn.predict_df(DF), before)


def test_a_fit_that_is_slower_than_planned_ends_early_with_a_blend(arch, monkeypatch):
    set_speed(monkeypatch, 1e-5)
    learn, watch = make_quick_learner(arch, DF), Watch()
    monkeypatch.setattr(time_budget.Budget, "left", property(lambda clock: 1000 - 400 * watch.n_steps))
    learn.fine_tune(time_limit=1000, freeze_epochs=0, cbs=[watch, SaveModelCallback()])
    assert watch.n_steps == 3 and learn.blend_report is not None


def test_a_killed_fit_goes_on_with_its_schedule_on_a_faster_machine(arch, monkeypatch):
    def fit(watch, file):
        learn = make_quick_learner(arch, DF, token_budget=64)
        learn.fine_tune(
            time_limit=limit, freeze_epochs=1, keep_better=False, cbs=[watch, ResumeCallback(file, every_batches=1)]
        )
        return weights(learn.model)

    set_speed(monkeypatch, 10)
    limit, watch = limit_for(make_quick_learner(arch, DF, token_budget=64), Schedule(2, 0.125)), Watch()
    expected = fit(Watch(), Path("whole.ckpt").absolute())
    with pytest.raises(KeyboardInterrupt):
        fit(Watch(dies_at=8), Path("killed.ckpt").absolute())
    set_speed(monkeypatch, 1e-5)
    assert torch.equal(fit(watch, Path("killed.ckpt").absolute()), expected)
    assert watch.schedules == {Schedule(2, 0.125)} and watch.n_steps == 5


def on_unequal_machines(arch):
    learn, watch = make_quick_learner(arch, DF, token_budget=64), Watch()
    with pytest.MonkeyPatch.context() as patch, learn.distrib_ctx():
        set_speed(patch, 10)
        limit = limit_for(learn, Schedule(2, 0.125))
        set_speed(patch, 1e4 if rank_distrib() else 10)
        learn.fine_tune(time_limit=limit, freeze_epochs=1, cbs=watch)
    return watch.n_steps, weights(learn.model)


def test_the_ranks_follow_the_first_ones_choices(arch):
    (n_steps, first), (n_of_second, second) = run_ranks(2, on_unequal_machines, arch)
    assert n_steps == n_of_second == 6 and torch.equal(first, second)


def test_a_long_fit_says_so_before_its_first_step(arch, monkeypatch):
    set_speed(monkeypatch, 10)
    monkeypatch.setattr(time_budget, "may_take_long", lambda *arguments: True)
    learn = make_quick_learner(arch, DF)
    before = weights(learn.model)
    says_so = pytest.raises(UserWarning, match=r"about \d+\.\d h in all.*backprop_frac=0.125.*time_limit")
    with says_so, warnings.catch_warnings(action="error", category=UserWarning):
        learn.fine_tune(3)
    assert torch.equal(weights(learn.model), before)


@pytest.mark.parametrize("limit", [0, -1, "10m", True, float("nan")])
def test_what_is_no_limit_is_refused(arch, limit):
    with pytest.raises(ValueError, match="number of seconds"):
        make_quick_learner(arch).fine_tune(time_limit=limit)


@pytest.mark.parametrize("seconds_a_token, n_trials, is_sample", [(0, 9, False), (0.02, 0, False), (1, 0, True)])
def test_the_scorers_keep_to_their_share_by_fewer_trials_and_then_a_sample(
    arch, monkeypatch, seconds_a_token, n_trials, is_sample
):
    seen, fit = [], WordScorer.fit
    set_speed(monkeypatch, 1e-5)
    monkeypatch.setattr(costs, "measure_scorers", lambda *_: ScorerSpeeds({"words": seconds_a_token}))
    monkeypatch.setattr(
        WordScorer, "fit", lambda corpus, *others: seen.append(corpus.inner_folds) or fit(corpus, *others)
    )
    learn = make_quick_learner(arch, noisy_df(300).assign(is_valid=lambda df: df.index >= 200), {"bs": 50})
    limit = 2.5 * max(0.02 * learn.corpus.token_counts[:200].sum(), 100) * (20 if is_sample else 1)
    learn.fine_tune(0, time_limit=limit)
    assert (len(seen[0].trials), len(seen[0].rows) < 200) == (n_trials, is_sample)
    assert seconds_a_token * learn.corpus.token_counts[seen[0].rows].sum() < limit / 2
    assert learn.evaluate().summary.accuracy > 0.7 and not learn.model.blend.ignores_encoder
