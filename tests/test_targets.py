"""Kinds of target, losses, and heads of the user's own."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CUES, WIDTH, make_df, make_dls, make_quick_learner, words
from torch import nn
from torch.nn import functional as F

from longdoc_fastai import (
    BCEWithLogitsLossFlat,
    CrossEntropyLossFlat,
    MultiCategoryBlock,
    RegressionBlock,
    accuracy,
    accuracy_multi,
    load_learner,
)
from longdoc_fastai.model.heads import HEADS

SETS = [["red", "green"], [], ["green"], ["red"]] * 10
MULTI = pd.DataFrame(
    {
        "text": [" ".join(labels * 4 + [words(4, seed)]) for seed, labels in enumerate(SETS)],
        "spaced": ["; ".join(labels) or None for labels in SETS],
        "trailing": ["".join(f"{label};" for label in labels) for labels in SETS],
        "lists": SETS,
        "arrays": [np.array(labels) for labels in SETS],
        "green": [int("green" in labels) for labels in SETS],
        "red": ["red" in labels for labels in SETS],
        "is_valid": [False] * 36 + [True] * 4,
    }
)


@pytest.mark.parametrize(
    "data",
    [
        {"label_col": "spaced", "label_delim": ";"},
        {"label_col": "trailing", "label_delim": ";", "y_block": MultiCategoryBlock},
        {"label_col": "lists"},
        {"label_col": "arrays"},
        {"label_col": ["green", "red"]},
        {"label_col": ["green", "red"], "y_block": MultiCategoryBlock},
    ],
)
def test_multi_label(arch, data):
    learn = make_quick_learner(arch, MULTI, data, metrics=accuracy_multi)
    assert list(learn.dls.vocab) == ["green", "red"]
    learn.fit_one_cycle(8, 2e-3)
    assert learn.get_preds()[1].tolist() == [[1, 1], [0, 0], [1, 0], [0, 1]]
    assert learn.validate()[1] == 1
    assert learn.predict_df(MULTI[-4:]).prediction.tolist() == [sorted(labels) for labels in SETS[-4:]]
    assert list(learn.predict(MULTI.text[0])[0]) == ["green", "red"]


def test_without_a_delimiter_a_string_is_one_label(arch):
    assert list(make_dls(arch, y_block=MultiCategoryBlock).vocab) == ["green", "red"]


@pytest.mark.parametrize(
    "data, expected",
    [
        ({"label_col": ["green", "red"], "vocab": ["red", "green"]}, ["green"]),
        ({"label_col": ["green", "red"], "vocab": ["Grün", "Rot"]}, ["Grün"]),
        ({"label_col": ["green"], "y_block": MultiCategoryBlock(encoded=True, vocab=["green"])}, ["green"]),
    ],
)
def test_a_vocab_for_label_columns(arch, data, expected):
    dataset = make_dls(arch, MULTI, **data).train_ds
    assert list(dataset.decode(dataset[2])[1]) == expected


@pytest.mark.parametrize("loss_func", [None, nn.BCEWithLogitsLoss()])
def test_a_threshold_belongs_to_its_learner(arch, loss_func):
    first, second = (make_quick_learner(arch, MULTI, {"label_col": "lists"}, loss_func=loss_func) for _ in range(2))
    first.loss_func.thresh = 0.0
    assert first.predict_df("w1").prediction[0] == ["green", "red"] and second.loss_func.thresh == 0.5


@pytest.mark.parametrize("loss_func", [None, nn.L1Loss()])
@pytest.mark.parametrize("label_col", ["year", ["year", "pages"]])
def test_regression_on_any_scale(arch, label_col, loss_func):
    df = make_df(40, 6)
    df = df.assign(year=df.label.map({"red": 1800, "green": 2000}), pages=df.label.map({"red": 90.0, "green": 10.0}))
    learn = make_quick_learner(arch, df, {"label_col": label_col, "y_block": RegressionBlock}, loss_func=loss_func)
    learn.fit_one_cycle(12, 2e-3)
    table = learn.predict_df(df[-6:])
    assert table.columns.tolist() == ["prediction", "n_tokens", "n_chunks"]
    targets = df[-6:][label_col].to_numpy()
    errors = np.abs(np.array(table.prediction.tolist()) - targets).mean(axis=0)
    assert (errors < 0.3 * targets.std(axis=0)).all()  # guessing the mean would be off by one whole deviation
    assert learn.predict(df.text[40])[0][0] == pytest.approx(np.ravel(table.prediction[40])[0])


CLASS_WEIGHTS = torch.tensor([1.0, 5.0])


def weighted_loss(scores, targets):
    return F.cross_entropy(scores, targets, CLASS_WEIGHTS)


@pytest.mark.parametrize(
    "loss_func", [CrossEntropyLossFlat(weight=CLASS_WEIGHTS), nn.CrossEntropyLoss(CLASS_WEIGHTS), weighted_loss]
)
def test_class_weights_and_a_loss_of_ones_own(arch, loss_func):
    learn = make_quick_learner(arch, data={"bs": 6}, loss_func=loss_func)
    learn.fit(1)
    x, y = learn.dls.valid.one_batch()
    scores = learn.model(x).detach()
    assert learn.validate()[0] == pytest.approx(float(weighted_loss(scores, y.as_subclass(torch.Tensor))), abs=1e-6)
    probabilities, _, losses = learn.get_preds(with_loss=True)
    torch.testing.assert_close(probabilities, scores.softmax(dim=1))
    assert losses.shape == (6,)
    learn.export()
    assert load_learner("export.pkl").predict(make_df().text[12])[0] == ["green", "red"][scores[0].argmax()]


def test_positive_weights_for_multi_label(arch):
    loss_func = BCEWithLogitsLossFlat(pos_weight=CLASS_WEIGHTS)
    learn = make_quick_learner(arch, MULTI, {"label_col": "lists"}, loss_func=loss_func)
    x, y = learn.dls.valid.one_batch()
    expected = F.binary_cross_entropy_with_logits(learn.model(x), y.as_subclass(torch.Tensor), pos_weight=CLASS_WEIGHTS)
    assert learn.validate()[0] == pytest.approx(expected.item(), abs=1e-6)


class FirstChunk(nn.Linear):
    def forward(self, vectors, mask):
        return super().forward(vectors[:, 0])


def test_a_head_of_ones_own(arch):
    head = FirstChunk(WIDTH, 2)
    learn = make_quick_learner(arch, make_df(32, 10), pool=head, metrics=accuracy)
    learn.fine_tune(3)
    assert learn.model.head is head and learn.validate()[1] == 1


@pytest.mark.parametrize(
    "head, message",
    [
        (FirstChunk(WIDTH, 5), r"to \[documents, 2\].*shape \[3, 5\]"),
        (FirstChunk(7, 2), f"chunks, {WIDTH}.*raised"),
        (FirstChunk, "an instance of nn.Module"),
    ],
)
def test_a_wrong_head_is_refused(arch, head, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_quick_learner(arch, pool=head)


@pytest.mark.sweep
@pytest.mark.parametrize("pool, learns", [("lstm", True), ("transformer", True), ("mean", False)])
def test_only_the_order_aware_heads_learn_which_chunk_comes_first(arch, pool, learns):
    rng, rows = random.Random(0), []
    for i in range(100):
        chunks = [words(4, seed=i * 10 + j) for j in range(rng.randint(1, 3))]
        for cue in CUES[:2]:
            chunks.insert(rng.randint(0, len(chunks)), " ".join([cue] * 4))
        for order in (chunks, chunks[::-1]):  # the same chunks under both labels
            text = " ".join(order)
            rows.append({"text": text, "label": text.index("red") < text.index("green"), "is_valid": i >= 80})
    learn = make_quick_learner(arch, pd.DataFrame(rows), {"chunk_len": 6, "bs": 16}, pool=pool, token_budget=1024)
    learn.metrics = accuracy
    learn.fit_one_cycle(12, 6e-4)
    assert learn.validate()[1] >= 0.95 if learns else learn.validate()[1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("pool", HEADS)
def test_no_head_allocates_in_the_square_of_the_length(pool):
    def largest_allocation(n_chunks):
        vectors = torch.randn(2, n_chunks, 8, requires_grad=True)
        mask = torch.arange(n_chunks) < torch.tensor([[n_chunks], [n_chunks // 2]])
        with torch.profiler.profile(profile_memory=True) as profile:
            HEADS[pool](8, 2)(vectors, mask).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(4000) < 5 * largest_allocation(1000)


def test_logsumexp_hears_one_chunk_in_600():
    head = HEADS["logsumexp"](1, 1)
    head.score = nn.Identity()
    scores, mask = torch.full((2, 600, 1), -15.0), torch.ones(2, 600, dtype=torch.bool)
    scores[0, 417] = 5.0
    assert head(scores, mask).sigmoid().flatten().tolist() == pytest.approx([0.993, 0.0], abs=1e-3)
