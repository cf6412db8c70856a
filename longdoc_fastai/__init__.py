"""Classify long documents with a pretrained encoder, in fastai.

`from longdoc_fastai import *` gives the names below, and those of `fastai.text.all` and `fastai.distributed`.
A name loads only what it needs, and nothing before it is asked for.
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
    "find_passages": "predict.answers",
}
_OWN_NAMES = _LIGHT_NAMES | {
    "ChunkedClassifier": "model.classifier",
    "ChunkedTextBlock": "data.block",
    "ChunkedTextDataLoaders": "data.loaders",
    "EqualizeBatches": "distributed.equalize",
    "ClassificationInterpretation": "learner.losses",
    "MicroF1": "learner.losses",
    "ResumeCallback": "learner.resume",
    "LongDocLearner": "learner.core",
    "longdoc_learner": "learner.factory",
    "longdoc_lm_learner": "learner.language_model",
    "load_longdoc": "jobs.recipes",
    "continue_longdoc": "jobs.recipes",
    "evaluate_folds": "jobs.training",
    "memory_sweep": "jobs.checking",
    "plot_sweep": "jobs.checking",
    "Labeller": "apps.labeller",
    "LongDocClassifier": "apps.estimator",
}

sys.meta_path.insert(0, EarlierModules())


@cache
def _public_names() -> dict[str, Any]:
    import_module(f"{__name__}.compat").import_fastai()
    names: dict[str, Any] = {}
    for module in map(import_module, _FASTAI_MODULES):
        exported = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in exported}
    names |= {name: __getattr__(name) for name in _OWN_NAMES}
    globals()["io"] = names["io"]  # fastai gives Python's module this name, and so must our star import
    return names


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_public_names())
    if name in _OWN_NAMES:
        if name not in _LIGHT_NAMES:
            compat = import_module(f"{__name__}.compat")
            (compat.check_versions if name == "ChunkedClassifier" else compat.import_fastai)()
        return getattr(import_module(f"{__name__}.{_OWN_NAMES[name]}"), name)
    if not name.startswith("_") and name in _public_names():
        return _public_names()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names()})
