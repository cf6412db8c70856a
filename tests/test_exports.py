"""An export names one function of ours, and gives back the learner with all of the user's own code."""

import pickletools
import zipfile

import pandas as pd
import pytest
import torch
from fastai.data.block import TransformBlock
from fastai.metrics import F1ScoreMulti, accuracy_multi
from fasttransform import Transform
from helpers import TINY_BERT, make_df, make_dls, make_quick_learner, quiet, weights, words
from torch import nn

from longdoc_fastai import (
    Callback,
    CategoryBlock,
    ChunkedTextBlock,
    DataBlock,
    LongDocLearner,
    MicroF1,
    RegressionBlock,
    ResumeCallback,
    accuracy,
    load_learner,
    longdoc_learner,
    longdoc_lm_learner,
    strip_html,
)

TEXTS = [words(50), "red w1 red"]


def our_names(file="export.pkl"):
    with zipfile.ZipFile(file) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    texts = {value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)}
    return {text for text in texts if text.startswith("longdoc_fastai.")}


def exported(learn):
    learn.export()
    assert our_names() == {"longdoc_fastai.storage.exports load_export"}
    return load_learner("export.pkl")


CASES = {
    "single": ({}, {"clean": strip_html}, {"metrics": accuracy, "loss_func": nn.CrossEntropyLoss(), "lora": 2}),
    "intervals": ({"label": pd.cut([1, 9] * 9, 2)}, {}, {"pool": "lstm", "chunk_pool": "lstm"}),
    "multi": ({"label": ["b;a", "a", "c;b"] * 6}, {"label_delim": ";"}, {"metrics": [MicroF1(), F1ScoreMulti()]}),
    "flags": ({"b": [0, 1, None] * 6, "a": [1, 0] * 9}, {"label_col": ["b", "a"]}, {"metrics": accuracy_multi}),
    "numbers": ({"label": [0.5, 2] * 9}, {"y_block": RegressionBlock}, {"cache_vectors": True}),
    "questions": (
        {"law": ["a", None, "none"] * 6, "marks": [{"label": (0, 3)}, None] * 9},
        {"label_col": ["label", "law"], "absent": "none", "evidence_col": "marks"},
        {"metrics": accuracy, "descriptions": {"law": "w1 w2"}},
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_it_answers_and_trains_on_as_the_learner_does(arch, name):
    columns, data, options = CASES[name]
    df = make_df().assign(**columns)
    learn = make_quick_learner(arch, df, data, **options)
    learn.fine_tune(1)
    loaded = exported(learn)
    assert loaded.predict_df(TEXTS).equals(learn.predict_df(TEXTS))
    assert sorted(one.name for one in loaded.cbs) == sorted(one.name for one in learn.cbs)
    assert loaded.validate(dl=loaded.dls.test_dl(df[12:], with_labels=True)) == learn.validate()
    for one in (learn, exported(loaded)):
        torch.manual_seed(0)
        one.dls, one.opt = make_dls(arch, df, shuffle=False, **data), None
        one.fit(1)
    assert torch.equal(weights(one.model), weights(learn.model))


def test_thresholds_and_frozen_layers_are_kept(arch):
    learn = make_quick_learner(arch, make_df().assign(label=["b;a", "a"] * 9), {"label_delim": ";"})
    learn.threshold = [0.1, 0.9]
    learn.freeze_to(2)
    learn.model.head.output_bias.requires_grad_(False)
    loaded = exported(learn.add_cb(ResumeCallback(every_batches=3)))
    assert torch.equal(loaded.threshold, learn.threshold) and not loaded.has_fitted_threshold
    assert [p.requires_grad for p in loaded.model.parameters()] == [p.requires_grad for p in learn.model.parameters()]
    assert loaded.resume.every_batches == 3 and loaded.resume.learn is loaded


def test_the_users_own_code_comes_along(arch):
    class Mine(LongDocLearner):
        def greeting(self):
            return self.note

    class Head(nn.Linear):
        def forward(self, vectors, mask):
            return super().forward(vectors[:, 0])

    class Doubling(Callback):
        def after_pred(self):
            self.learn.pred = 2 * self.pred

    blocks = ChunkedTextBlock(arch, 16), CategoryBlock
    block = DataBlock(blocks, get_x=lambda row: f"{row.text} w1", get_y=lambda row: row.label, batch_tfms=Transform())
    learn = quiet(longdoc_learner(block.dataloaders(make_df()), Head(32, 2), cbs=Doubling()))
    learn.__class__, learn.note = Mine, "hello"
    learn.model.encoder.encoder.layer[1].output.LayerNorm = nn.Identity()
    loaded, row = exported(learn), make_df().iloc[0]
    assert loaded.greeting() == "hello" and loaded.doubling.learn is loaded
    assert torch.equal(loaded.predict(row)[2], learn.predict(row)[2])


def test_a_head_of_ours_that_the_user_has_changed_is_kept(arch):
    learn = make_quick_learner(arch)
    learn.model.head.out = nn.Sequential(nn.Tanh(), nn.Linear(32, 2))
    learn.export()
    assert load_learner("export.pkl").predict_df(TEXTS).equals(learn.predict_df(TEXTS))


def test_a_target_block_of_the_users_own(arch):
    block = TransformBlock(type_tfms=lambda label: torch.tensor([float(len(label))]))
    learn = make_quick_learner(arch, data={"y_block": block}, n_out=1, loss_func=nn.MSELoss())
    assert exported(learn).predict_df(TEXTS).equals(learn.predict_df(TEXTS))


def test_a_language_model():
    learn = quiet(longdoc_lm_learner(make_dls(TINY_BERT, is_lm=True), metrics=accuracy, lora=2))
    loaded = exported(learn)
    assert loaded.validate(dl=learn.dls.valid) == learn.validate()


def test_an_equalized_learner_of_fastais():
    from fastai.test_utils import synth_learner

    learn = synth_learner().equalize_batches()
    learn.dls.new_empty = lambda: learn.dls
    assert type(exported(learn)) is type(learn)
