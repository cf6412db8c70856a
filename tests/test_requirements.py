"""The checks run on fixed versions, and users are held only to bounds that we have tested."""

import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from longdoc_fastai.compat import SUPPORTED

ROOT = Path(__file__).parents[1]


def requirements():
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    lists = {key: value.split() for key, value in parser["DEFAULT"].items() if key.endswith("requirements")}
    return {key: [Requirement(line) for line in lines] for key, lines in lists.items()}


def pinned(file):
    pins = (line.split("==") for line in (ROOT / file).read_text(encoding="utf-8").split())
    return {canonicalize_name(name): version for name, version in pins}


def test_every_requirement_is_pinned_at_a_version_that_it_allows():
    versions = pinned("constraints.txt")
    for group in requirements().values():
        for required in group:
            assert versions[canonicalize_name(required.name)] in required.specifier, required


def test_each_floor_is_the_oldest_pin():
    versions = pinned("constraints-oldest.txt")
    for required in requirements()["requirements"]:
        (floor,) = [bound.version for bound in required.specifier if bound.operator == ">="]
        assert Version(versions[canonicalize_name(required.name)]) == Version(floor), required


def test_only_two_have_a_cap_and_the_import_checks_the_same_bounds():
    users = requirements()["requirements"]
    assert [one.name for one in users if {bound.operator for bound in one.specifier} != {">="}] == [
        "torch",
        "firecrawl-anydoc",
    ]
    assert set(map(Requirement, SUPPORTED)) < set(users)


@pytest.mark.parametrize("start", [["-c", "from longdoc_fastai import *"], ["-m", "longdoc_fastai.cli", "demo"]])
def test_an_unsupported_version_is_named_with_the_one_to_install(start):
    Path("torch-2.16.0.dist-info").mkdir()  # in the current folder, so it is found first
    Path("torch-2.16.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.16.0\n")
    run = subprocess.run([sys.executable, *start], capture_output=True, text=True)
    assert run.returncode and 'torch 2.16.0. Run: pip install "torch<2.16,>=2.7.1" torchvision' in run.stderr
