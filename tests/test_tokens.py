"""Tokenizing and chunking, against the real tokenizers used in the plain way."""

import pickle
import random
from functools import cache

import numpy as np
import pytest
from helpers import TINY_BERT, words
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from longdoc_fastai import Sections, strip_html
from longdoc_fastai.model.encoders import EncoderChunker
from longdoc_fastai.text.chunks import PAD
from longdoc_fastai.text.tokens import DocumentTokenizer

TOKENIZERS = [
    TINY_BERT,
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
ours, theirs = cache(DocumentTokenizer), cache(AutoTokenizer.from_pretrained)


def plain_ids(name, text):
    return theirs(name)(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def bodies(chunker, text):
    return [row[row != PAD][1:-1].tolist() for row in chunker.rows(chunker.cut(text))]


@cache
def bert_chunker():
    return EncoderChunker(TINY_BERT)


def with_sizes(chunk_len, overlap, boundary="token"):
    """Loading a tokenizer for each example would be slow, so the one chunker takes new settings."""
    chunker = bert_chunker()
    chunker.room, chunker.overlap, chunker.boundary = chunk_len - 2, overlap, boundary
    return chunker


pieces = st.sampled_from(["The rent is due. ", "\n\n", "[SEP]", "unbelievably", " ", "東京。", "😀", "\0", "\r\n"])
texts = st.lists(pieces | st.text(max_size=12), max_size=60).map("".join)


@given(texts, st.integers(3, 40), st.data(), st.sampled_from(["token", "sentence", "paragraph"]))
def test_chunks_give_back_the_tokens(text, chunk_len, data, boundary):
    overlap = data.draw(st.integers(0, chunk_len - 3))
    chunker = with_sizes(chunk_len, overlap, boundary)
    rows = chunker.rows(chunker.cut(text))
    assert rows.shape[1] <= chunk_len
    assert all(row[0] == 101 and row[row != PAD][-1] == 102 for row in rows)
    first, *others = chunks = bodies(chunker, text)
    assert first + [token for chunk in others for token in chunk[overlap:]] == plain_ids(TINY_BERT, text)
    assert all(a[len(a) - overlap :] == b[:overlap] and len(b) > overlap for a, b in zip(chunks, others, strict=False))
    assert boundary != "token" or all(len(chunk) == chunk_len - 2 for chunk in chunks[:-1])
    assert chunker.join(rows).tolist() == plain_ids(TINY_BERT, text)


@pytest.mark.sweep
@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_text_of_several_blocks_has_the_ids_of_one_call(name):
    rng = random.Random(0)
    parts = ["rent", "Über", "due.", "\n\n", " ", "x1", "(a)", "東京", "don't", "😀"]
    text = " ".join(rng.choices(parts, k=60_000))
    assert len(text) > 200_000
    ids, offsets = ours(name).encode(text, with_offsets=True)
    assert ids.tolist() == plain_ids(name, text)
    assert ids.itemsize <= 4 and len(offsets) == len(ids) and len(text) - 10 < offsets[-1, 1] <= len(text)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_special_tokens_are_the_models_own(name):
    tokenizer = ours(name)
    assert [*tokenizer.prefix, *plain_ids(name, "rent"), *tokenizer.suffix] == theirs(name)("rent")["input_ids"]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_literal_special_tokens_stay_text(name):
    controls = set(theirs(name).all_special_ids) - {theirs(name).unk_token_id}
    literals = theirs(name).convert_ids_to_tokens(sorted(controls))
    text = "a " + " b ".join(literals) + "".join(literals)
    for tokenizer in (ours(name), pickle.loads(pickle.dumps(ours(name)))):
        ids, offsets = tokenizer.encode(text, with_offsets=True)
        assert controls.isdisjoint(ids.tolist()) and len(offsets) == len(ids)
        assert tokenizer.decode(ids).replace(" ", "").lower() == text.replace(" ", "").lower()


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_lone_surrogate_reads_as_the_replacement_character(name):
    assert ours(name).encode("a \ud83d b")[0].tolist() == plain_ids(name, "a \ufffd b")


def test_tokenizing_is_silent(capfd):
    tokenizer = ours("FacebookAI/roberta-base")
    capfd.readouterr()
    assert len(tokenizer.encode("rent " * 2000)[0]) > 2000
    assert capfd.readouterr() == ("", "")


def read(chunker, text):
    return [chunker.tokenizer.decode(np.array(body)) for body in bodies(chunker, text)]


def test_sentences_stay_whole_unless_too_long():
    text = "Rent is due. Mr. Lee pays it. One two three four five six seven eight nine ten. Yes."
    assert read(with_sizes(10, 0, "sentence"), text) == [
        "rent is due.",
        "mr. lee pays it.",
        "one two three four five six seven eight",
        "nine ten. yes.",
    ]


def test_sentences_in_small_letters():
    assert read(with_sizes(8, 0, "sentence"), "rent is due . pay it now .") == ["rent is due.", "pay it now."]


def test_paragraphs_stay_whole_and_fall_back_to_sentences():
    text = "Rent is due.\r\n\r\nPay it. Now.\n \nOne two three four five. Six seven eight nine ten."
    assert read(with_sizes(10, 0, "paragraph"), text) == [
        "rent is due.",
        "pay it. now.",
        "one two three four five.",
        "six seven eight nine ten.",
    ]


def test_a_script_without_spaces_is_cut_at_its_stops_or_at_tokens():
    chunker = with_sizes(8, 0, "sentence")
    assert list(map(len, bodies(chunker, "中国人。日本人。"))) == [4, 4]
    assert list(map(len, bodies(chunker, "中" * 14))) == [6, 6, 2]


def test_no_chunk_crosses_a_section(arch):
    chunker = EncoderChunker(arch, chunk_len=6, overlap=1)
    sections = [words(6, seed=1), "", words(2, seed=2)]
    assert bodies(chunker, Sections(sections)) == bodies(chunker, sections[0]) + bodies(chunker, sections[2])
    assert bodies(chunker, Sections([])) == [[]]


@pytest.mark.parametrize(
    "keep, expected",
    [("head", [0, 1, 2]), ("tail", [4, 5, 6]), ("head_tail", [0, 1, 6]), ("spread", [0, 3, 6]), ("random", [0, 3, 6])],
)
def test_keep(arch, keep, expected):
    everything = bodies(EncoderChunker(arch, chunk_len=6), words(27))
    chunker = EncoderChunker(arch, chunk_len=6, max_chunks=3, keep=keep)
    assert bodies(chunker, words(27)) == [everything[i] for i in expected]
    assert chunker.dropped_tokens(chunker.cut(words(27))) == 27 - sum(len(everything[i]) for i in expected)


def test_clean_runs_before_chunking(arch):
    page = "<p>red&#32;green</p><script>w1</script><style>w2</style><p>blue</p>"
    chunker = EncoderChunker(arch, chunk_len=4, clean=strip_html, boundary="paragraph")
    assert read(chunker, page) == ["red green", "blue"]
    with pytest.raises(TypeError, match="clean must return a text"):
        EncoderChunker(arch, clean=lambda text: None).cut("red")
