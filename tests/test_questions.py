"""Several questions of one document, descriptions, and marked passages."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from helpers import TINY_BERT, gradient, make_df, make_dls, make_quick_learner, record_encoder_calls, weights, words
from processes import assert_same_as_one_process
from torch.nn import functional as F

from longdoc_fastai import (
    SGD,
    CategoryBlock,
    ChunkedTextDataLoaders,
    ClassificationInterpretation,
    RegressionBlock,
    Sections,
    accuracy,
    load_longdoc,
    strip_html,
)
from longdoc_fastai.cli.app import main
from longdoc_fastai.model.heads import HEADS

ASKED = {"label_col": ["label", "law", "term"], "absent": "not mentioned"}


def table():
    return make_df().assign(law=["Ohio", "not mentioned", None, "Utah", " ", "Ohio "] * 3, term=[1, 5, None] * 6)


def targets(dls):
    return [y.tolist() for _, y in dls.train_ds]


def test_the_loss_is_that_of_each_known_answer_from_one_pass(arch):
    learn = make_quick_learner(arch, table(), ASKED | {"bs": 6}, metrics=accuracy)
    assert learn.target.choices == [["green", "red"], ["Ohio", "Utah", "not mentioned"], [1, 5]]
    x, y = learn.dls.valid.one_batch()
    calls, scores = record_encoder_calls(learn.model), learn.model(x)
    assert sum(len(ids) for ids, *_ in calls) == (x[..., 0] >= 0).sum() and not scores[:, 4].any()
    wanted = torch.tensor([[1, 0, 1, 0, 1, 0], [0, 2, -100, 1, -100, 0], [0, 1, -100, 0, 1, -100]])
    parts = list(zip(scores.split([2, 3, 2], dim=1), wanted, strict=True))
    expected = sum(F.cross_entropy(*part, reduction="sum") for part in parts) / 14
    torch.testing.assert_close(learn.loss_func(scores, y), expected)
    assert learn.validate()[1] == pytest.approx(sum((s.argmax(1) == w).sum() for s, w in parts) / 14)


def test_the_answers_and_fastais_tools(arch, capsys):
    learn = make_quick_learner(arch, table(), ASKED, metrics=accuracy)
    learn.fit(5, 3e-3)
    found = learn.predict_df(table())
    assert found.columns[:5].tolist() == [
        *(f"prediction_{x}" for x in ASKED["label_col"]),
        "p_label_green",
        "p_label_red",
    ]
    assert found.prediction_label.tolist() == table().label.tolist() and set(found.prediction_term) <= {1, 5}
    assert found.filter(like="p_law_").sum(axis=1).tolist() == pytest.approx([1] * 18)
    assert learn.predict(table().text[0])[0] == {name: found[f"prediction_{name}"][0] for name in ASKED["label_col"]}
    assert learn.explain(table().text[0], "label").label == "label_red" and learn.predict_df([]).columns.equals(
        found.columns
    )
    learn.dls.show_batch(), learn.show_results()
    interpretation = ClassificationInterpretation.from_learner(learn)
    interpretation.plot_top_losses(2), interpretation.print_classification_report()
    assert "law_Utah" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx", "a.parquet"])
def test_a_file_gives_the_targets_and_marks_of_its_table(arch, name):
    df = table().assign(marks=lambda df: [{"label": [label]} if i % 3 else None for i, label in enumerate(df.label)])
    writers = {"csv": df.to_csv, "xlsx": df.to_excel, "parquet": df.to_parquet}
    writers.get(name[2:], lambda name: df.to_json(name, orient="records", lines=True))(name)
    options = {"label_col": ASKED["label_col"], "evidence_col": "marks", "valid_col": "is_valid"}
    found, expected = ChunkedTextDataLoaders.from_csv(name, arch=arch, **options), make_dls(arch, df, **options)
    assert targets(found) == targets(expected) and found.corpus.train.marks == expected.corpus.train.marks != []


def test_yes_and_no_are_flags_unless_they_are_called_classes(arch):
    df, columns = make_df().assign(a=["yes", "no"] * 9, b=["no", "", "yes"] * 6), ["a", "b"]
    assert targets(make_dls(arch, df, label_col=columns))[:2] == [[1, 0], [0, -1]]
    assert targets(make_dls(arch, df, label_col=columns, y_block=CategoryBlock))[:2] == [[1, 2], [0, -1]]
    assert targets(make_dls(arch, df, label_col=columns, vocab={"a": ["yes", "no"]}))[:2] == [[0, 2], [1, -1]]


@pytest.mark.parametrize(
    "columns, data, options, message",
    [
        ({}, {"absent": "not mentoined"}, {}, "Did you mean 'not mentioned'"),
        ({"law": None}, {}, {}, "No training row has an answer in column 'law'"),
        ({"law": ["not mentioned"] * 17 + ["Iowa"]}, {}, {}, "only in the validation set.*Iowa"),
        ({"term": [0.5, 1.5] * 9}, {}, {}, "fraction"),
        ({"term": [1, "long"] * 9}, {}, {}, "mix texts and numbers"),
        ({}, {"vocab": {"laws": ["Ohio"]}}, {}, "Did you mean 'law'"),
        ({}, {}, {"descriptions": {"laws": "w1"}}, "Did you mean 'law'"),
        ({}, {}, {"descriptions": {"law": words(30)}}, "longer than a chunk"),
        ({}, {}, {"descriptions": {"law": "w1"}, "pool": "mean"}, "Only pool='label_match'"),
        (
            {"marks": [{"laws": "w1"}] * 18},
            {"evidence_col": "marks"},
            {},
            "row 0 of column 'marks'.*Did you mean 'law'",
        ),
        ({"marks": [{"law": (5, 9999)}] * 18}, {"evidence_col": "marks"}, {}, "is no passage of a text"),
        ({"marks": "w1"}, {"evidence_col": "marks"}, {}, "Expected a dict"),
        ({"n": 1.5}, {"label_col": "n", "y_block": RegressionBlock}, {}, "not classes"),
    ],
)
def test_mistakes_are_named_before_training(arch, columns, data, options, message):
    with pytest.raises(ValueError, match=message):
        make_quick_learner(arch, table().assign(**columns), ASKED | data, **options)


def test_one_column_may_have_an_absent_answer(arch):
    learn = make_quick_learner(arch, data={"absent": "green"})
    learn.save_pretrained("model")
    for model in (learn.model, load_longdoc("model").model):
        assert model(learn.dls.one_batch()[0]).any(dim=0).tolist() == [False, True]


def test_descriptions_say_what_to_look_for_before_any_training():
    texts = ["The tenant pays the rent monthly.", "The patient has a high fever.", "The team scored a late goal."]
    sentences = ["A lease for a house", "A doctor's note about an illness", "A report of a football match"]
    df = pd.DataFrame({"text": texts, "label": ["c1", "c2", "c3"], "is_valid": False})
    learn = make_quick_learner(TINY_BERT, df, descriptions=dict(zip(df.label, sentences, strict=True)))
    learn.read_label_names()
    assert learn.predict_df(df).prediction.tolist() == ["c1", "c2", "c3"]


def test_offsets_and_quotations_find_the_same_tokens_and_the_rest_is_reported(arch):
    html = "<p>w1 w2</p><p>red <b>w3</b> w4</p>"
    rows = [
        ("w1 w2 red w3 w4", {"red": [(6, 12)]}),
        ("w1 w2 red\nw3 w4", {"red": "RED  w3"}),
        (Sections(["w1 w2", "red w3 w4"]), {"label": ["red w3", "w9 w9"]}),
        (html, json.dumps({"red": [[html.index("red"), html.index(" w4")]]})),
        ("w1 red", {"green": "w1"}),
    ]
    df = pd.DataFrame(rows + [("w1", None)], columns=["text", "marks"]).assign(
        label=["red"] * 5 + ["green"], is_valid=False
    )
    with pytest.warns(UserWarning) as caught:
        dls = make_dls(arch, df, evidence_col="marks", clean=strip_html)
    assert dls.corpus.train.marks == [[(1, 2, 4)]] * 4 + [[], []] and list(df)[-1] == "is_valid"
    messages = "\n".join(str(one.message) for one in caught)
    assert "not found in their text, and are left out: row 2. The first is 'w9 w9'" in messages
    assert "their row lacks, and are left out: row 4" in messages


def two_cues():
    """Each red document has two passages that give it away, and the reviewer has marked the second."""
    rng, rows = random.Random(0), []
    for i in range(23):
        chunks = [words(14, 10 * i + j) for j in range(rng.randint(3, 5))]
        if i % 2:
            chunks[0], chunks[2] = "red " * 14, "blue " * 14
        marks = {"red": "blue " * 14} if i % 4 == 1 else None
        rows.append({"text": " ".join(chunks), "label": ["green", "red"][i % 2], "marks": marks, "is_valid": i > 18})
    return pd.DataFrame(rows)


def test_marks_teach_both_parts_where_to_look(arch):
    learn = make_quick_learner(arch, two_cues(), {"evidence_col": "marks", "absent": "green", "bs": 19})
    learn.fine_tune(0)
    text = two_cues().text[21]
    passages = learn.model.blend.scorers["words"].without_each(learn.chunker.rows(learn.chunker.cut(text)))[:, 0, 1]
    learn.model.blend = None
    scores = learn.explain(text, "red").chunks.score
    assert passages.argmin() == scores.index[0] == 2 and scores[2] > 3 * scores[0]


@pytest.mark.parametrize("pool", HEADS)
def test_the_gradient_of_marks_is_that_of_a_plain_loop(arch, pool):
    df = two_cues()[:2]
    learn = make_quick_learner(
        arch, df, {"evidence_col": "marks", "shuffle": False}, pool=pool, opt_func=SGD, max_grad_norm=None
    )
    learn.read_label_names()
    x, y = learn.dls.train.one_batch()
    head, (vectors, mask) = learn.model.head, learn.model.chunk_vectors(x)
    own, real = vectors[1:, mask[1]], mask[1:, mask[1]]
    each = head.chunk_scores(own, real)[0] if hasattr(head, "chunk_scores") else head(own.transpose(0, 1), real.T)
    loss = F.cross_entropy(head(vectors, mask), y.as_subclass(torch.Tensor)) - each.log_softmax(dim=0)[2, 1] / 2
    expected = weights(learn.model) - gradient(learn.model, loss)
    learn.fit(1, [1.0] * 4, wd=0)
    torch.testing.assert_close(weights(learn.model), expected, atol=1e-4, rtol=0)


def fit_with_marks(world, arch, split_docs):
    data = {"evidence_col": "marks", "bs": 6 if split_docs else 6 // world}
    learn = make_quick_learner(arch, two_cues(), data, opt_func=SGD)
    with learn.distrib_ctx(split_docs=split_docs):
        learn.fit(1, 1e-2)
    return {"weights": weights(learn.model)}


@pytest.mark.parametrize("split_docs", [False, True])
def test_marks_count_the_same_on_two_ranks(arch, split_docs):
    assert_same_as_one_process(2, fit_with_marks, arch, split_docs)


def test_the_command_line_asks_questions(arch):
    df = table().assign(marks=lambda df: [json.dumps({"label": label}) for label in df.label])
    df.to_csv("a.csv")
    Path("about.json").write_text('{"law": "w1 w2"}')
    asked = ["--label-col", "label", "--label-col", "law", "--label-col", "term", "--absent", "not mentioned"]
    more = ["--evidence-col", "marks", "--descriptions", "about.json", "--valid-col", "is_valid", "--epochs", "0"]
    trained = CliRunner().invoke(
        main, ["train", "a.csv", "--out", "model", "--arch", arch, "--bs", "12", *asked, *more]
    )
    assert trained.exit_code == 0 and "words=False" in trained.stderr, trained.output
    for name, read in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        assert CliRunner().invoke(main, ["predict", "model", "a.csv", "--out", name]).exit_code == 0
        pd.testing.assert_frame_equal(
            read(name).drop(columns="error"), load_longdoc("model").predict_df(df), check_dtype=False, atol=1e-5
        )
