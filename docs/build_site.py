"""Builds the manual in `_docs`, from the README, these guides and the notebooks. `make docs` runs this."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import yaml
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
STAGE, SITE = ROOT / "_proc", ROOT / "_docs"
GUIDES = [
    "installing",
    "files",
    "guide",
    "train",
    "evaluate",
    "labelling",
    "few-labels",
    "review",
    "deploy",
    "command-line",
    "storage",
    "several-gpus",
    "out-of-memory",
    "how-it-works",
    "benchmarks",
]
PARTS = ["utils", "text", "io", "targets", "corpus", "scoring", "storage", "predict", "model", "data", "distributed"]
PARTS += ["train", "tune", "evaluate", "diagnose", "learner", "workflows", "labelling", "apps", "cli"]


def stage_page(page: Path, name: str) -> None:
    """Copy a Markdown page. Its heading becomes the title, and its links follow the notebooks out of `nbs`."""
    heading, text = page.read_text().split("\n", 1)
    text = re.sub(r"\]\((\.\./)?nbs/", r"](\1", text)
    (STAGE / name).parent.mkdir(exist_ok=True)
    (STAGE / name).write_text(f"---\ntitle: {heading.removeprefix('# ')}\n---\n{text}")


def run_tutorial(path: Path) -> None:
    """Fill in the outputs, without warnings and progress bars."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=None).execute(env=os.environ | {"MPLBACKEND": "agg"})
    for cell in notebook.cells:
        cell.source = cell.source.replace("](../../", "](../")
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr" and not is_progress(out)]
    nbformat.write(notebook, path)


def is_progress(output: dict) -> bool:
    page = output.get("data", {}).get("text/html")
    return page is not None and (not page.strip() or "progress" in page.split("</style>")[0] and "<progress" in page)


def sidebar() -> list[object]:
    def notebooks(pattern: str) -> list[str]:
        return sorted(path.relative_to(STAGE).as_posix() for path in STAGE.glob(pattern))

    api = [{"section": part, "contents": notebooks(f"{part}/*.ipynb")} for part in PARTS]
    return [
        {"text": "Overview", "href": "index.md"},
        {"section": "Tutorials", "contents": notebooks("tutorials/*.ipynb")},
        {"section": "Guides", "contents": [f"docs/{name}.md" for name in GUIDES]},
        {"section": "API", "contents": [*notebooks("*.ipynb"), *api]},
        "CHANGELOG.md",
        "CONTRIBUTING.md",
    ]


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH: see https://quarto.org, or conda-forge's package `quarto`.")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shutil.rmtree(STAGE, ignore_errors=True)
    subprocess.run(["nbdev-proc-nbs"], cwd=ROOT, check=True)
    stage_page(ROOT / "README.md", "index.md")
    for name in ["CHANGELOG.md", "CONTRIBUTING.md", *(f"docs/{guide}.md" for guide in GUIDES)]:
        stage_page(ROOT / name, name)
    for picture in ROOT.glob("docs/*.png"):
        shutil.copy(picture, STAGE / "docs")
    for tutorial in sorted(STAGE.glob("tutorials/*.ipynb")):
        run_tutorial(tutorial)
    (STAGE / "sidebar.yml").write_text(yaml.dump({"website": {"sidebar": {"contents": sidebar()}}}))
    subprocess.run(["quarto", "render", "--no-execute"], cwd=STAGE, check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    (STAGE / "_docs").rename(SITE)
    print(f"The manual is in {SITE / 'index.html'}")
