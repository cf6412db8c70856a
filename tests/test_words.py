"""The word scorer and its blend, against plain references and as `fine_tune` leaves them."""

import math
import random
import tracemalloc
from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CUES, FILLER, make_df, make_quick_learner, weights, words
from processes import run_ranks
from sklearn.linear_model import LogisticRegression

from longdoc_fastai import BCEWithLogitsLossFlat, CrossEntropyLossFlat, RegressionBlock, load_learner, load_longdoc
from longdoc_fastai.scoring import word_fit
from longdoc_fastai.scoring.blend import SCORERS
from longdoc_fastai.scoring.features import ngrams_of

KINDS = {
    "single": {},
    "multi": {"label_col": "tags", "label_delim": ";"},
    "numbers": {"label_col": "year", "y_block": RegressionBlock},
    "questions": {"label_col": ["label", "second"], "absent": "none"},
}


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr("longdoc_fastai.learner.phases.warm_up_epochs", lambda *_: 2)


def needles(n_train=60, n_valid=20, seed=0):
    """Documents whose label is in the order of two words, to which a random encoder is all but blind."""
    rng, rows = random.Random(seed), []
    for i in range(n_train + n_valid):
        label, second = CUES[i % 2], ["blue", "none"][i // 2 % 2]
        text = rng.choices(FILLER[:8], k=rng.randint(20, 80))
        text[3:5] = CUES[:2] if label == "red" else CUES[1::-1]
        text[17:20] = ["blue"] * 3 if second == "blue" else ["w0"] * 3
        rows.append({"text": " ".join(text), "label": label, "second": second, "is_valid": i >= n_train})
    df = pd.DataFrame(rows)
    return df.assign(tags=df.label + ";" + df.second, year=1900.0 + 100 * (df.label == "red"))


def tuned(arch, kind="single", df=None, epochs=0, **options):
    learn = make_quick_learner(arch, needles() if df is None else df, KINDS[kind] | {"bs": 16}, **options)
    learn.fine_tune(epochs)
    return learn


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_words_serve_every_target_and_are_stored_in_every_way(arch, kind):
    learn, test = tuned(arch, kind, epochs=1), needles(0, 20, seed=1)
    table, report = learn.predict_df(test), learn.blend_report.iloc[:, 0]
    if kind == "numbers":
        assert (table.prediction - test.year).abs().mean() < 25 and report.encoder > 40
    elif kind == "multi":
        assert (table.p_red > table.p_green).tolist() == (test.label == "red").tolist()
        assert report.blend > max(0.9, report.encoder)
    else:
        assert table.iloc[:, 0].tolist() == test.label.tolist() and report.encoder < report.blend == 1
    outputs = learn.get_preds(dl=learn.dls.test_dl(test))[0].as_subclass(torch.Tensor)
    torch.testing.assert_close(outputs[0], learn.predict(test.text[0])[2], atol=1e-5, rtol=1e-5)
    learn.save_pretrained("model"), learn.export(), learn.save("weights")
    fresh = make_quick_learner(arch, needles(), KINDS[kind]).load("weights")
    for other in (load_longdoc("model"), load_longdoc("model", needles()), load_learner("export.pkl"), fresh):
        pd.testing.assert_frame_equal(other.predict_df(test), table, atol=1e-5)


def test_the_scores_are_those_of_the_formula(arch):
    learn = tuned(arch, df=needles().assign(text=lambda df: df.text + " " + words(90)))
    scorer, rows = (
        learn.model.blend.scorers["words"],
        np.array([random.Random(i).choices(range(4, 12), k=100) for i in range(3)]),
    )
    place = {bucket: i for i, bucket in enumerate(scorer.vocabulary)}

    def features(row, start=0, end=100):
        grams = [(i, [token]) for i, token in enumerate(row)] + list(enumerate(pairwise(row)))
        buckets = [ngrams_of(np.array([gram])).features[-1] for i, gram in grams if start <= i < end]
        return [place[bucket] for bucket in buckets if bucket in place]

    def linear(view, values):
        x = np.zeros(len(place))
        x[list(values)] = list(values.values())
        return x * view.idf @ view.weights / np.linalg.norm(x * view.idf) + view.bias

    windows = [dict.fromkeys(features(row, start, start + 64), 1) for row in rows for start in (0, 32, 64)]
    counts = Counter(feature for row in rows for feature in features(row))
    passages = np.log(sum(np.exp(linear(scorer.passages, window)) for window in windows))
    whole = linear(scorer.whole, {feature: 1 + math.log(n) for feature, n in counts.items()})
    np.testing.assert_allclose(scorer.scores(rows), [passages, whole], atol=1e-4)


def test_the_whole_view_is_logistic_regression_and_the_same_from_disk(arch, monkeypatch):
    learn = tuned(arch)
    view, scorer, train = learn.model.blend.scorers["words"].whole, learn.model.blend.scorers["words"], needles()[:60]
    rows = [learn.chunker.rows(learn.chunker.cut(text)) for text in train.text]
    counts = np.array([np.bincount(ngrams_of(r).among(scorer.places).features, None, len(view.idf)) for r in rows])
    x = np.where(counts, 1 + np.log(counts.clip(1)), 0) * view.idf
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    reference = LogisticRegression(C=200, tol=1e-8, max_iter=1000).fit(x, train.label)  # two outputs halve the penalty
    found = [np.diff(scorer.scores(one)[1])[0] for one in rows]
    np.testing.assert_allclose(found, reference.decision_function(x), atol=0.1)
    monkeypatch.setattr(word_fit, "MOST_BYTES", 0)
    assert np.array_equal(tuned(arch).model.blend.scorers["words"].whole.weights, view.weights)


def test_without_words_the_encoder_trains_the_same_and_other_fits_add_none(arch):
    both, plain = (tuned(arch, epochs=1, dropout=True, words=flag) for flag in (True, False))
    assert torch.equal(weights(both.model), weights(plain.model)) and plain.model.blend is None
    both.save_pretrained("model")
    pd.testing.assert_frame_equal(load_longdoc("model", words=False).predict_df("red"), plain.predict_df("red"))
    (other := make_quick_learner(arch)).fit(1)
    assert other.model.blend is None
    plain.save("plain")
    assert both.load("plain").model.blend is None


@pytest.mark.parametrize("n_valid", [0, 20])
def test_labels_that_can_only_be_learnt_by_heart_give_no_confidence(arch, n_valid):
    df = make_df(90, n_valid).assign(text=[words(60, 200 + seed) for seed in range(90 + n_valid)])
    learn = tuned(arch, df=df)
    rows = [learn.chunker.rows(learn.chunker.cut(text)) for text in df.text[:90]]
    assert [learn.target.labels[learn.model.blend.scorers["words"].scores(one)[1].argmax()] for one in rows] == list(
        df.label[:90]
    )
    assert (learn.predict_df([words(60, 1000 + seed) for seed in range(50)]).p_red - 0.5).abs().mean() < 0.1


@pytest.mark.slow
def test_probabilities_match_the_noise_in_the_labels_unless_classes_are_weighted(arch):
    df, rng = make_df(400, 0).drop_duplicates("text"), random.Random(1)
    df = df.assign(label=[label if rng.random() < 0.8 else CUES[label == "red"] for label in df.label])
    test = make_df(400, 100)[400:].query("label == 'red'")
    learn = tuned(arch, df=df)
    assert learn.predict_df(test).p_red.mean() == pytest.approx(0.8, abs=0.1)
    assert learn.blend_report.calibration_error.blend < 0.08
    weighted = tuned(arch, df=df, loss_func=CrossEntropyLossFlat(weight=torch.tensor([4.0, 1.0])))
    assert weighted.predict_df(test).p_red.mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("n_chunks", [1, 5, 400])
def test_an_explanation_is_the_change_in_the_blend(arch, n_chunks, monkeypatch):
    if n_chunks > 8:  # this scorer then leaves out whole sentences, as test_sentences.py checks
        monkeypatch.delitem(SCORERS, "sentences")
    learn = tuned(arch, "questions")
    chunks = [words(14, seed) for seed in range(n_chunks)]
    chunks[n_chunks // 2] = "w1 w2 w3 red green " + words(9)
    found = learn.explain(" ".join(chunks), ("label", "red"))
    shown = [*found.chunks.index[:2], found.chunks.index[-1]]
    texts = [" ".join(chunks), *(" ".join(chunks[:i] + chunks[i + 1 :]) for i in shown)]
    with patch("longdoc_fastai.predict.pipeline.is_unread", return_value=False):  # one chunk leaves an empty text
        table = learn.predict_df(texts)
    whole, *without = np.log(table.p_label_red / table.p_label_green)
    np.testing.assert_allclose(found.chunks.score[shown], whole - np.array(without), atol=2e-3)
    assert shown[0] == n_chunks // 2 and found.value == pytest.approx(table.p_label_red[0], abs=1e-5)
    assert learn.length_report().by_reading.loss["all"] == pytest.approx(learn.validate()[0], abs=1e-4)


def test_ten_times_the_document_takes_no_more_memory_to_score(arch):
    scorer, peaks = tuned(arch).model.blend.scorers["words"], []
    for n_chunks in (800, 8000):
        rows = np.random.default_rng(0).integers(4, 12, (n_chunks, 128), np.int32)
        tracemalloc.start()
        scorer.scores(rows)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_few_more_rows_do_not_cost_the_words_of_many(arch):
    tuned(arch).save_pretrained("model")
    more = pd.concat([make_df(10, 0).assign(text=[words(30, seed) for seed in range(10)]), needles(0, 20, seed=2)])
    learn = load_longdoc("model", more.reset_index(drop=True))
    learn.fine_tune(0)
    assert learn.blend_report.accuracy.blend == 1


def test_a_loss_with_another_meaning_gets_no_blend(arch):
    with pytest.warns(UserWarning, match="word scorer.*left out"):
        learn = tuned(arch, "numbers", needles().assign(year=0.3), loss_func=BCEWithLogitsLossFlat())
    assert learn.model.blend is None


def on_ranks(world, arch):
    df = needles(21, 7).assign(marks=lambda df: [{"label": "red green"} if x == "red" else None for x in df.label])
    learn = make_quick_learner(arch, df, KINDS["questions"] | {"bs": 16 // world, "evidence_col": "marks"})
    with learn.distrib_ctx():
        learn.fine_tune(1)
    return learn.predict_df(needles(0, 8, seed=1))


@pytest.mark.slow
def test_two_ranks_give_the_answers_of_one(arch):
    (expected,), found = run_ranks(0, on_ranks, 1, arch), run_ranks(2, on_ranks, 2, arch)
    pd.testing.assert_frame_equal(found[0], expected, atol=1e-3)
    pd.testing.assert_frame_equal(*found, check_exact=True)
