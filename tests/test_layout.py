"""The notebooks import one way."""

import json
import re
from pathlib import Path

NOTEBOOKS = sorted((Path(__file__).parents[1] / "nbs").glob("[0-9]*.ipynb"))


def cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def test_a_notebook_imports_only_earlier_ones():
    earlier = set()
    for notebook in NOTEBOOKS:
        source = "\n".join("".join(cell["source"]) for cell in cells(notebook) if cell["cell_type"] == "code")
        assert set(re.findall(r"^\s*from longdoc_fastai\.(\w+) import", source, re.MULTILINE)) <= earlier, notebook.name
        earlier.add(re.search(r"default_exp (\w+)", source)[1])
    assert "learner" in earlier
