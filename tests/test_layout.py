"""The notebooks import one way, keep their private names, and hold no outputs."""

import ast
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("nbs/[0-9]*.ipynb"))


def cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def test_a_notebook_imports_only_earlier_ones():
    earlier = set()
    for notebook in NOTEBOOKS:
        source = "\n".join("".join(cell["source"]) for cell in cells(notebook) if cell["cell_type"] == "code")
        assert set(re.findall(r"^\s*from longdoc_fastai\.(\w+) import", source, re.MULTILINE)) <= earlier, notebook.name
        earlier.add(re.search(r"default_exp (\w+)", source)[1])
    assert "learner" in earlier


def test_no_module_imports_a_private_name_or_a_star():
    nodes = [node for module in ROOT.glob("longdoc_fastai/*.py") for node in ast.walk(ast.parse(module.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert "Chunker" in names and not [name for name in names if re.match(r"\*|_[^_]", name)]


def test_notebooks_have_no_outputs():
    for notebook in ROOT.glob("nbs/**/[0-9]*.ipynb"):
        if ".ipynb_checkpoints" not in notebook.parts:
            assert not any(cell.get("outputs") for cell in cells(notebook)), notebook.name
