"""A new head and a new scorer are each one class and one line of a table, as CONTRIBUTING.md says."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_quick_learner, words
from torch import nn

from longdoc_fastai import Predictor, load_longdoc
from longdoc_fastai.model.heads import HEADS, Head
from longdoc_fastai.scoring.blend import SCORERS, Scorer
from longdoc_fastai.text.chunks import PAD

# Short documents are memos, and long ones reports. The words say nothing.
DF = pd.DataFrame(
    {"text": words(20 + 9 * (i % 2) + i % 5, i), "label": ["memo", "report"][i % 2], "is_valid": i >= 40}
    for i in range(60)
)


class FirstChunkHead(Head):
    warm_up_lr = 0.02

    def __init__(self, width, n_out):
        super().__init__()
        self.linear = nn.Linear(width, n_out)

    def forward(self, vectors, mask):
        return self.linear(vectors[:, 0])

    @property
    def output_bias(self):
        return self.linear.bias


class LengthScorer(Scorer):
    priors = (0.5,)

    def __init__(self, means):
        self.means = means

    @classmethod
    def fit(cls, corpus, likelihood, shows_progress):
        rows = [corpus.chunker.rows(document) for document in corpus.train.documents]
        lengths, y = np.array([(one != PAD).sum() for one in rows]), corpus.train.targets[:, 0]

        def fitted(some):
            return cls(np.array([lengths[some][y[some] == label].mean() for label in range(corpus.target.n_out)]))

        def run(trial):
            return np.stack([fitted(trial.train_rows).scores(rows[row]) for row in trial.test_rows])

        return fitted(slice(None)), corpus.inner_folds.scores(run)

    def scores(self, rows):
        return -abs((rows != PAD).sum() - self.means)[None]

    def arrays(self):
        return {"length.means": self.means}

    @classmethod
    def from_arrays(cls, arrays):
        return cls(arrays["length.means"]) if "length.means" in arrays else None


def assert_stored_whole(learn):
    pytest.importorskip("onnxscript")
    learn.save_pretrained("model"), learn.export_onnx("export")
    for again in (load_longdoc("model"), Predictor("export")):
        pd.testing.assert_frame_equal(again.predict_df(DF), learn.predict_df(DF), atol=1e-4)
        assert again.evidence_df(DF[:3]).passage.equals(learn.evidence_df(DF[:3]).passage)


def test_a_new_head_trains_by_its_own_rate_and_is_stored(arch, monkeypatch):
    monkeypatch.setitem(HEADS, "first", FirstChunkHead)
    learn = make_quick_learner(arch, DF, {"bs": 20}, pool="first")
    before = learn.model.head.linear.weight.clone()
    monkeypatch.setattr(FirstChunkHead, "warm_up_lr", 0)
    learn.fine_tune(0)
    assert before.equal(learn.model.head.linear.weight)
    monkeypatch.setattr(FirstChunkHead, "warm_up_lr", 0.02)
    learn.fine_tune(0)
    assert not before.equal(learn.model.head.linear.weight)
    assert_stored_whole(learn)


def test_a_new_scorer_is_fitted_weighed_explained_and_stored(arch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(SCORERS, "length", LengthScorer)
        learn = make_quick_learner(arch, DF, {"bs": 20})
        learn.fine_tune(0)
        assert learn.blend_report.accuracy["blend"] == 1 and list(learn.model.blend.scorers)[-1] == "length"
        assert (learn.explain(DF.text[1], "report").chunks.score > 0).all()
        assert_stored_whole(learn)
    with pytest.raises(ValueError, match="scorer that this release"):
        load_longdoc("model")
