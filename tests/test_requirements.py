"""The checks run on fixed versions, and users are held to none of them."""

from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def requirements():
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    lists = {key: value.split() for key, value in parser["DEFAULT"].items() if key.endswith("requirements")}
    return {key: [Requirement(line) for line in lines] for key, lines in lists.items()}


def test_every_requirement_is_pinned_at_a_version_that_it_allows():
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text(encoding="utf-8").split())
    versions = {canonicalize_name(name): version for name, version in pins}
    for group in requirements().values():
        for required in group:
            assert versions[canonicalize_name(required.name)] in required.specifier, required


def test_users_requirements_have_lower_bounds_only():
    assert {bound.operator for required in requirements()["requirements"] for bound in required.specifier} == {">="}
