"""`explain` and `length_report`, against predictions on texts that are cut by hand."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import RegressionBlock
from fastai.metrics import F1Score, RocAucBinary, accuracy
from fastai.text.data import SortedDL
from fastai.torch_core import set_seed
from helpers import TINY_BERT, make_df, make_learner, quiet, record_encoder_calls, words
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from longdoc_fastai import ChunkedTextDataLoaders, Sections, longdoc_learner, strip_html
from longdoc_fastai.corpus.kinds import Numbers, OneLabel
from longdoc_fastai.model.backend import TorchBackend
from longdoc_fastai.model.classifier import ChunkedClassifier
from longdoc_fastai.model.encoders import load_encoder
from longdoc_fastai.model.heads import HEADS
from longdoc_fastai.predict.passages import ChunkEffects, all_effects
from longdoc_fastai.predict.pipeline import DocumentPipeline
from longdoc_fastai.text.inputs import how_read, is_unread

ROOM = 14  # the words in a chunk of `make_learner`
TARGETS = {
    "single": (make_df(n_classes=3), {}, "green"),
    "multi": (make_df().assign(label=["red;blue", "green", ""] * 6), {"label_delim": ";"}, "green"),
    "numbers": (
        make_df().assign(price=np.arange(18.0), year=np.arange(18.0) % 5),
        {"label_col": ["price", "year"], "y_block": RegressionBlock()},
        "year",
    ),
}


def predicted_score(learn, texts, label):
    table = learn.predict_df(texts)
    if f"p_{label}" in table:
        return torch.tensor(table[f"p_{label}"].to_numpy()).double().logit().numpy()
    return np.array(table.prediction.tolist())[:, 1]


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("pool", HEADS)
def test_a_score_is_what_the_prediction_loses_without_the_chunk(arch, pool, kind):
    df, data, label = TARGETS[kind]
    learn = make_learner(arch, df, data, pool=pool, dropout=True)
    learn.fit(1, 1e-3)
    parts = [words(ROOM, 1), "green " * (ROOM - 1) + "red", words(ROOM, 2), words(3, 3)]
    without = [" ".join(parts[:i] + parts[i + 1 :]) for i in range(4)]
    chunks = learn.explain(" ".join(parts), label).chunks
    expected = predicted_score(learn, [" ".join(parts)], label) - predicted_score(learn, without, label)
    np.testing.assert_allclose(chunks.sort_index().score, expected, atol=2e-5)
    assert np.abs(expected).max() > 2e-4
    assert chunks.sort_index().text.tolist() == parts and chunks.score.is_monotonic_decreasing
    with patch("longdoc_fastai.predict.pipeline.is_unread", return_value=False):  # to score an empty text
        alone = np.subtract(*predicted_score(learn, [parts[1], ""], label))
    np.testing.assert_allclose(learn.explain(parts[1], label).chunks.score, [alone], atol=2e-5)


@pytest.mark.parametrize("pool", HEADS)
def test_the_strongest_of_many_chunks_is_found_and_measured(arch, pool):
    torch.manual_seed(0)
    head, vectors = HEADS[pool](16, 1).eval(), torch.randn(120, 16)
    model = ChunkedClassifier(load_encoder(arch), n_out=1)
    model.head, backend = head, TorchBackend(model, torch.device("cpu"))
    vectors[77] *= 12

    def score(documents):
        return head(documents, torch.ones(documents.shape[:2], dtype=torch.bool))[:, 0]

    with torch.no_grad():
        expected = torch.cat([score(vectors[None]) - score(vectors[None, torch.arange(120) != i]) for i in range(120)])
    effects = ChunkEffects(DocumentPipeline(None, backend, Numbers(1)), None, vectors.numpy())
    found = torch.from_numpy(all_effects(effects, 0, backend.head_gradient, most_work=0))
    strongest = found.abs().argmax()
    assert strongest == expected.abs().argmax() or pool == "transformer"  # where the shift of positions can outweigh it
    torch.testing.assert_close(found[strongest], expected[strongest], atol=1e-5, rtol=1e-3)


def test_the_estimate_follows_the_measured_effects(arch):
    torch.manual_seed(0)
    model = ChunkedClassifier(load_encoder(arch), n_out=2, pool="attention")
    backend, vectors = TorchBackend(model, torch.device("cpu")), torch.randn(200, model.width).numpy()
    effects = ChunkEffects(DocumentPipeline(None, backend, OneLabel(2, ["a", "b"])), None, vectors)
    assert np.corrcoef(effects.measured(range(200), 0), effects.estimated(0, backend.head_gradient))[0, 1] > 0.95


def planted(rng, label):
    filler = ["The café opens at nine.", "A naïve résumé arrived 😀.", "It rained.\r\n", "We met in Zürich on Monday."]
    sentence = {"lease": "The tenant must pay the rent.", "note": "The patient has a high fever."}[label]
    sentences = rng.choices(filler, k=30)
    sentences.insert(rng.randrange(31), sentence)
    return {"text": " ".join(["Déjà vu 🎉.\r\n", *sentences]), "label": label, "sentence": sentence}


@pytest.mark.slow
def test_the_top_chunk_holds_the_planted_sentence():
    set_seed(0)
    rng = random.Random(0)
    df = pd.DataFrame(planted(rng, label) for label in ["lease", "note"] * 50)
    dls = ChunkedTextDataLoaders.from_df(df[:80], valid_pct=0, arch=TINY_BERT, chunk_len=40, boundary="sentence", bs=4)
    learn = quiet(longdoc_learner(dls))
    learn.fine_tune(3)
    hits = 0
    for text, sentence in zip(df.text[80:], df.sentence[80:], strict=True):
        chunks = learn.explain(text).chunks
        assert len(chunks) >= 5 and all(text[row.start : row.end] == row.text for row in chunks.itertuples())
        hits += sentence in chunks.text.iloc[0]
    assert hits >= 18


@pytest.fixture(scope="module", params=[0, 3], ids=["plain", "overlap"])
def tiny_learner(request):
    return make_learner(TINY_BERT, data={"chunk_len": 10, "overlap": request.param})


PIECES = ["rent", "café", "e\u0301te", "😀", "\r\n", "東京", "[SEP]", "\x00", "\ud83d", "\u200b", "<b>", ""]


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map(" ".join), max_size=3))
def test_offsets_give_the_tokens_of_each_chunk(tiny_learner, sections):
    chunker = tiny_learner.dls.train_ds.tls[0].tfms.fs[-1].chunker
    text = sections[0] if len(sections) == 1 else Sections(sections)
    assume(not is_unread(chunker, how_read(chunker, chunker.cut(text), chunker.cleaned(text))))
    explanation, document = tiny_learner.explain(text), chunker.cut(text)
    assert explanation.text == text and not explanation.is_cleaned
    for row, (first, last) in zip(explanation.chunks.sort_index().itertuples(), document.spans, strict=True):
        assert (sections or [""])[getattr(row, "section", 0)][row.start : row.end] == row.text
        spelt = chunker.tokenizer.decode(document.ids[first:last]).replace("##", "").replace(" ", "")
        assert chunker.tokenizer.decode(chunker.cut(row.text).ids).replace(" ", "") == spelt
    (explanation._repr_html_() + repr(explanation)).encode()


def test_cleaned_text_and_unread_text_are_named(arch):
    with pytest.warns(UserWarning, match="max_chunks=2"):
        learn = make_learner(arch, data={"clean": strip_html, "max_chunks": 2, "keep": "head_tail"})
    with pytest.warns(UserWarning, match="max_chunks=2"):
        explanation = learn.explain(f"<p>{words(3 * ROOM - 1)} <b>red</b></p>")
    assert explanation.is_cleaned and explanation.text == f"{words(3 * ROOM - 1)} red"
    assert explanation.chunks.end.max() == len(explanation.text) and len(explanation.chunks) == 2
    for shown in (repr(explanation), explanation._repr_html_()):
        assert "after cleaning" in shown and "14 tokens unread" in shown
    assert not learn.explain("red").is_cleaned


def test_explaining_encodes_once_and_changes_nothing(arch):
    learn, text = make_learner(arch, dropout=True), words(10 * ROOM)
    calls, state = record_encoder_calls(learn.model), torch.get_rng_state()
    explanation = learn.explain(text)
    assert sum(len(ids) for ids, _, _ in calls) == 10
    assert torch.equal(state, torch.get_rng_state()) and learn.model.training
    assert all(parameter.grad is None for parameter in learn.model.parameters())
    label, index, probabilities = learn.predict(text)
    assert explanation.label == label and explanation.value == pytest.approx(float(probabilities[index]), abs=1e-6)
    with ThreadPoolExecutor(3) as threads:
        assert all(other.chunks.equals(explanation.chunks) for other in threads.map(learn.explain, [text] * 3))
    assert learn.explain(make_df().iloc[0]).text == make_df().text[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((["a", "b"],), "one document"), ((None,), "text is missing"), (("a", "gren"), "Did you mean 'green'")],
)
def test_bad_input_to_explain(arch, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_learner(arch).explain(*arguments)


@pytest.mark.parametrize("pool", ["mean", "lstm"])
def test_the_length_report_equals_predictions_on_cut_texts(arch, pool):
    df = make_df(12, 24, longest=100)
    learn = make_learner(arch, df, pool=pool, metrics=[accuracy, RocAucBinary()], dropout=True)
    learn.fit(1, 1e-3)
    valid, calls = df[df.is_valid], record_encoder_calls(learn.model)
    report, lengths = learn.length_report(), valid.text.str.split().str.len()
    assert sum(len(ids) for ids, _, _ in calls) == np.ceil(lengths / ROOM).sum()

    def expected(texts):
        table, labels = learn.predict_df(texts), valid.label[texts.index]
        right = np.where(labels == "red", table.p_red, table.p_green)
        return pytest.approx([(table.prediction == labels).mean(), -np.log(right).mean()], abs=1e-5)

    assert report.by_reading.index.tolist() == ["1", "2", "4", "all"]
    for n, row in zip((1, 2, 4, 8), report.by_reading.to_dict("records"), strict=True):
        assert [row["accuracy"], row["loss"]] == expected(valid.text.str.split().str[: n * ROOM].str.join(" "))
        assert row["share of text"] == pytest.approx(lengths.clip(upper=n * ROOM).sum() / lengths.sum())
    assert report.by_reading.roc_auc_score["all"] == pytest.approx(learn.final_record[-1])
    assert report.by_length.documents.sum() == 24 and len(report.by_length) == 4
    for name, row in report.by_length.iterrows():
        assert [row.accuracy, row.loss] == expected(valid.text[lengths.between(*map(int, name.split(" to ")))])


@pytest.mark.parametrize(("kind", "metric"), [("single", "accuracy"), ("multi", "micro_f1"), ("numbers", "mae")])
def test_a_length_report_for_each_kind_of_target(arch, kind, metric):
    df, data, _ = TARGETS[kind]
    learn = make_learner(arch, df, data)
    report = learn.length_report(learn.dls.test_dl(df, with_labels=True), n_groups=2)
    assert report.metric == metric and report.by_length[metric].notna().all() and "<img" in report._repr_html_()
    assert learn.length_report().by_reading.loss["all"] == pytest.approx(learn.validate()[0], rel=1e-5)
    with pytest.raises(ValueError, match="needs labels"):
        learn.length_report(learn.dls.test_dl(df))


def test_a_length_report_with_a_sorting_loader_and_metrics_of_one_name(arch):
    learn = make_learner(arch, make_df(12, 24), metrics=[F1Score(average="macro"), F1Score(average="micro")])
    lengths = [-len(x) for x, _ in learn.dls.valid_ds]
    sorting = SortedDL(learn.dls.valid_ds, res=lengths, val_res=lengths, bs=4, num_workers=0)
    found = learn.length_report(sorting).by_length
    pd.testing.assert_frame_equal(found, learn.length_report().by_length, atol=1e-5)
    assert found.columns.tolist() == ["documents", "f1_score", "f1_score (2)", "loss"]
