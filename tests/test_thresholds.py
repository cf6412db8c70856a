"""The fitted threshold of a multi-label target, against a search over all thresholds."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import load_learner
from helpers import CUES, make_quick_learner, weights, words
from hypothesis import given
from hypothesis import strategies as st
from processes import assert_same_as_one_process

from longdoc_fastai import MicroF1, load_longdoc
from longdoc_fastai.scoring.likelihood import best_threshold


def f1(probabilities, targets, threshold):
    given, wanted = np.asarray(probabilities) > threshold, np.asarray(targets) == 1
    return 2 * (given & wanted).sum() / max(given.sum() + wanted.sum(), 1)


def best_f1(probabilities, targets):
    return max(f1(probabilities, targets, threshold) for threshold in [0, *np.unique(np.asarray(probabilities))])


def multi_label_learner(arch, bs=4):
    rng = random.Random(0)
    labels = [[cue for cue in CUES if rng.random() < 0.35] for _ in range(45)]
    df = pd.DataFrame({"text": [" ".join([words(20, i), *row]) for i, row in enumerate(labels)], "label": labels})
    return make_quick_learner(arch, df.assign(is_valid=df.index >= 24), {"bs": bs}, metrics=MicroF1())


@given(st.lists(st.tuples(st.integers(1, 8), st.booleans()), min_size=1, max_size=20))
def test_no_threshold_beats_the_best(pairs):
    probabilities, targets = torch.tensor(pairs).double().T / torch.tensor([[8], [1]])
    assert f1(probabilities, targets, best_threshold(probabilities, targets)) == best_f1(probabilities, targets)


def test_a_fit_leaves_the_best_threshold_and_the_metric_and_saved_models_use_it(arch):
    learn = multi_label_learner(arch)
    learn.fit(2, 1e-3)
    probabilities, targets = learn.get_preds()
    assert learn.threshold != 0.5
    assert f1(probabilities, targets, learn.threshold) == best_f1(probabilities, targets)
    assert learn.final_record[-1] == pytest.approx(best_f1(probabilities, targets))
    learn.export()
    learn.save_pretrained("model")
    assert load_learner("export.pkl").threshold == load_longdoc("model").threshold == learn.threshold


def test_validating_and_the_users_own_threshold_fit_nothing(arch):
    learn = multi_label_learner(arch)
    learn.validate()
    assert learn.threshold == 0.5
    learn.threshold = 0.7
    learn.fit(1, 1e-3)
    assert learn.threshold == 0.7


def test_the_threshold_goes_back_with_the_best_weights(arch):
    learn = multi_label_learner(arch)
    learn.fit(3, 1e-3, cbs=SaveModelCallback(comp=np.greater))  # the highest loss: the first epoch
    probabilities, targets = learn.get_preds()
    assert f1(probabilities, targets, learn.threshold) == best_f1(probabilities, targets)


def fit_on_ranks(world, arch):
    learn = multi_label_learner(arch, bs=4 // world)
    with learn.distrib_ctx():
        learn.fit(2, 1e-3)
    return {"weights": weights(learn.model), "threshold": learn.threshold, "record": list(learn.final_record)}


def test_ranks_fit_the_threshold_of_one_process(arch):
    assert assert_same_as_one_process(2, fit_on_ranks, arch)["threshold"] != 0.5
