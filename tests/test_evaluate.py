"""`learn.evaluate`, against scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CUES, make_quick_learner
from sklearn import metrics
from targets import KINDS, noisy_df, trained

from longdoc_fastai import load_longdoc

TEST = noisy_df(50, seed=1).rename(index=lambda i: f"doc{i}")


def true_and_given(kind, df, table):
    if kind == "questions":
        pairs = [(f"{name}_" + df[name], f"{name}_" + table[f"prediction_{name}"]) for name in ("label", "shade")]
        true, given = map(pd.concat, zip(*pairs, strict=True))
        return true[true.notna().to_numpy()], given[true.notna().to_numpy()]
    if kind == "single":
        return df.label, table.prediction
    labels = CUES if kind == "flags" else sorted(CUES)
    return df[labels], np.array([[label in row for label in labels] for row in table.prediction])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", list(KINDS)[:4])
def test_the_figures_equal_scikit_learns(arch, kind):
    learn = trained(arch, kind)
    for df in (noisy_df(120, seed=2), TEST):
        found, (true, given) = learn.evaluate(df), true_and_given(kind, df, learn.predict_df(df))
        is_multi = learn.target.has_threshold
        assert found.summary[learn.target.metric] == pytest.approx(metrics.f1_score(true, given, average="micro"))
        assert found.summary.macro_f1 == pytest.approx(metrics.f1_score(true, given, average="macro"))
        assert found.summary["exact_match" if is_multi else "accuracy"] == pytest.approx(
            metrics.accuracy_score(true, given)
        )
        expected = metrics.precision_recall_fscore_support(
            true, given, labels=None if is_multi else learn.target.labels
        )
        assert found.per_label.columns.tolist() == ["precision", "recall", "f1", "support"]
        np.testing.assert_allclose(found.per_label.T, expected)
        assert len(found.errors) == (np.asarray(true) != np.asarray(given)).sum() > 0
        assert found.errors.confidence.is_monotonic_decreasing and set(found.errors.index) <= set(df.index)
        scores = found.comparison.iloc[0]
        assert (
            scores["commonest label"] < scores.low < scores.model < scores.high and scores["words alone"] > scores.low
        )
    if kind == "single":
        assert found.confusion[None].to_numpy().tolist() == metrics.confusion_matrix(true, given).tolist()
        assert scores["commonest label"] == (true == true.mode()[0]).mean()
        assert scores.high - scores.low == pytest.approx(
            3.92 * (scores.model * (1 - scores.model) / 50) ** 0.5, rel=0.2
        )


def test_numbers(arch):
    learn = trained(arch, "regression")
    found, pair = learn.evaluate(TEST), (TEST[["red", "size"]], learn.predict_df(TEST).prediction.tolist())
    expected = [metrics.mean_absolute_error(*pair), metrics.root_mean_squared_error(*pair), metrics.r2_score(*pair)]
    assert found.summary[["mae", "rmse", "r2"]].tolist() == pytest.approx(expected, rel=1e-5)
    assert found.errors.error.is_monotonic_decreasing and "the mean" in found._repr_html_()


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_reads_a_file_and_knows_the_rows_that_it_has_met(arch, kind):
    learn = trained(arch, kind)
    learn.save_pretrained("model")
    TEST.to_csv("test.csv")
    loaded = load_longdoc("model")
    pd.testing.assert_series_equal(loaded.evaluate("test.csv").summary, learn.evaluate(TEST).summary, atol=1e-6)
    partly_known = loaded.evaluate(noisy_df(70))
    assert (
        partly_known.documents == list(range(60, 70)) and "60 other document(s) are left out" in partly_known.notes[0]
    )
    np.testing.assert_array_equal(partly_known.outputs, learn.evaluate().outputs[:10])
    with pytest.raises(ValueError, match="no labelled rows"):
        loaded.evaluate()


def test_other_columns_folders_and_mistakes(arch):
    learn = trained(arch, "single")
    expected = learn.evaluate(TEST).summary.accuracy
    renamed = TEST.rename(columns={"text": "body", "label": "kind"})
    assert learn.evaluate(renamed, text_col="body", label_col="kind").summary.accuracy == expected
    for name, row in TEST.iterrows():
        Path("in", row.label).mkdir(parents=True, exist_ok=True)
        Path("in", row.label, f"{name}.txt").write_text(row.text)
    assert learn.evaluate("in").summary.accuracy == expected
    assert learn.evaluate(TEST[["label"]].assign(file=TEST.index), folder="in").summary.accuracy == expected
    with pytest.raises(ValueError, match="'doc0'.*'pink'"):
        learn.evaluate(TEST.assign(label="pink"))
    with pytest.raises(ValueError, match="no column 'label'"):
        learn.evaluate(TEST[["text"]])


def test_it_follows_the_model_as_it_changes(arch):
    learn = make_quick_learner(arch, noisy_df(80))
    before = learn.evaluate().outputs
    learn.fit(1, 1e-2)
    np.testing.assert_allclose(after := learn.evaluate().outputs, learn.get_preds()[0], atol=1e-5)
    assert not np.allclose(after, before, atol=1e-3)
