"""`fast=True`: who reads what, and that review, the export, the server and the command agree."""

import random

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import FILLER, make_df, make_quick_learner, record_encoder_calls, words
from test_cli import longdoc

from longdoc_fastai import Predictor, load_longdoc
from longdoc_fastai.apps.server import Limits, make_app


def reviews(n, seed):
    """Half say their label. The others show it by punctuation, which the word scorer leaves out if groups are named."""
    rng, rows = random.Random(seed), []
    for i in range(n):
        label = rng.choice(["red", "green"])
        text = rng.choices(FILLER, k=14)
        if i % 2:
            text[::3] = [label] * 5
        else:
            text[::3] = ["[" if label == "red" else "]"] * 5
        rows.append({"text": " ".join(text), "label": label, "author": i, "is_valid": i >= 0.7 * n})
    return pd.DataFrame(rows)


NEW = reviews(300, seed=1)


@pytest.fixture(scope="module")
def folder(arch, tmp_path_factory):
    learn, folder = (
        make_quick_learner(arch, reviews(240, seed=0), {"bs": 32, "group_col": "author"}),
        tmp_path_factory.mktemp("fast"),
    )
    learn.fine_tune(0)
    learn.save_pretrained(folder / "model")
    learn.export_onnx(folder / "export")
    return folder


def test_the_encoder_reads_only_the_open_documents_and_the_score_stays(folder):
    learn = load_longdoc(folder / "model")
    full, calls = learn.predict_df(NEW), record_encoder_calls(learn.model)
    fast = learn.predict_df(NEW, fast=True)
    n_read, is_same = sum(len(ids) for ids, *_ in calls), np.isclose(fast.p_red, full.p_red, atol=1e-5)
    assert 0 < n_read <= is_same.sum() and n_read < 0.8 * len(NEW)
    assert (fast.prediction == NEW.label).mean() >= (
        full.prediction == NEW.label
    ).mean() - 0.02  # 72 rows set the margin
    alone = pd.concat([learn.predict_df(NEW[i : i + 1], fast=True) for i in range(10)])
    pd.testing.assert_frame_equal(alone, fast[:10], atol=1e-5)
    assert learn.evidence_df(NEW[:10], fast=True).label.tolist() == fast.prediction[:10].tolist()


def test_review_keeps_its_word(folder):
    answers = load_longdoc(folder / "model").predict_df(NEW, review=0.9, fast=True)
    unflagged = ~answers.needs_review
    assert unflagged.mean() > 0.3 and (answers.prediction == NEW.label)[unflagged].mean() >= 0.9


def test_the_export_the_server_and_the_command_agree_with_the_learner(folder):
    expected = load_longdoc(folder / "model").predict_df(NEW[:40], review=0.9, fast=True)
    NEW[:40].to_csv("new.csv", index=False)
    with TestClient(make_app(Predictor(folder / "export"), Limits()), base_url="http://127.0.0.1") as client:
        served = client.post("/predict", json={"texts": NEW.text[:40].tolist(), "review": 0.9, "fast": True}).json()
    found = [Predictor(folder / "export", fast=True).predict_df(NEW[:40], review=0.9), pd.DataFrame(served["answers"])]
    for name in ("model", "export"):
        said = longdoc("predict", folder / name, "new.csv", "--fast", "--review", 0.9, "--out", f"{name}.csv").stderr
        assert "With fast, the encoder reads about" in said
        found.append(pd.read_csv(f"{name}.csv"))
    for table in found:
        assert table.needs_review.tolist() == expected.needs_review.tolist()
        assert table.p_red.tolist() == pytest.approx(expected.p_red.tolist(), abs=1e-4)


@pytest.mark.slow
def test_an_encoder_that_adds_nothing_is_not_loaded(arch, monkeypatch):
    df = make_df(60, 500, longest=10)
    df["text"] += " " + df.label + " " + df.label + [f" {words(12, seed)}" for seed in df.index]
    learn = make_quick_learner(arch, df, {"bs": 32})
    learn.fine_tune(0, freeze_epochs=1)
    learn.save_pretrained("model")
    learn.export_onnx("export")
    df.to_csv("new.csv")
    monkeypatch.setattr("longdoc_fastai.predict.predictor._session", None)
    monkeypatch.setattr("longdoc_fastai.jobs.recipes.load_longdoc", None)
    for name in ("model", "export"):
        assert "reads no document" in longdoc("predict", name, "new.csv", "--fast", "--out", f"{name}.csv").stderr
        assert pd.read_csv(f"{name}.csv").prediction.tolist() == df.label.tolist()


def test_a_model_with_too_few_held_out_rows_reads_everything_and_says_so(arch):
    learn, texts = make_quick_learner(arch), make_df().text
    learn.fine_tune(0, freeze_epochs=1)
    with pytest.warns(UserWarning, match="fast changes nothing"):
        pd.testing.assert_frame_equal(learn.predict_df(texts, fast=True), learn.predict_df(texts))
