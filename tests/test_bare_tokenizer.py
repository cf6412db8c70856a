"""Empty documents under a tokenizer that adds no special tokens, which leaves their chunk with nothing in it."""

import json
from pathlib import Path

import pytest
import torch
from helpers import make_df, make_learner, save_small_encoder, words

from longdoc_fastai import load_longdoc
from longdoc_fastai.model.encoders import EncoderChunker


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = save_small_encoder(tmp_path_factory.mktemp("bare"), "roberta")
    file = Path(folder, "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    return folder


def test_an_empty_document_is_one_token_of_padding(bare):
    chunker = EncoderChunker(bare)
    document = chunker.cut(" ")
    assert chunker.n_special == 0 and chunker.rows(document).tolist() == [[1]]
    assert chunker.chunk_lengths(document).tolist() == [1] and chunker.dropped_tokens(document) == 0
    assert [len(chunker.join(chunker.rows(chunker.cut(words(n))))) for n in (0, 1, 2)] == [0, 1, 2]


@pytest.mark.parametrize("label_delim", [None, ";"])
def test_empty_documents_train_and_reach_the_encoder_as_one_token(bare, label_delim, tmp_path):
    df = make_df()
    df.loc[[0, 1, 2, 3, 4, 5, 17], "text"] = ""
    learn = make_learner(bare, df, {"label_delim": label_delim}, words=False)
    learn.fine_tune(1)
    learn.save_pretrained(tmp_path / "model")
    model = learn.model.eval()
    with torch.no_grad():
        vector = model.encoder(torch.tensor([[1]]))[0]
        expected = learn.loss_func.activation(model.head(vector, torch.tensor([[True]])))[0].tolist()
    for reader in (learn, load_longdoc(tmp_path / "model")):
        for texts in ([""], ["", words(40)]):
            outputs = reader.predictor.pipeline.outputs(list(map(reader.chunker.cut, texts)))[0]
            assert outputs[0].tolist() == pytest.approx(expected, abs=1e-5)
            assert "is empty" in reader.predict_df(texts).error[0]
