import os
from functools import cache

import pytest
from helpers import save_small_encoder
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="Where test_device.py runs: standin, cuda or mps. Without it, it doesn't.")
    parser.addoption("--no-skips", action="store_true", help="A test that is skipped fails, unless it cannot apply.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failing_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failing_if_skipped((yield), collector.config)


def failing_if_skipped(report, config):
    if report.skipped and config.getoption("no_skips") and "cannot apply" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"This check did not run: {report.longrepr}"
    return report


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if not config.getoption("device"):  # the other tests compare with references on the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a sweep, `make test` runs the first case, and `make test-slow` the others."""
    sweeps = set()
    for item in (item for item in items if item.get_closest_marker("sweep")):
        if item.function in sweeps:
            item.add_marker("slow")
        sweeps.add(item.function)


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return (collection_path.name == "test_device.py") != bool(config.getoption("device")) or None


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    """Gives the folder of a small random encoder of a family."""
    return cache(lambda family: save_small_encoder(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def arch(small_encoder):
    return small_encoder("bert")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    """Keeps the tests out of the user's own cache."""
    folder = tmp_path_factory.mktemp("tokens")
    monkeypatch.setenv("LONGDOC_TOKEN_CACHE", str(folder))
    monkeypatch.setenv("LONGDOC_OCR", "off")  # test_scans.py turns it on
    return folder
