"""Pins a release: run it with that release's code, and the folder to write, such as tests/saved/release-0.1.0.

For each kind of target it writes an export, a `learn.save` file and their answers; and it lists every module's names.
"""

import inspect
import json
import pkgutil
import shutil
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path

import torch
from fastai.data.block import RegressionBlock
from fastai.test_utils import synth_learner
from helpers import make_df, make_learner, save_small_encoder, words

import longdoc_fastai
from longdoc_fastai import MicroF1, ResumeCallback, strip_html

TEXTS = [words(90), "red <b>w1</b> [SEP]", ""]
NUMBERS = {"label_col": ["x", "y"], "y_block": RegressionBlock}
# For each kind: its columns, and the options of the data and of the learner.
KINDS = {
    "single": ({"label": [2, 0, 1] * 6}, {"clean": strip_html}, {"loss_func": torch.nn.CrossEntropyLoss()}),
    "multi": ({"label": ["b;a", "a", "c;b;a"] * 6}, {"label_delim": ";"}, {"metrics": MicroF1()}),
    "flags": ({"b": [0, 1] * 9, "a": [1, 1, 0] * 6}, {"label_col": ["b", "a"]}, {"pool": "attention"}),
    "regression": ({"x": [0.5, 2] * 9, "y": [1, 2, 3] * 6}, NUMBERS, {"cache_vectors": True}),
}


def learner_of(kind, arch):
    columns, data, options = KINDS[kind]
    return make_learner(arch, make_df().assign(**columns), data, **options)


def answers(learn):
    """What `predict`, `predict_df` and `explain` say, with the types that `predict` gives."""
    found = [learn.predict(text, with_input=True) for text in TEXTS]
    return {
        "types": [type(part).__name__ for part in found[0]],
        "texts": [str(text) for text, *_ in found],
        "outputs": [outputs.tolist() for *_, outputs in found],
        "table": learn.predict_df(TEXTS).to_dict("list"),
        "effects": learn.explain(TEXTS[0]).chunks.sort_index().score.tolist(),
    }


def parameters(function):
    """The name, kind and default of each parameter. A default that is no plain value is only noted."""

    def default(value):
        is_plain = isinstance(value, int | float | str | tuple | None)
        return "" if value is inspect.Parameter.empty else repr(value) if is_plain else "..."

    try:
        return [f"{p.kind.name} {p.name} {default(p.default)}" for p in inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        return None


def is_ours(value):
    return getattr(value, "__module__", "").startswith("longdoc_fastai")


def public_names():
    names = {}
    for info in pkgutil.iter_modules(longdoc_fastai.__path__):
        module = import_module(f"longdoc_fastai.{info.name}")
        for name in getattr(module, "__all__", []):
            value = getattr(module, name)
            names[f"{info.name}.{name}"] = parameters(value) if is_ours(value) else None
            for member in vars(value) if inspect.isclass(value) and is_ours(value) else []:
                if not member.startswith("_"):
                    method = getattr(value, member)
                    names[f"{info.name}.{name}.{member}"] = parameters(method) if inspect.isroutine(method) else None
    return names


def library_versions():
    return {name: metadata.version(name) for name in ("fastai", "torch", "transformers", "pandas")}


def pin(folder):
    arch = save_small_encoder(Path(tempfile.gettempdir(), "encoder"), "bert", hidden_size=8, intermediate_size=8)
    shutil.copytree(arch, folder / "encoder")
    expected = {}
    for kind in KINDS:
        learn = learner_of(kind, arch).add_cb(ResumeCallback(kind))
        learn.fit(2, 1e-2)
        if kind == "flags":
            learn.threshold = [0.0, 1.0]
        learn.export(folder / f"{kind}.export")
        learn.save(str(folder / kind))
        expected[kind] = answers(learn)
    stock = synth_learner().equalize_batches()
    stock.dls = learn.dls
    stock.export(folder / "equalized.export")
    (folder / "expected.json").write_text(json.dumps({"versions": library_versions(), "answers": expected}) + "\n")
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in public_names().items()]
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1]).resolve())
