"""The sentence scorer, its evidence, and `find_passages`."""

import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_BERT, make_quick_learner, quiet
from office import write_pdf
from safetensors.numpy import load_file
from test_cli import longdoc

from longdoc_fastai import (
    ChunkedTextDataLoaders,
    Predictor,
    Sections,
    continue_longdoc,
    find_passages,
    load_longdoc,
    longdoc_learner,
    set_seed,
)
from longdoc_fastai.scoring.features import bucket_counts, pieces_of, plain_tokens, sentences_of
from longdoc_fastai.text.tokens import DocumentTokenizer

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
QUESTIONS = {"pets": "The tenant may keep pets.", "sublet": "The tenant may sublet the flat."}
CLAUSES = {
    ("pets", "yes"): "The tenant is welcome to keep pets",
    ("pets", "no"): "The tenant must never bring animals",
    ("sublet", "yes"): "The tenant is welcome to sublet rooms",
    ("sublet", "no"): "The tenant must never take lodgers",
}
FILLER = [
    "rent",
    "month",
    "account",
    "door",
    "window",
    "garden",
    "notice",
    "letter",
    "repair",
    "water",
    "heating",
    "key",
]


def lease(number):
    rng = random.Random(number)

    def sentence(start):
        return f"{start} {' '.join(rng.choices(FILLER, k=14))}."

    row = {"pets": ["yes", "no", "none"][number % 3], "sublet": ["yes", "no", "none"][number // 3 % 3]}
    evidence = {name: sentence(CLAUSES[name, answer]) for name, answer in row.items() if answer != "none"}
    sentences = [sentence("The tenant pays") for _ in range(12)] + list(evidence.values())
    rng.shuffle(sentences)
    return row | {"text": " ".join(sentences[:7]) + "\f" + " ".join(sentences[7:]), "evidence": evidence}


TRAIN, NEW = (pd.DataFrame(map(lease, numbers)) for numbers in (range(18), range(100, 127)))


@cache
def train_rows(marks="all"):
    set_seed(0)
    df = TRAIN.copy()
    if marks == "some":
        df["evidence"] = [dict(list(cell.items())[: i % 2]) for i, cell in enumerate(df.evidence)]
    data = {"label_col": list(QUESTIONS), "absent": "none", "valid_pct": 0, "chunk_len": 48, "bs": 18}
    dls = ChunkedTextDataLoaders.from_df(df, arch=TINY_BERT, evidence_col=marks and "evidence", **data)
    learn = quiet(longdoc_learner(dls, descriptions=QUESTIONS))
    learn.fine_tune(0)
    return learn


def accuracy(model):
    table = model.predict_df(NEW)
    return np.mean([table[f"prediction_{name}"] == NEW[name] for name in QUESTIONS])


@pytest.mark.sweep
@pytest.mark.parametrize("marks", ["all", "some", None])
def test_a_few_documents_teach_the_answers_and_where_they_are(marks):
    learn = train_rows(marks)
    found = learn.evidence_df(NEW)
    is_true = [row.passage == NEW.evidence[row.document].get(row.label) for row in found.itertuples()]
    assert (
        accuracy(learn) > 0.9 and np.mean(is_true) > 0.9 and len(found) > 30 and found.p_evidence.between(0.2, 1).all()
    )
    assert all(row.passage == NEW.text[row.document][row.start : row.end] for row in found.itertuples())


def test_an_improbable_passage_is_shown_only_on_request():
    learn = train_rows()
    likely, nearest = learn.evidence_df(NEW, top=3), learn.evidence_df(NEW, top=3, nearest=True)
    assert (
        len(nearest) == 27 * 2 * 3 and len(likely) == (nearest.p_evidence[nearest.answer != "none"] >= 0.2).sum() < 60
    )
    assert nearest.p_evidence[nearest.answer == "none"].max() < 0.2 and "answer" not in likely


def test_a_passage_is_found_across_chunks_overlaps_and_sections():
    learn, row = train_rows(), NEW.iloc[8]
    (found,) = (
        learn.evidence_df(Sections(["A short preamble", *row.text.split("\f")])).query("label == 'pets'").itertuples()
    )
    assert row.text.split("\f")[found.section - 1][found.start : found.end] == row.evidence["pets"]
    learn.save_pretrained("model")
    for setting in ({"overlap": 9}, {"max_chunks": 100, "keep": "spread"}):
        loaded = load_longdoc("model")
        vars(loaded.chunker).update(setting)
        assert loaded.evidence_df(row.text).set_index("label").passage["pets"] == row.evidence["pets"]


def test_a_passage_does_not_span_unread_text():
    train_rows().save_pretrained("model")
    loaded = load_longdoc("model")
    loaded.chunker.max_chunks, loaded.chunker.keep = 2, "head_tail"
    with pytest.warns(UserWarning, match="max_chunks"):
        assert loaded.evidence_df(" ".join(NEW.text), top=3, nearest=True).passage.map(len).max() < 500


def test_leaving_a_chunk_out_is_leaving_out_its_sentences():
    learn = train_rows()
    scorer, rows = learn.model.blend.finder, learn.chunker.rows(learn.chunker.cut(NEW.text[8] + NEW.text[0]))
    spans, scores, of_words = scorer.find(rows)
    chunks = np.array([(start + end - 1) // 2 // rows.shape[1] for start, end in spans])
    expected = [scorer.reader.scores(scores[chunks != chunk], of_words[chunks != chunk]) for chunk in range(len(rows))]
    np.testing.assert_allclose(scorer.without_each(rows)[:, 0], expected, atol=1e-5)


def test_explain_shows_every_question_and_the_whole_document():
    row = NEW.iloc[5]  # which has no pets, and says nothing of subletting
    text = f"<b>Lease</b> {row.text}"
    explanation = train_rows().explain(text)
    assert explanation.answers.answer.tolist() == [row.pets, row.sublet]
    page = explanation._repr_html_()
    assert "&lt;b&gt;Lease" in page and all(
        sentence.strip() in page for sentence in row.text.replace("\f", " ").split(".")
    )
    assert (
        "Probably the evidence, on page" in page
        and "The nearest passage" in repr(explanation)
        and QUESTIONS["pets"] in page
    )
    assert train_rows().explain(text, "pets").answers is None


@pytest.mark.slow
def test_it_is_exported_needs_no_torch_and_goes_on_with_its_questions():
    pytest.importorskip("onnxscript")
    learn = train_rows()
    learn.save_pretrained("model"), learn.export_onnx("export")
    expected = learn.evidence_df(NEW, nearest=True)
    pd.testing.assert_frame_equal(Predictor("export").evidence_df(NEW, nearest=True), expected, atol=1e-3)
    code = "import sys; from longdoc_fastai import Predictor, find_passages; text = sys.argv[1]\n"
    code += "print(len(Predictor('export').evidence_df(text)), len(find_passages(text, ['pets'])) > 0)\n"
    code += "print('torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code, NEW.text[8]], capture_output=True, text=True)
    assert run.stdout.split() == ["2", "True", "False"], run.stderr

    NEW[["text"]].to_csv("new.csv")
    longdoc("predict", "model", "new.csv", "--out", "answers.xlsx", "--nearest", "--top", 1)
    assert sorted(pd.read_excel("answers.xlsx", "Passages").p_evidence) == pytest.approx(
        sorted(expected.p_evidence), abs=1e-3
    )
    again = quiet(continue_longdoc("model", TRAIN, bs=18))
    again.fine_tune(0)
    assert again.descriptions == QUESTIONS and accuracy(again) > 0.9


@pytest.mark.parametrize("n_sharing", [4, 5])
def test_only_stems_that_five_documents_share_are_stored(arch, n_sharing):
    texts = [f"w{i % 8} w{i // 8} red . " + "w20 w31 w22" * (i < n_sharing) for i in range(24)]
    df = pd.DataFrame({"text": texts, "label": ["red", "green"] * 12, "is_valid": False})
    learn = make_quick_learner(arch, df, {"bs": 24})
    learn.fine_tune(0, freeze_epochs=1)
    learn.save_pretrained("model")
    secret = bucket_counts(sentences_of(*plain_tokens("w20 w31 w22")[:2])).indices
    assert np.isin(secret, load_file("model/words.safetensors")["sentences.buckets"]).tolist() == [n_sharing == 5] * 5


@pytest.mark.sweep
@pytest.mark.parametrize("name", [TINY_BERT, MULTILINGUAL, "FacebookAI/roberta-base"])
def test_every_kind_of_tokenizer_gives_the_same_stems(name):
    tokenizer, text = (
        DocumentTokenizer(name),
        "The Subtenant shall (irrevocably) indemnify us for 30 days. Ask Okonkwo!",
    )
    ids = np.array([*tokenizer.prefix, *tokenizer.encode(text)[0], *tokenizer.suffix, -1])
    assert (
        sentences_of(pieces_of(tokenizer), ids).stems.tolist() == sentences_of(*plain_tokens(text)[:2]).stems.tolist()
    )


CHINESE = [
    "承租人应当在每个月的第一天通过银行转账向出租人支付当月的全部租金和费用。",
    "未经出租人事先书面同意，承租人不得将房屋的全部或者任何部分转租给他人。",
    "出租人负责房屋主体结构的维修，并且应当在收到通知以后十天以内开始进行维修。",
]


def test_chinese():
    found = find_passages("".join(CHINESE), {"转租": "可以转租吗？", "维修": "谁负责维修？"}, top=1)
    assert found.passage.tolist() == CHINESE[1:]
    tokenizer = DocumentTokenizer(MULTILINGUAL)
    sentences = sentences_of(pieces_of(tokenizer), tokenizer.encode("".join(CHINESE))[0])
    assert len(sentences.spans) >= 2 and len(set(sentences.stems)) > 30


def test_find_passages_has_the_columns_of_evidence_df_and_reads_files():
    found = find_passages(NEW, QUESTIONS)
    assert (
        found.columns.equals(train_rows().evidence_df(NEW[:1]).columns)
        and found.groupby(["document", "label"]).size().max() == 3
    )
    best = found.drop_duplicates(["document", "label"]).query("label == 'pets'").set_index("document").passage
    assert all(best[i] == row.evidence["pets"] for i, row in NEW.query("pets == 'yes'").iterrows())

    Path("in").mkdir()
    write_pdf(
        "in/lease.pdf",
        ["The rent is due on the first day of each month, by a transfer to the account of the landlord.", "No pets."],
    )
    Path("in/empty.txt").write_text(" ... ")
    with pytest.warns(UserWarning, match="1 document.* cannot be read"):
        found = find_passages(Path("in"), {"pets": "Are pets allowed?"}, top=1)
    assert found[["document", "page", "passage"]].to_numpy().tolist() == [["lease.pdf", 2, "No pets."]]
    assert find_passages([], QUESTIONS).empty and find_passages("Nothing alike.", QUESTIONS).empty
    with pytest.raises(ValueError, match="no questions"):
        find_passages("Rent.", {})
