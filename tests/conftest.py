from functools import cache

import pytest
from helpers import save_small_encoder
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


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
    return folder
