"""The notebooks import one way, keep their private names, and hold no outputs."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each part imports only those before it.
PARTS = [
    "compat",
    "utils",
    "text",
    "io",
    "targets",
    "corpus",
    "scoring",
    "storage",
    "predict",
    "model",
    "data",
    "distributed",
    "train",
    "tune",
    "evaluate",
    "diagnose",
    "learner",
    "workflows",
    "labelling",
    "demo",
    "apps",
    "cli",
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


def test_a_notebook_imports_only_earlier_ones():
    earlier = {"storage.pickles"}  # which imports nothing, and lends its names to modules of every part
    for notebook in sorted(NOTEBOOKS, key=lambda path: (PARTS.index(module_of(path).split(".")[0]), path.name)):
        source = code_of(notebook)
        exported = "\n".join(
            text for cell in cells(notebook) if (text := "".join(cell["source"])).startswith("#| export")
        )
        assert set(re.findall(r"^\s*from longdoc_fastai\.([\w.]+) import", exported, re.MULTILINE)) <= earlier, notebook
        assert re.search(r"default_exp ([\w.]+)", source)[1] == module_of(notebook)
        earlier.add(module_of(notebook))
    assert "learner.factory" in earlier


def test_several_ranks_know_nothing_of_text():
    sources = [code_of(notebook) for notebook in NOTEBOOKS if notebook.parent.name == "distributed"]
    assert sources and not re.search(r"longdoc_fastai\.(text|io|targets|data)\b", "".join(sources))


def test_the_light_parts_import_no_torch_and_the_model_no_fastai():
    modules = sorted(map(module_of, NOTEBOOKS))
    light = [name for name in modules if re.match(r"(utils|text|io|targets|corpus|scoring|storage|predict)\.", name)]
    light = [name for name in light if not re.search(r"\.(flags|likelihood|weights|stacking|\w+_fit)$", name)]
    light += ["cli.predicting", "cli.app"]
    with_torch = [name for name in modules if re.match(r"(targets|scoring|model)\.", name)]
    show = "print(sorted({'torch', 'fastai'} & set(sys.modules)))"
    lines = ["import sys", *(f"import longdoc_fastai.{name}" for name in light), show]
    lines += [*(f"import longdoc_fastai.{name}" for name in with_torch), show]
    run = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert run.stdout.split() == ["[]", "['torch']"] and len(light) > 10, run.stderr


def test_each_part_says_its_job_and_is_on_the_map():
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for notebook in NOTEBOOKS:
        part, _, module = module_of(notebook).rpartition(".")
        assert not part or ast.get_docstring(ast.parse((ROOT / "longdoc_fastai" / part / "__init__.py").read_bytes()))
        assert re.search(rf"^\| `{part or module}.*\b{module * bool(part)}\b", guide, re.MULTILINE), notebook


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
