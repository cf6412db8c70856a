"""The default head for several labels, which reads their names."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_BERT, make_df, make_quick_learner, words
from sklearn.metrics import roc_auc_score

from longdoc_fastai import load_longdoc

TAGGED = make_df().assign(label=["red;green", "green", "blue"] * 6)


def tagger(arch, df=TAGGED, **options):
    return make_quick_learner(arch, df, {"label_delim": ";"}, **options)


def test_the_names_alone_find_the_labels():
    about = {
        "football_match": "The striker scored a goal in the second half.",
        "medical_illness": "The patient has a fever and a cough.",
        "cooking_food": "Fry the onions in butter and add salt.",
    }
    rng = np.random.default_rng(0)
    labels = [[name for name in about if rng.random() < 0.5] for _ in range(40)]
    texts = [" ".join(["It was so, as it had been before."] * 3 + [about[name] for name in row]) for row in labels]
    df = pd.DataFrame({"text": texts, "label": labels, "is_valid": np.arange(40) >= 30})
    learn = make_quick_learner(TINY_BERT, df, {"boundary": "sentence"})
    learn.fit(1, 0.0)
    table = learn.predict_df(df)
    for name in about:
        assert roc_auc_score([name in row for row in labels], table[f"p_{name}"]) > 0.95


def test_the_names_are_read_once_and_survive_saving(arch):
    learn = tagger(arch)
    learn.fit(1, 1e-2)
    names = learn.model.head.names.clone()
    learn.save_pretrained("model")
    for later in (learn, load_longdoc("model", TAGGED)):
        with later.no_bar():
            later.fit(1, 1e-2)
        assert names.any() and torch.equal(later.model.head.names, names)


def test_a_model_saved_untrained_reads_the_names_when_it_trains(arch):
    first = tagger(arch)
    first.save_pretrained("model")
    second = load_longdoc("model", TAGGED)
    for learn in (first, second):
        with learn.no_bar():
            learn.fit(1, 0.0)
    assert first.model.head.names.any()
    torch.testing.assert_close(second.model.head.names, first.model.head.names, atol=1e-4, rtol=0)


@pytest.mark.parametrize("labels", [[[1, 2], [3]], [["1", "2"], ["3"]], [["red"], []]])
def test_names_that_tell_no_labels_apart_add_nothing(arch, labels):
    learn = make_quick_learner(arch, make_df().assign(label=labels * 9))
    learn.fit(1)
    assert learn.model.head.has_names and learn.model.head.names.abs().max() < 1e-3


def test_clean_is_not_applied_to_the_names(arch):
    df = TAGGED.assign(text="header\n\n" + TAGGED.text)
    plain, cleaning = (
        tagger(arch),
        make_quick_learner(arch, df, {"label_delim": ";", "clean": lambda t: t.split("\n\n")[1]}),
    )
    for learn in (plain, cleaning):
        learn.fit(1, 0.0)
    torch.testing.assert_close(cleaning.model.head.names, plain.model.head.names)


def test_the_sample_holds_no_whole_documents(arch):
    learn = tagger(arch, TAGGED[9:13].assign(text=[words(100_000, i) for i in range(4)]))
    tracemalloc.start()
    learn.read_label_names()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert learn.model.head.has_names and peak < 5_000_000  # a document's chunks take 450,000 bytes


def test_documents_that_are_all_alike_give_finite_steps(arch):
    learn = tagger(arch, TAGGED.assign(text=["w1" + " " * i for i in range(len(TAGGED))]), max_grad_norm=None)
    learn.fit(2)
    assert np.isfinite(learn.validate()[0])
