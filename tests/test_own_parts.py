"""A loaded model gives its learner's answers, or asks for the code that they need."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import CUES, make_quick_learner, words
from test_onnx import Cooled

from longdoc_fastai import CategoryBlock, ChunkedTextBlock, DataBlock, Predictor, load_longdoc, longdoc_learner


def swap(text):
    return text.replace("red", "blue")


def with_title(row):
    return f"green {row.body}"


def swapped_file(path):
    return swap(path.read_text())


def learner_with(arch, items, get_x):
    labels = iter(CUES[:2] * 1000)
    fixed = {}

    def get_y(item):
        return fixed.setdefault(str(item), next(labels))

    block = DataBlock(
        (ChunkedTextBlock(arch), CategoryBlock), get_x=get_x, get_y=get_y, splitter=lambda _: ([*range(2, 12)], [0, 1])
    )
    return longdoc_learner(block.dataloaders(items))


def items_for(get_x):
    texts = [f"red {words(9, seed)}" for seed in range(12)]
    if get_x is not swapped_file:
        return texts if get_x is swap else pd.DataFrame({"body": texts, "text": "w1"})
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_text(text)
    return [Path(f"{number}.txt") for number in range(12)]


@pytest.mark.sweep
@pytest.mark.parametrize("get_x", [swap, with_title, swapped_file])
def test_a_get_x_that_changes_the_text_is_asked_for(arch, get_x):
    pytest.importorskip("onnxscript")
    items = items_for(get_x)
    learn = learner_with(arch, items, get_x)
    learn.save_pretrained("model"), learn.export_onnx("export")
    load_longdoc("model", get_x=get_x).save_pretrained("again")
    for opener, folder in ((load_longdoc, "model"), (load_longdoc, "again"), (Predictor, "export")):
        with pytest.raises(ValueError, match=f"get_x={get_x.__name__}"):
            opener(folder)
        pd.testing.assert_frame_equal(opener(folder, get_x=get_x).predict_df(items), learn.predict_df(items), atol=1e-5)
    assert load_longdoc("model", learn.dls).predict_df(items).equals(learn.predict_df(items))


@pytest.mark.parametrize(
    "like, get_x", [(with_title, lambda row: row.body), (swapped_file, lambda path: path.read_text())]
)
def test_one_that_only_fetches_the_text_is_not(arch, like, get_x):
    items = items_for(like)
    learn = learner_with(arch, items, get_x)
    learn.save_pretrained("model")
    assert load_longdoc("model").predict_df(items).equals(learn.predict_df(items))


def test_a_loss_that_answers_in_its_own_way_is_asked_for(arch):
    learn = make_quick_learner(arch, loss_func=Cooled())
    learn.save_pretrained("model")
    with pytest.raises(ValueError, match="loss_func=Cooled"):
        load_longdoc("model")
    assert load_longdoc("model", loss_func=Cooled()).predict_df("red").equals(learn.predict_df("red"))


def test_a_get_x_of_dicts_is_applied_and_asked_for(arch):
    pytest.importorskip("onnxscript")

    def second_half(record):
        return record["text"].split("|")[1]

    records = [{"text": f"blue blue | red {words(9, seed)}"} for seed in range(12)]
    learn = learner_with(arch, records, second_half)
    expected = learn.predict_df(list(map(second_half, records)))
    learn.save_pretrained("model"), learn.export_onnx("export")
    with pytest.raises(ValueError, match="get_x=second_half"):
        load_longdoc("model")
    for one in (learn, load_longdoc("model", get_x=second_half), Predictor("export", get_x=second_half)):
        pd.testing.assert_frame_equal(one.predict_df(records), expected, atol=1e-5)


@pytest.mark.parametrize("n_chunks", [3, 5])
def test_a_head_that_needs_few_chunks_or_many_is_not_refused(arch, n_chunks):
    class Positions(torch.nn.Linear):
        def forward(self, vectors, mask):
            assert n_chunks <= mask.shape[1] <= 5
            return super().forward(vectors[:, 0])

    assert isinstance(make_quick_learner(arch, pool=Positions(32, 2)).model.head, Positions)
