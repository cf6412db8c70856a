"""A model that goes on without its earlier rows learns the new ones, and keeps what it knew."""

import random

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_BERT, make_quick_learner, quiet
from office import BOILERPLATE, CLAUSES
from targets import noisy_df, trained
from test_cli import longdoc

from longdoc_fastai import continue_longdoc, load_longdoc

NAMES = [
    "oak",
    "elm",
    "ash",
    "pine",
    "birch",
    "maple",
    "cedar",
    "willow",
    "beech",
    "larch",
    "alder",
    "hazel",
    "rowan",
    "yew",
    "lime",
    "plane",
    "fir",
    "spruce",
]


def contracts(n, seed):
    rng, rows = random.Random(seed), []
    for number in range(n):
        label = list(CLAUSES)[number % 2]
        sentences = [CLAUSES[label], " ".join(rng.sample(NAMES, 5)) + ".", *rng.sample(BOILERPLATE, 2)]
        rows.append({"text": " ".join(rng.sample(sentences, 4)), "label": label})
    return pd.DataFrame(rows)


def gone_on(folder, rows, **options):
    (learn := quiet(continue_longdoc(folder, rows, **options))).fine_tune(0)
    return learn


def test_five_corrections_of_one_class_are_learnt_and_the_rest_is_kept():
    contracts(60, seed=0).to_csv("first.csv")
    longdoc("train", "first.csv", "--arch", TINY_BERT, "--out", "model", "--epochs", 0, "--part-copies", "--bs", 32)
    new, corrected = contracts(120, seed=1), contracts(10, seed=2)[::2]
    corrected = corrected.assign(text="Secured by a mortgage at interest. " + corrected.text, label="loan")
    corrected.to_csv("corrected.csv")
    assert set(load_longdoc("model").predict_df(corrected).prediction) == {"lease"}
    longdoc("train", "corrected.csv", "--from", "model", "--out", "next", "--epochs", 0)
    after = load_longdoc("next")
    assert set(after.predict_df(corrected).prediction) == {"loan"}
    assert (after.predict_df(new).prediction == new.label).mean() > 0.95


@pytest.mark.slow
def test_other_answers_to_the_same_documents_add_to_the_model_and_get_no_score(arch):
    df, options = noisy_df(60).drop(columns="is_valid"), {"valid_col": None, "valid_pct": 0, "bs": 32}
    options |= {"label_col": ["label", "shade"], "vocab": {"shade": ["dark", "none"]}}
    (first := make_quick_learner(arch, df.assign(shade=None), options)).fine_tune(0)
    first.save_pretrained("model")
    second, new = gone_on("model", df.assign(label=None), bs=32), noisy_df(60, seed=5)
    before, after = first.predict_df(new), second.predict_df(new)
    assert (after.prediction_label == before.prediction_label).mean() > 0.9
    (anew := make_quick_learner(arch, df, options)).fine_tune(0)
    is_blue = new.text.str.contains("blue")
    found, best = (((one.prediction_shade == "dark") == is_blue).mean() for one in (after, anew.predict_df(new)))
    assert found > max(best - 0.06, 0.85)
    assert not len(second.current_record().current_rows)


def test_only_new_documents_are_scored_and_with_all_rows_it_is_fitted_anew(arch):
    trained(arch, "single").save_pretrained("model")
    earlier, new = noisy_df(180)[:60].drop(columns="is_valid"), noisy_df(20, seed=9).drop(columns="is_valid")
    learn = gone_on("model", pd.concat([earlier[:10], new], ignore_index=True), bs=32)
    assert 10 <= len(learn.evaluate().documents) <= 20 and min(learn.evaluate().documents) >= 10
    learn.save_pretrained("next")
    assert continue_longdoc("next", new).corpus.n_missing_documents == pytest.approx(60, abs=3)
    assert continue_longdoc("next", pd.concat([earlier, new])).corpus.n_missing_documents == 0


def test_numbers_keep_their_scale(arch):
    (first := trained(arch, "regression")).save_pretrained("model")
    new = noisy_df(60, seed=5).drop(columns="is_valid")
    later = gone_on("model", new[new["size"] == 3][:4])
    before, after = (np.array(one.predict_df(new).prediction.tolist()) for one in (first, later))
    assert (abs(after - before).mean(axis=0) < 0.3 * before.std(axis=0)).all()
