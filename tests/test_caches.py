"""The token cache on disk, and the cache of a frozen encoder's vectors."""

import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from fastai.learner import load_learner
from helpers import TINY_BERT, make_df, make_dls, make_learner, record_encoder_calls, weights, words
from processes import run_ranks

from longdoc_fastai.text import token_cache as corpus
from longdoc_fastai.text.chunks import Chunker


def big_df(n=60):
    return pd.DataFrame({"text": [words(6000, i) for i in range(n)], "label": [0, 1] * (n // 2), "is_valid": False})


@pytest.fixture
def cuts(monkeypatch):
    """The texts that get tokenized, with shards of about ten documents."""
    seen, cut = [], Chunker.cut_cleaned
    monkeypatch.setattr(Chunker, "cut_cleaned", lambda self, text: seen.append(text) or cut(self, text))
    monkeypatch.setattr(corpus, "_SHARD_CHARACTERS", 220_000)
    return seen


def tokens(dls):
    return [(document.ids.tolist(), document.spans.tolist()) for document in dls.train.documents]


def test_a_second_run_tokenizes_nothing(arch, cuts, token_cache):
    expected = tokens(make_dls(arch, big_df(), token_cache=False))
    assert len(cuts) == 60 and not os.listdir(token_cache)
    assert tokens(make_dls(arch, big_df())) == expected and len(cuts) == 120
    assert tokens(make_dls(arch, big_df())) == expected and len(cuts) == 120
    assert tokens(make_dls(arch, big_df(62)))[:60] == expected and len(cuts) == 122


@pytest.mark.sweep
@pytest.mark.parametrize(
    "change",
    [
        {"chunk_len": 20},
        {"overlap": 2},
        {"boundary": "sentence"},
        {"clean": lambda text: text[3:]},
        {"arch": TINY_BERT},
    ],
)
def test_other_settings_are_not_served_from_the_cache(arch, change):
    df = big_df().assign(text=lambda df: df.text.str.replace("w7 ", ". "))
    before, options = tokens(make_dls(arch, df)), {"arch": arch, "df": df} | change
    assert tokens(make_dls(**options)) == tokens(make_dls(**options, token_cache=False)) != before


def test_damaged_and_interrupted_shards_are_rebuilt(arch, cuts, token_cache):
    expected = tokens(make_dls(arch, big_df()))
    cut_short, flipped, unfinished, *_ = token_cache.glob("*.arrow")
    cut_short.write_bytes(cut_short.read_bytes()[:1000])
    flipped.write_bytes(flipped.read_bytes()[:5000] + b"\xff" + flipped.read_bytes()[5001:])
    unfinished.with_suffix(".sha256").unlink()
    assert tokens(make_dls(arch, big_df())) == expected and len(cuts) == 90


def test_only_its_own_old_files_are_deleted(arch, token_cache):
    stale, foreign = token_cache / f"{'0' * 32}.tokens.arrow", token_cache / "my.tokens.txt"
    for path in (stale, foreign):
        path.touch()
        os.utime(path, (0, 0))
    make_dls(arch, big_df())
    assert foreign.exists() and not stale.exists()


def test_an_unusable_cache_is_a_warning(arch):
    Path("a_file").touch()
    with pytest.warns(UserWarning, match="tokens stay in memory"):
        assert len(tokens(make_dls(arch, big_df(), token_cache="a_file/cache"))) == 60


def test_threads_give_the_tokens_of_one(arch, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alone = tokens(make_dls(arch, big_df(), token_cache=False))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert tokens(make_dls(arch, big_df(), token_cache=False)) == alone


def test_another_process_gets_the_files_not_the_tokens(arch):
    documents = make_dls(arch, big_df()).train.documents
    sent = pickle.dumps(documents)
    assert len(sent) < 10_000 and np.array_equal(pickle.loads(sent)[59].ids, documents[59].ids)


def count_cuts(arch, folder):
    seen, cut = [], Chunker.cut_cleaned
    Chunker.cut_cleaned = lambda self, text: seen.append(text) or cut(self, text)
    return tokens(make_dls(arch, big_df(), token_cache=folder)), len(seen)


@pytest.mark.slow
def test_ranks_tokenize_each_document_once_between_them(arch, token_cache):
    (first, n_first), (second, n_second) = run_ranks(2, count_cuts, arch, token_cache)
    assert first == second and n_first + n_second == 60


def test_a_large_column_is_copied_once_at_most_and_not_exported(arch):
    df = pd.DataFrame({"text": [f"red w{i}" + " " * 200_000 for i in range(100)], "label": [0, 1] * 50})
    make_dls(arch)
    in_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    dls = make_dls(arch, df, valid_col=None)
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - in_arrow
    tracemalloc.stop()
    assert (
        held < 1.2 * df.text.str.len().sum()
        and dls.valid.items.text.tolist() == df.text[dls.valid.items.index].tolist()
    )
    learn = make_learner(arch, df, {"valid_col": None})
    learn.export()
    assert Path("export.pkl").stat().st_size < 1_000_000 and len(learn.predict_df(learn.dls.valid.items[:2])) == 2


def frozen_learner(arch, **options):
    learn = make_learner(arch, **{"cache_vectors": True} | options)
    learn.freeze()
    return learn


def n_chunks(calls):
    return sum(len(ids) for ids, _, _ in calls)


def different_chunks(learn):
    return {tuple(row[row >= 0].tolist()) for dl in learn.dls for x, _ in dl.dataset for row in x}


def test_cached_vectors_train_the_same_head_and_encode_each_chunk_once(arch):
    plain = frozen_learner(arch, cache_vectors=False)
    plain.fit(3)
    cached = frozen_learner(arch, dropout=True)
    calls = record_encoder_calls(cached.model)
    cached.fit(3)
    torch.testing.assert_close(weights(cached.model), weights(plain.model), atol=1e-5, rtol=0)
    assert n_chunks(calls) == len(different_chunks(cached))


def train_on(learn):
    learn.unfreeze()
    learn.fit(1, 1e-2)
    learn.freeze()


def swap_two_words(learn):
    table = learn.model.encoder.get_input_embeddings().weight.data
    table[[5, 44]] = table[[44, 5]]


def load_other_weights(learn):
    learn.model.load_state_dict({name: value * 1.5 for name, value in learn.model.state_dict().items()})


def change_the_texts(learn):
    learn.dls = make_dls(learn.dls.train_ds.chunk_text.chunker.arch, make_df().assign(text=lambda df: "w1 " + df.text))


def change_the_chunking(learn):
    learn.dls = make_dls(learn.dls.train_ds.chunk_text.chunker.arch, chunk_len=9)


@pytest.mark.parametrize(
    "change", [train_on, swap_two_words, load_other_weights, change_the_texts, change_the_chunking]
)
def test_no_change_meets_a_stale_vector(arch, change):
    learn = frozen_learner(arch)
    learn.fit(1)
    before = learn.get_preds()[0]
    change(learn)
    found = learn.get_preds()[0]
    learn.model.vector_cache = None
    torch.testing.assert_close(found, learn.get_preds()[0], atol=1e-6, rtol=0)
    assert not torch.allclose(found, before, atol=1e-5, rtol=0)


def test_predictions_and_exports_hold_no_vectors(arch):
    learn = frozen_learner(arch)
    learn.fit(1)
    learn.predict(words(100))
    learn.predict_df(words(100))
    learn.export()
    assert len(learn.model.vector_cache.vectors) == len(different_chunks(learn))
    assert not load_learner("export.pkl").model.vector_cache.vectors


def chunks_encoded_later(arch):
    learn = frozen_learner(arch, data={"bs": 2})
    with learn.distrib_ctx():
        learn.fit(1)
        calls = record_encoder_calls(learn.model)
        learn.fit(3)
    return n_chunks(calls)


def test_ranks_share_their_vectors(arch):
    assert run_ranks(2, chunks_encoded_later, arch) == [0, 0]
