"""`review=` and `evidence_df`: which answers to check, and where they are said."""

import numpy as np
import pandas as pd
import pytest
from helpers import CUES, make_quick_learner, record_encoder_calls, words
from hypothesis import given
from hypothesis import strategies as st
from targets import KINDS, noisy_df, trained
from test_cli import longdoc

from longdoc_fastai import Sections, load_learner, load_longdoc
from longdoc_fastai.corpus.kinds import SeveralLabels
from longdoc_fastai.predict.review import Bounds, outlooks_of
from longdoc_fastai.storage.record import ScoredRows
from longdoc_fastai.text.chunks import sentences_around

TEST = noisy_df(300, seed=1)


@pytest.mark.parametrize("n_rows", [60, 200, 2000])
def test_the_cut_allows_for_how_few_the_rows_are(n_rows):
    """Confidences are uniform from 0.8 to 1 and true, so above a cut the share that is right is known."""
    rng = np.random.default_rng(0)
    draws = rng.uniform(0.8, 1, (200, n_rows))
    cuts = np.array([Bounds.of(sure, rng.random(n_rows) < sure).cut(0.95) for sure in draws])
    assert np.mean((cuts + 1) / 2 < 0.95) < 0.1 and (n_rows < 2000 or np.median(cuts) < 0.94)


def test_the_promise_holds_on_new_rows_and_is_saved(arch):
    learn = trained(arch, "single")
    table = learn.predict_df(TEST, review=0.8)
    assert table.columns.tolist() == [*learn.predict_df(TEST[:1]).columns, "confidence", "needs_review"]
    is_right = table.prediction == TEST.label
    assert 0.05 < table.needs_review.mean() < 0.8 and is_right[~table.needs_review].mean() >= 0.8
    assert table.confidence[table.needs_review].max() < table.confidence[~table.needs_review].min()
    learn.save_pretrained("model")
    learn.export("model.pkl")
    for again in (load_longdoc("model"), load_learner("model.pkl")):
        pd.testing.assert_frame_equal(again.predict_df(TEST, review=0.8), table, atol=1e-5)


def test_with_several_answers_each_has_its_mark(arch):
    table = trained(arch, "multi").predict_df(TEST, review=0.8)
    is_right = [set(found) == set(true.split(";")) for found, true in zip(table.prediction, TEST.tags, strict=True)]
    assert table.needs_review.tolist() == list(map(bool, table.labels_to_review)) and not table.needs_review.all()
    assert np.mean(is_right, where=~table.needs_review.to_numpy()) >= 0.8
    table = trained(arch, "questions").predict_df(TEST, review=0.9)
    assert table.needs_review.equals(table.needs_review_label | table.needs_review_shade)
    assert table.needs_review_label.mean() > table.needs_review_shade.mean()


def rare_labels(n, rng):
    """Twenty labels that one document in thirty has, and true probabilities that rarely pass 0.9."""
    probabilities = np.where(rng.random((n, 20)) < 0.05, rng.uniform(0.2, 0.92, (n, 20)), 0.005)
    return ScoredRows.of(probabilities, (rng.random((n, 20)) < probabilities).astype(float))


@pytest.mark.parametrize("share", [0.8, 0.95])
def test_easy_negatives_do_not_fill_the_figure_for_the_given_labels(share):
    rng, target = np.random.default_rng(0), SeveralLabels(20, list(range(20)))
    (outlook,), new = outlooks_of([share], rare_labels(1500, rng), target, lambda p: p > 0.5), rare_labels(8000, rng)
    is_given, is_true = new.outputs > 0.5, new.targets > 0
    unflagged = ~outlook.cuts.flags(np.maximum(new.outputs, 1 - new.outputs), ~is_given)
    assert is_true[is_given].mean() < 0.75 and (~is_true)[~is_given & unflagged].mean() >= share
    assert is_true[is_given & unflagged].mean() >= share if share == 0.8 else not (is_given & unflagged).any()
    assert outlook.missed == pytest.approx((is_true & ~is_given & unflagged).sum() / is_true.sum(), abs=0.04)
    assert f"{outlook.missed:.0%} of all true labels are missed" in outlook.in_words(share, target)


def test_what_the_rows_cannot_support_is_marked_and_explained(arch):
    learn = trained(arch, "single")
    with pytest.warns(UserWarning, match="120 held-out documents support at most 0.[89]"):
        assert learn.predict_df(TEST[:9], review=0.999).needs_review.all()
    learn.save_pretrained("model", with_validation=False)
    with pytest.warns(UserWarning, match="no validation rows"):
        assert load_longdoc("model").predict_df(TEST[:9], review=0.5).needs_review.all()
    assert learn.predict_df([], review=0.8).columns[-1] == "needs_review"
    for one, share in ((learn, 95), (learn, True), (trained(arch, "regression"), 0.9)):
        with pytest.raises(ValueError, match="review"):
            one.predict_df("red", review=share)


def test_an_unfamiliar_document_is_marked_however_sure_the_model_is(arch):
    strange = [
        "w1 red w2 . " + " ".join(f"w{10 + i % 30}" for i in range(40)),
        "w1 red w2 " + "qq w9 w9 " * 30,
        ".",
        "w1 red " * 50,
    ]
    table = trained(arch, "single").predict_df([*strange, "w1 red w2 . w3 w4 w5 w1 w2 ."], review=0.6)
    assert table.needs_review.tolist() == [True] * 4 + [False] and (table.confidence[:4] == 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_evidence_is_the_sentence_behind_each_answer_from_one_pass(arch, kind):
    learn, df = trained(arch, kind), TEST[:20].rename(index=lambda i: f"doc{i}")
    df = df.assign(text=df.text.str.replace(" . ", " .\f"))
    calls = record_encoder_calls(learn.model)
    found = learn.evidence_df(df)
    n_read, table = sum(len(ids) for ids, _, _ in calls), learn.predict_df(df)
    learn.model.encoder._forward_pre_hooks.clear()
    assert n_read <= table.n_chunks.sum() + 1
    columns = ["document", "label", "probability", "page", "start", "end", "passage", "score", "p_evidence"]
    assert found.columns.tolist() == columns and found.p_evidence.isna().all() == (kind in ("single", "regression"))
    for row in found.itertuples():
        text, answers = df.text[row.document], table.loc[row.document]
        assert row.passage == text[row.start : row.end] and row.page == text[: row.start].count("\f") + 1
        assert row.passage.endswith(".") and text[: row.start][-1:] in ("", "\f")
        label = (row.label, answers[f"prediction_{row.label}"]) if kind == "questions" else row.label
        effects = learn.explain(text, label).chunks.score
        assert abs(row.score - effects[: len(effects) if row.p_evidence > 0 else 1].to_numpy()).min() < 1e-4
        if kind != "regression":
            assert row.probability == pytest.approx(answers[f"p_{'_'.join(np.atleast_1d(label))}"], abs=1e-5)
    if kind == "questions":
        assert len(found) == 20 + (table.prediction_shade != "none").sum()
    elif kind != "regression":
        assert found.label.tolist() == table.prediction.explode().dropna().tolist()
        assert (
            np.mean(
                [
                    row.passage == f"w1 {row.label} w2 ."
                    for row in found.itertuples()
                    if row.label in df.text[row.document]
                ]
            )
            > 0.8
        )


def test_a_long_document_sections_and_several_passages(arch):
    learn = trained(arch, "single")
    filler = " ".join(f"{words(5, seed)} ." for seed in range(300))
    text = f"{filler} w1 red w2 . {filler} w3 red w2 . {filler}"
    found = learn.evidence_df(text, top=3).sort_values("start")
    assert len(found) == 3 and (found.start[1:].to_numpy() >= found.end[:-1].to_numpy()).all()
    assert found.score.max() == pytest.approx(learn.explain(text).chunks.score.max(), abs=1e-4)
    row = learn.evidence_df(Sections(["w1 w2 w3 .", f"w4 w5 . w1 {CUES[1]} w2 ."])).iloc[0]
    assert (row.section, row.passage) == (1, "w1 green w2 .")
    assert len(make_quick_learner(arch).evidence_df(["red", "green"], top=2)) == 2 and learn.evidence_df([]).empty


@given(st.text("aB .\n\f;", max_size=60), st.integers(0, 60), st.integers(1, 20))
def test_sentences_cover_their_chunk_and_cut_no_word(text, start, length):
    end = min(start + length, len(text))
    spans = sentences_around(text, start, end) if start < end else []
    assert all(any(a <= i < b for a, b in spans) for i in range(start, end) if not text[i].isspace())
    assert all(not text[a - 1 : a].strip() and not text[b : b + 1].strip() for a, b in spans)


@pytest.mark.slow
def test_a_label_that_goes_by_unflagged_is_named_wherever_a_reviewer_looks(arch):
    df = noisy_df(240).assign(tags=lambda df: [[cue for cue in CUES if cue in text] for text in df.text])
    df["tags"] = [[*tags, "rare"] if row in (5, 15, 25) else tags for row, tags in enumerate(df.tags)]
    learn = make_quick_learner(
        arch, df.drop(columns="is_valid"), {"label_col": "tags", "valid_col": None, "valid_pct": 0}
    )
    learn.fine_tune(0)
    assert "does not hold for 'rare':" in learn.predict_df(TEST[:5], review=0.95).attrs["review"]
    assert "does not hold for 'rare':" in learn.evaluate().review_note
    learn.save_pretrained("model"), TEST[:5].to_csv("new.csv")
    assert "'rare'" in longdoc("predict", "model", "new.csv", "--out", "a.xlsx", "--review", 0.95).stderr
    sheet = pd.read_excel("a.xlsx")
    assert set(sheet.dropna(subset="caution").question) == {"rare"}


@pytest.mark.sweep
@pytest.mark.parametrize("fast", [False, True])
def test_a_saved_model_reviews_without_labels_at_its_threshold_and_with_them_at_any(arch, fast):
    trained(arch, "multi").save_pretrained("model")
    load_longdoc("model").save_pretrained("again")
    expected = trained(arch, "multi").predict_df(TEST, review=0.805, fast=fast).needs_review
    assert not expected.all()
    for share in (0.801, 0.805):
        assert load_longdoc("again").predict_df(TEST, review=share, fast=fast).needs_review.equals(expected)
    alone, with_table = load_longdoc("again"), load_longdoc("again", noisy_df(180))
    alone.threshold = with_table.threshold = 0.9
    with pytest.warns(UserWarning, match="another threshold"):
        assert alone.predict_df(TEST, review=0.5, fast=fast).needs_review.all()
    assert not with_table.predict_df(TEST, review=0.5, fast=fast).needs_review.all()
