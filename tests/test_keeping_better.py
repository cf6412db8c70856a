"""`fine_tune` goes back when training the encoder makes the model worse."""

import warnings

import pandas as pd
import pytest
import torch
from helpers import make_df, make_quick_learner, weights
from processes import run_ranks

from longdoc_fastai import Callback, ResumeCallback, SaveModelCallback


class Collapse(Callback):
    """Gives every chunk the same vector after each step of the second phase, and may stop in its second epoch."""

    def __init__(self, value=0.0, stops=False):
        self.value, self.stops = value, stops

    def after_step(self):
        if not self.opt.frozen_idx:
            self.learn.model.encoder.encoder.layer[-1].output.LayerNorm.weight.data.fill_(self.value)
            if self.stops and self.epoch == 1:
                raise KeyboardInterrupt


def learner(arch, n_valid=6, world=1, **options):
    return make_quick_learner(arch, make_df(12, n_valid), {"bs": 12 // world}, **options)


@pytest.mark.parametrize("n_valid, value, words", [(6, 0.0, True), (0, 0.0, True), (6, torch.nan, False)])
def test_a_collapse_is_named_and_undone(arch, n_valid, value, words):
    frozen, learn = (learner(arch, n_valid, words=words) for _ in range(2))
    frozen.fine_tune(0)
    with pytest.warns(UserWarning, match="made the model worse: its accuracy"):
        learn.fine_tune(1, cbs=Collapse(value))
    torch.testing.assert_close(weights(learn.model), weights(frozen.model), atol=1e-4, rtol=0)
    pd.testing.assert_frame_equal(learn.predict_df(make_df()), frozen.predict_df(make_df()), atol=1e-3)


def test_a_rate_that_wrecks_a_trained_model_is_undone_unless_the_user_wants_the_last(arch):
    learn = learner(arch)
    learn.fine_tune(0)
    before = weights(learn.model)
    with pytest.warns(UserWarning, match="lower base_lr"):
        learn.fine_tune(4, 1.0, freeze_epochs=0)
    assert torch.equal(weights(learn.model), before)
    learn.fine_tune(4, 1.0, freeze_epochs=0, keep_better=False)
    assert learn.blend_report.accuracy.encoder < 0.9 and not torch.equal(weights(learn.model), before)


def test_a_second_phase_that_does_no_harm_is_kept_without_a_word(arch):
    learn = learner(arch)
    before = weights(learn.model.encoder)
    with warnings.catch_warnings(action="error", category=UserWarning):
        learn.fine_tune(1)
    assert not torch.equal(weights(learn.model.encoder), before)


def stopped_and_resumed(world, arch):
    for stops in (True, False):
        learn = learner(arch, world=world)
        start = weights(learn.model.encoder)
        with learn.distrib_ctx():
            try:
                learn.fine_tune(2, cbs=[Collapse(stops=stops), ResumeCallback(every_batches=1)])
            except KeyboardInterrupt:
                assert stops
    return torch.equal(weights(learn.model.encoder), start), learn.predict_df(make_df())


@pytest.mark.sweep
@pytest.mark.parametrize("world", [1, 2])
def test_a_resumed_run_can_still_go_back_and_gets_the_same_blend(arch, world):
    frozen = learner(arch)
    frozen.fine_tune(0)
    for went_back, table in run_ranks(world, stopped_and_resumed, world, arch):
        assert went_back
        pd.testing.assert_frame_equal(table, frozen.predict_df(make_df()), atol=1e-3)


@pytest.mark.parametrize("saver", [[], [SaveModelCallback]])
def test_a_drift_of_all_vectors_is_taken_out_of_the_head(arch, saver):
    learn = learner(arch, words=False)

    def drift(self):
        if not self.opt.frozen_idx:
            towards_red = self.model.head.out.weight.diff(dim=0)[0].detach()
            self.model.encoder.encoder.layer[-1].output.LayerNorm.bias.data += (
                3 * towards_red / towards_red.square().sum()
            )

    learn.fine_tune(1, cbs=[Callback(after_step=drift), *saver], keep_better=False)
    last_epoch = learn.recorder.values[0][1]
    assert learn.validate()[0] < last_epoch / 2
