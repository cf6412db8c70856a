"""Classify long documents with a pretrained encoder, in fastai.

`from longdoc_fastai import *` gives the names below, and those of `fastai.text.all` and `fastai.distributed`.
Nothing is imported before a name is asked for.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from .storage.pickles import EarlierModules

__version__ = "0.4.0"

_FASTAI_MODULES = ("fastai.distributed", "fastai.text.all")
# These need no torch, and asking for one imports none.
_LIGHT_NAMES = {
    "Sections": "text.chunks",
    "strip_html": "text.web_pages",
    "read_document": "io.documents",
    "Predictor": "predict.predictor",
    "find_passages": "predict.first_pass",
}
_OWN_NAMES = {
    "model.classifier": ("ChunkedClassifier",),
    "data.block": ("ChunkedTextBlock",),
    "data.loaders": ("ChunkedTextDataLoaders",),
    "distributed.equalize": ("EqualizeBatches",),
    "train.resume": ("ResumeCallback",),
    "train.metrics": ("MicroF1", "ClassificationInterpretation"),
    "diagnose.sweep": ("memory_sweep", "plot_sweep"),
    "learner.longdoc": ("LongDocLearner",),
    "learner.factory": ("longdoc_learner",),
    "learner.language_model": ("longdoc_lm_learner",),
    "workflows.loading": ("load_longdoc",),
    "workflows.recipes": ("continue_longdoc",),
    "workflows.cross_validation": ("evaluate_folds",),
    "labelling.labeller": ("Labeller",),
    "apps.estimator": ("LongDocClassifier",),
}

sys.meta_path.append(EarlierModules())


@cache
def _public_names() -> dict[str, Any]:
    import_module(f"{__name__}.compat").import_fastai()
    names: dict[str, Any] = {}
    for module in map(import_module, _FASTAI_MODULES):
        exported = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in exported}
    for submodule, own in _OWN_NAMES.items():
        module = import_module(f"{__name__}.{submodule}")
        names |= {name: getattr(module, name) for name in own}
    names |= {name: __getattr__(name) for name in _LIGHT_NAMES}
    globals()["io"] = names["io"]  # fastai gives Python's module this name, and so must our star import
    return names


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_public_names())
    if name in _LIGHT_NAMES:
        return getattr(import_module(f"{__name__}.{_LIGHT_NAMES[name]}"), name)
    if not name.startswith("_") and name in _public_names():
        return _public_names()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names()})
