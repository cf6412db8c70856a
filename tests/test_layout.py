"""The notebooks import one way, keep their private names, and hold no outputs."""

import ast
import json
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from helpers import TINY_BERT, make_df

ROOT = Path(__file__).parents[1]
# Each part imports only those before it, but `io` and the learner's `reports` are imported when they are needed.
PARTS = ["compat", "errors", "files", "running", "text", "io", "corpus", "scoring", "storage", "predict", "model"]
PARTS += ["data", "distributed", "learner", "reports", "jobs", "demo", "apps", "cli"]
READERS = [
    "pypdfium2",
    "openpyxl",
    "lxml",
    "loky",
    "xlsxwriter",
    "selectolax",
    "chardet",
    "python_calamine",
    "imagesize",
]
NOTEBOOKS = [
    path for path in ROOT.glob("nbs/**/[0-9]*.ipynb") if {"tutorials", ".ipynb_checkpoints"}.isdisjoint(path.parts)
]


def cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def module_of(notebook):
    return re.sub(r"\d+_", "", ".".join(notebook.relative_to(ROOT / "nbs").with_suffix("").parts))


def code_of(notebook):
    return "\n".join("".join(cell["source"]) for cell in cells(notebook) if cell["cell_type"] == "code")


def imports_of(module):
    """Ours, each with whether it is at the top of the file."""
    tree = ast.parse((ROOT / "longdoc_fastai" / f"{module.replace('.', '/')}.py").read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            name = resolve_name("." * node.level + node.module, f"longdoc_fastai.{module}".rpartition(".")[0])
            if name.startswith("longdoc_fastai."):
                yield name.removeprefix("longdoc_fastai."), node in tree.body


def run(*lines):
    result = subprocess.run([sys.executable, "-c", "\n".join(["import sys", *lines])], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_parts_import_one_way_and_nothing_has_a_cycle():
    graph = {module: dict(imports_of(module)) for module in map(module_of, NOTEBOOKS)}
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 50
    for module, imported in graph.items():
        for other, is_at_top in imported.items():
            own, theirs = (name.split(".")[0] for name in (module, other))
            is_when_asked = not is_at_top and (theirs == "io" or (own, theirs) == ("learner", "reports"))
            is_when_asked |= not is_at_top and module == "storage.pickles"  # it builds today's objects
            assert PARTS.index(theirs) <= PARTS.index(own) or is_when_asked, (module, other)
            assert other != "storage.pickles", module


def test_only_storage_knows_of_earlier_releases():
    pattern = r"(?i)(earlier|first) release|release \d|(format|version) [1-4]\b|(format|checkpoint)_version\"\]"
    knowing = {module_of(one).split(".")[0] for one in NOTEBOOKS if re.search(pattern, code_of(one))}
    assert knowing == {"storage"}


def test_a_notebook_is_named_as_its_module():
    assert all(re.search(r"default_exp ([\w.]+)", code_of(one))[1] == module_of(one) for one in NOTEBOOKS)


def test_several_ranks_know_nothing_of_text():
    sources = [code_of(notebook) for notebook in NOTEBOOKS if notebook.parent.name == "distributed"]
    assert sources and not re.search(r"longdoc_fastai\.(text|io|corpus|data)\b", "".join(sources))


def test_a_name_loads_only_what_it_needs():
    modules = sorted(map(module_of, NOTEBOOKS))
    light = [name for name in modules if re.match(r"(text|io|corpus|scoring|storage|predict)\.", name)]
    light = [name for name in light if not re.search(r"\.(likelihood|\w+_fit)$", name)] + ["jobs.predicting", "cli.app"]
    show = "print(sorted({'torch', 'fastai'} & set(sys.modules)))"
    lines = [
        *(f"import longdoc_fastai.{name}" for name in light),
        show,
        "from longdoc_fastai import ChunkedClassifier",
        show,
    ]
    assert run(*lines) == ["[]", "['torch']"] and len(light) > 10


def test_the_readmes_example_trains_without_the_readers(arch):
    make_df().to_csv("documents.csv")
    example = re.search("```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    example = example.replace(TINY_BERT, arch).replace("load_addresses()", "pd.read_csv('documents.csv')")
    parts = "print(sorted({name.split('.')[1] for name in sys.modules if name.startswith('longdoc_fastai.')}))"
    core = "from longdoc_fastai import ChunkedTextBlock, ChunkedTextDataLoaders, longdoc_learner"
    small = f"dls = ChunkedTextDataLoaders.from_df(pd.read_csv('documents.csv'), arch={arch!r})"
    lines = [core, "import pandas as pd", small, "longdoc_learner(dls).predict_df(['red'])", parts]
    of_core, *_, answer = run(f"sys.modules |= dict.fromkeys({READERS})", *lines, example)
    assert {"io", "reports", "jobs", "apps", "cli"}.isdisjoint(ast.literal_eval(of_core)) and "learner" in of_core
    assert re.search(r"\('(red|green)', tensor", answer)


def test_each_part_says_its_job_and_is_on_the_map():
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for notebook in NOTEBOOKS:
        part, _, module = module_of(notebook).rpartition(".")
        assert not part or ast.get_docstring(ast.parse((ROOT / "longdoc_fastai" / part / "__init__.py").read_bytes()))
        assert re.search(rf"^\| [^|]*`{part or module}`.*{module * bool(part)}\b", guide, re.MULTILINE), notebook


def test_no_module_imports_a_private_name_or_a_star():
    nodes = [
        node for module in ROOT.glob("longdoc_fastai/**/*.py") for node in ast.walk(ast.parse(module.read_bytes()))
    ]
    names = [alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert "Chunker" in names and not [name for name in names if re.match(r"\*|_[^_]", name)]


def test_notebooks_have_no_outputs():
    for notebook in ROOT.glob("nbs/**/[0-9]*.ipynb"):
        if ".ipynb_checkpoints" not in notebook.parts:
            assert not any(cell.get("outputs") for cell in cells(notebook)), notebook.name


def test_an_example_imports_nothing():
    # nbdev builds a page by running each cell that has an import, without the examples before it.
    for notebook in NOTEBOOKS:
        for source in ("".join(cell["source"]) for cell in cells(notebook) if cell["cell_type"] == "code"):
            if not source.startswith("#| export") and re.search(r"^\s*(from \S+ )?import ", source, re.M):
                assert all(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(source).body), notebook
