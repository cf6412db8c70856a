"""Pins a release: run it with that release's code and its number, as in `python tests/release.py 0.2.0`.

For each of its cases it writes an export, a `learn.save` file, a saved model and their answers into tests/saved.
It adds an ONNX export, a workbook, the widget's file, a checkpoint from each phase of `fine_tune`,
and the pickle of a stock Learner.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import ColReader, ColSplitter
from fastai.learner import Learner
from fastai.metrics import F1ScoreMulti, accuracy, accuracy_multi
from helpers import SAVED, make_df, make_learner, quiet, save_small_encoder, words
from transformers import AutoModel

from longdoc_fastai import ChunkedClassifier, ChunkedTextBlock, Labeller, MicroF1, ResumeCallback, strip_html
from longdoc_fastai.cli.app import main

TEXTS = [words(90), "red <b>w1</b> [SEP]"]
NUMBERS = {"label_col": ["x", "y"], "y_block": RegressionBlock}
# For each kind: its columns, and the options of the data and of the learner.
KINDS = {
    "single": ({"label": [2, 0, 1] * 6}, {"clean": strip_html}, {"loss_func": torch.nn.CrossEntropyLoss()}),
    "multi": ({"label": ["b;a", "a", "c;b;a"] * 6}, {"label_delim": ";"}, {"metrics": MicroF1()}),
    "flags": ({"b": [0, 1] * 9, "a": [1, 1, 0] * 6}, {"label_col": ["b", "a"]}, {"pool": "attention"}),
    "regression": ({"x": [0.5, 2] * 9, "y": [1, 2, 3] * 6}, NUMBERS, {"cache_vectors": True}),
}


# These are trained by `fine_tune`, and so have a blend and a validation record.
BLENDED = {
    "blended-multi": KINDS["multi"][:2] + ({"metrics": [MicroF1(), F1ScoreMulti(), accuracy_multi]},),
    "blended-questions": (
        {"law": ["a", None, "none"] * 6, "marks": [{"label": (0, 3)}, None] * 9},
        {"label_col": ["label", "law"], "absent": "none", "evidence_col": "marks"},
        {"metrics": accuracy, "descriptions": {"law": "w1 w2"}},
    ),
}


def learner_of(kind, arch):
    columns, data, options = (KINDS | BLENDED)[kind]
    return make_learner(arch, make_df().assign(**columns), data, **options)


def answers(learn, texts=TEXTS):
    """What `predict`, `predict_df` and `explain` say, with the types that `predict` gives."""
    found = [learn.predict(text, with_input=True) for text in texts]
    return {
        "types": [type(part).__name__.removesuffix("OfRow") for part in found[0]],
        "texts": [str(text) for text, *_ in found],
        "outputs": [outputs.tolist() for *_, outputs in found],
        "table": learn.predict_df(texts).to_dict("list"),
        "effects": learn.explain(texts[0]).chunks.sort_index().score.tolist(),
    }


def library_versions():
    return {name: metadata.version(name) for name in ("fastai", "torch", "transformers", "pandas")}


class Interrupt(Callback):
    """Counts the encoder's training batches, and interrupts before the one of that `number`."""

    def __init__(self, number=None):
        self.number, self.n_run = number, 0

    def before_batch(self):
        if self.training and not self.opt.frozen_idx:
            if self.n_run == self.number:
                raise KeyboardInterrupt
            self.n_run += 1


def checkpointed_run(folder, checkpoint, *callbacks):
    """The run that a release's checkpoints are taken from. It must not change. Gives the encoder's own answers."""
    learn = learner_of("blended-multi", str(folder / "encoder"))
    learn.fine_tune(2, keep_better=False, cbs=[ResumeCallback(checkpoint, every_batches=1), *callbacks])
    assert learn.model.blend
    learn.model.blend = None
    return answers(learn)["outputs"]


def pin_checkpoints(folder):
    for name, stop in {"warm-up": Interrupt(0), "second-phase": Interrupt(4)}.items():
        with suppress(KeyboardInterrupt):
            checkpointed_run(folder, folder / f"{name}.ckpt", stop)
    with tempfile.TemporaryDirectory() as scratch:
        return checkpointed_run(folder, Path(scratch, "unbroken.ckpt"))


def pin_stock_learner(folder):
    arch = str(shutil.copytree(folder / "encoder", Path(tempfile.gettempdir(), "encoder"), dirs_exist_ok=True))
    blocks = ChunkedTextBlock(arch, chunk_len=16), CategoryBlock
    block = DataBlock(blocks, getters=[ColReader("text"), ColReader("label")], splitter=ColSplitter())
    model = ChunkedClassifier(AutoModel.from_pretrained(arch), n_out=2)
    learn = quiet(Learner(block.dataloaders(make_df(), bs=4), model))
    learn.fit(1, 1e-2)
    learn.export(folder / "stock-learner.export")
    return [learn.predict(text)[2].tolist() for text in TEXTS]


LABELLED = {"lease": "red w1. w2 w3", "note": 'w4, "green"\nw5'}
QUESTIONS = {"red": "It is red.", "green": "It is green."}


def pin_widget_file(folder):
    """An answer with a mark, a skip, an answer that is taken back, and a last one."""
    labeller = Labeller(LABELLED, QUESTIONS, folder / "widget.csv")
    for click in ({"answer": 0, "marks": ["w"]}, {"action": "skip"}, {"answer": 2}, {"action": "undo"}, {"answer": 1}):
        mark = [labeller.widget.document["text"]] * len(click.get("marks", []))
        labeller.handle({"step": labeller.widget.question["step"], "action": "answer"} | click | {"marks": mark})


def pin_other_files(folder):
    pin_widget_file(folder)
    expected = {"checkpoints": pin_checkpoints(folder), "stock-learner": pin_stock_learner(folder)}
    (folder / "expected-others.json").write_text(json.dumps(expected) + "\n")


def pin(folder):
    arch = save_small_encoder(Path(tempfile.gettempdir(), "encoder"), "bert", hidden_size=8, intermediate_size=8)
    shutil.copytree(arch, folder / "encoder")
    expected = {}
    for kind in BLENDED:
        learn = learner_of(kind, arch)
        learn.fine_tune(1)
        learn.export(folder / f"{kind}.export")
        learn.save(str(folder / kind))
        learn.save_pretrained(folder / kind)
        expected[kind] = answers(learn) | {"review": learn.predict_df(TEXTS, review=0.2).to_dict("list")}
    learn.export_onnx(folder / "onnx")
    with tempfile.NamedTemporaryFile(suffix=".csv") as table:
        make_df()[["text"]].to_csv(table.name)
        command = ["predict", str(folder / kind), table.name, "--out", str(folder / "answers.xlsx"), "--evidence"]
        main([*command, "--review", "0.2"], standalone_mode=False)
    (folder / "expected.json").write_text(json.dumps({"versions": library_versions(), "answers": expected}) + "\n")
    pin_other_files(folder)


if __name__ == "__main__":
    pin(SAVED / f"release-{sys.argv[1]}")
