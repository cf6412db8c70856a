"""Builds `_docs` from the README, these guides, the tutorials and the public API. `make docs` runs this."""

import argparse
import inspect
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import yaml
from nbclient import NotebookClient

import longdoc_fastai

ROOT = Path(__file__).resolve().parents[1]
STAGE, SITE = ROOT / "_proc", ROOT / "_docs"
GUIDES = ["labelling", "files", "train", "evaluate", "deploy", "several-gpus", "pytorch", "command-line"]
GUIDES += ["how-it-works", "benchmarks"]


def public_notebooks() -> list[Path]:
    """Those of the core, and those that define a public name or a class that it inherits from, relative to `nbs`."""
    public = [getattr(longdoc_fastai, name) for name in longdoc_fastai.__all__]
    classes = [base for one in public if inspect.isclass(one) for base in inspect.getmro(one)]
    modules = {one.__module__ for one in [*classes, *filter(inspect.isfunction, public)]}
    modules |= {f"longdoc_fastai.{name}" for name in ("demo", "cli.app", "model.two_passes", "model.heads")}
    found = []
    for path in sorted(path.relative_to(ROOT / "nbs") for path in ROOT.glob("nbs/**/[0-9][0-9]_*.ipynb")):
        if ".".join(["longdoc_fastai", *path.parent.parts, path.stem[3:]]) in modules:
            found.append(path)
    return found


def stage_notebooks(notebooks: list[Path]) -> None:
    names = "|".join(re.escape(path.name) for path in notebooks)
    subprocess.run(["nbdev-proc-nbs", "--file-re", f"^({names})$"], cwd=ROOT, check=True)
    for staged in list(STAGE.rglob("*.ipynb")):  # nbdev goes by the name alone, which two parts may share
        if staged.relative_to(STAGE) not in notebooks:
            staged.unlink()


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
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr" and not is_progress(out)]
    nbformat.write(notebook, path)


def is_progress(output: dict) -> bool:
    page = output.get("data", {}).get("text/html")
    return page is not None and (not page.strip() or "progress" in page.split("</style>")[0] and "<progress" in page)


def sidebar(tutorials: list[Path], api: list[Path]) -> list[object]:
    return [
        {"text": "Overview", "href": "index.md"},
        {"section": "Tutorials", "contents": [path.as_posix() for path in tutorials]},
        {"section": "Guides", "contents": [f"docs/{name}.md" for name in GUIDES]},
        {"section": "API", "contents": [path.as_posix() for path in api]},
        "CHANGELOG.md",
        "CONTRIBUTING.md",
    ]


class Page(HTMLParser):
    """The links of a page of the site, and the places in it that a link can name."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.links: set[str] = set()
        self.anchors: set[str] = set()
        self.feed(file.read_text())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links |= {value for name, value in attrs if value and name in ("href", "src")}
        self.anchors |= {value for name, value in attrs if value and name == "id"}


def broken_links(site: Path) -> list[str]:
    """Those that stay within the `site`, and lead to no file or no heading."""
    read, broken = cache(Page), []
    for file in sorted(site.resolve().rglob("*.html")):
        for link in sorted(read(file).links):
            address = urlsplit(link)
            if address.scheme or address.netloc:
                continue
            target = (file.parent / unquote(address.path)).resolve() if address.path else file
            if not target.exists() or (address.fragment and unquote(address.fragment) not in read(target).anchors):
                broken.append(f"{file.relative_to(site.resolve())}: {link}")
    return broken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-run", action="store_true", help="leave the tutorials without their outputs")
    options = parser.parse_args()
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH: see https://quarto.org, or conda-forge's package `quarto`.")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shutil.rmtree(STAGE, ignore_errors=True)
    tutorials = sorted(path.relative_to(ROOT / "nbs") for path in ROOT.glob("nbs/tutorials/*.ipynb"))
    api = public_notebooks()
    stage_notebooks([*tutorials, *api])
    stage_page(ROOT / "README.md", "index.md")
    for name in ["CHANGELOG.md", "CONTRIBUTING.md", *(f"docs/{guide}.md" for guide in GUIDES)]:
        stage_page(ROOT / name, name)
    for picture in ROOT.glob("docs/*.png"):
        shutil.copy(picture, STAGE / "docs")
    for tutorial in sorted(STAGE.glob("tutorials/*.ipynb")):
        tutorial.write_text(tutorial.read_text().replace("](../../", "](../"))
        if not options.no_run:
            run_tutorial(tutorial)
    (STAGE / "sidebar.yml").write_text(yaml.dump({"website": {"sidebar": {"contents": sidebar(tutorials, api)}}}))
    subprocess.run(["quarto", "render", "--no-execute"], cwd=STAGE, check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    (STAGE / "_docs").rename(SITE)
    if broken := broken_links(SITE):
        sys.exit("These links are broken:\n" + "\n".join(broken))
    print(f"The manual is in {SITE / 'index.html'}")
