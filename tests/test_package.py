"""The star import, and what importing us must leave alone."""

import inspect
import pydoc
import subprocess
import sys
from pkgutil import resolve_name

import pytest


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_star_import_changes_nothing_of_fastais():
    changed = run("""
fastai_names, ours = {}, {}
exec("from fastai.text.all import *; import fastai.distributed as _", fastai_names)
classes = [value for value in fastai_names.values() if isinstance(value, type) and value.__module__[:6] == "fastai"]
from torch.utils.data._utils.collate import default_collate_fn_map as collate
collate_before = dict(collate)
methods = [dict(vars(cls)) for cls in classes]
exec("from longdoc_fastai import *", ours)
print(*(name for name, value in fastai_names.items() if name[0] != "_" and ours.get(name, ours) is not value))
print(*(name for cls, old in zip(classes, methods) for name, value in vars(cls).items() if old.get(name) is not value))
assert collate == collate_before
assert issubclass(ours["ClassificationInterpretation"], fastai_names["ClassificationInterpretation"])
assert {"ChunkedTextBlock", "longdoc_learner", "DataBlock", "accuracy", "pd", "torch", "rank0_first"} <= set(ours)
""")
    assert changed == ["ClassificationInterpretation", "equalize_batches"]


def test_the_star_import_prints_nothing():
    result = subprocess.run([sys.executable, "-c", "from longdoc_fastai import *"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_importing_the_package_loads_no_library():
    assert run("import sys, longdoc_fastai; print(*{'torch', 'fastai', 'pandas'} & set(sys.modules))") == []


FIRST_NAMES = """ChunkedTextBlock ChunkedTextDataLoaders.from_df ChunkedTextDataLoaders.from_csv
    ChunkedTextDataLoaders.from_files ChunkedTextDataLoaders.from_folder longdoc_learner LongDocLearner.fine_tune
    LongDocLearner.distrib_ctx LongDocLearner.predict_df LongDocLearner.evaluate load_longdoc Predictor Labeller
    ChunkedClassifier ResumeCallback"""


@pytest.mark.parametrize("name", FIRST_NAMES.split())
def test_help_explains_every_parameter(name):
    thing = resolve_name(f"longdoc_fastai:{name}")
    parameters = set(inspect.signature(thing).parameters) - {"self", "misspelt"}
    assert parameters and not [one for one in parameters if f"- `{one}`: " not in pydoc.getdoc(thing)]
