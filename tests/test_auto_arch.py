"""`arch="auto"`, with small encoders for candidates."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import make_df, make_dls, save_small_encoder, words
from processes import run_ranks
from test_cli import longdoc
from transformers import AutoModel

from longdoc_fastai import LongDocClassifier, load_longdoc, longdoc_learner
from longdoc_fastai.cli import commands
from longdoc_fastai.jobs import recipes as candidates
from longdoc_fastai.jobs.recipes import Candidate, choose_encoder
from longdoc_fastai.learner import costs
from longdoc_fastai.learner.costs import Costs, ScorerSpeeds, Speeds, Work
from longdoc_fastai.learner.time_budget import Budget

DF = make_df(200, 0, longest=20).drop(columns="is_valid")
DF["text"] += [f" {words(10, seed)}" for seed in DF.index]  # so that no two are near copies
ENGLISH = candidates.ENGLISH
SMALL = ["--chunk-len", 16, "--bs", 32]


@pytest.fixture(scope="module")
def table(arch, tmp_path_factory):
    larger = save_small_encoder(tmp_path_factory.mktemp("larger"), "bert", num_hidden_layers=3)
    return [Candidate(arch, 1.0), Candidate(larger, 1.5, lr=3e-3), Candidate("only/for-a-gpu", 2.0, needs_gpu=True)]


@pytest.fixture(autouse=True)
def with_small_candidates(table, monkeypatch):
    monkeypatch.setattr(candidates, "MULTILINGUAL", table)  # made-up words are no English
    monkeypatch.setattr(candidates, "ENGLISH", table[:1])


def is_encoder_of(learn, arch):
    return learn.model.encoder.config.num_hidden_layers == AutoModel.from_pretrained(arch).config.num_hidden_layers


def test_the_largest_that_fits_is_taken(table):
    DF.to_csv("data.csv", index=False)
    said = longdoc("train", "data.csv", "--out", "model", "--epochs", 0, *SMALL).stderr
    assert f"The choice is {table[1].arch}" in said and table[2].arch not in said and "On 200 documents" in said, said
    assert is_encoder_of(load_longdoc("model"), table[1].arch) and not list(Path("model").glob(".longdoc*"))


@pytest.mark.parametrize(
    "device, n_documents, expected",
    [
        ("cuda", 500, "e5-large"),
        ("cuda", 5000, "e5-large"),
        ("cuda", 50_000, "e5-base"),
        ("cpu", 500, "e5-small"),
        ("cpu", 50_000, "L-2"),
    ],
)
def test_the_choice_follows_the_device_at_any_size(monkeypatch, device, n_documents, expected):
    """A simulated card that does 5e13 operations a second, or a processor that does 1e11, and slow scorers."""
    n_tokens, weights = 3000 * n_documents, {one.arch: one.n_weights for one in ENGLISH}
    work = Work(n_tokens, 0, n_documents, n_documents // 8, n_out=50, scorer_tokens={"words": n_tokens})

    def make_learner(arch):
        forward = 1e-7 + 2 * weights[arch] / (5e13 if device == "cuda" else 1e11)
        found = Costs(work, Speeds(forward, 3 * forward, 0.005, 0.002), 65_536, ScorerSpeeds({"words": 2e-5}))
        return SimpleNamespace(corpus=None, measure_costs=lambda *_: found)

    monkeypatch.setattr("longdoc_fastai.jobs.recipes.rank_device", lambda _: SimpleNamespace(type=device))
    choice = choose_encoder(SimpleNamespace(device=None), ENGLISH, make_learner, Budget.of_job(None, None, True, 3))
    assert expected in choice.arch


def test_an_encoder_that_cannot_fit_is_not_even_loaded(table, monkeypatch):
    monkeypatch.setattr(costs, "measure_speeds", lambda *arguments: Speeds(1, 3, 0, 0))
    dls, loaded = make_dls(table[0].arch, DF, valid_col=None), []

    def make_learner(arch):
        loaded.append(arch)
        return longdoc_learner(dls, arch=arch)

    choice = choose_encoder(dls, table, make_learner, Budget(1.1 * longdoc_learner(dls).measure_costs().frozen, None))
    assert loaded == [choice.arch] == [table[0].arch] and not choice.has_time_to_train


def test_an_encoder_that_cannot_be_had_is_passed_over(table):
    Path("empty").mkdir()
    dls = make_dls(table[0].arch, DF, valid_col=None)
    with pytest.warns(UserWarning, match="empty cannot be tried"):
        choice = choose_encoder(
            dls, [table[0], Candidate("empty", 2)], lambda arch: longdoc_learner(dls, arch=arch), Budget(600, None)
        )
    assert choice.arch == table[0].arch


def test_the_language_decides_the_table(table):
    english = DF.assign(text=DF.text + " and the court", is_valid=False)
    for df, expected in ((english, table[:1]), (english.assign(text=DF.text), table)):
        assert candidates.candidates_for(df.text) == expected


@pytest.mark.slow
def test_a_killed_run_keeps_its_encoder(table, monkeypatch):
    DF.to_csv("data.csv", index=False)
    command = ["train", "data.csv", "--out", "model", "--epochs", 1, "--freeze-epochs", 1, *SMALL]
    with monkeypatch.context() as patch:
        patch.setattr("longdoc_fastai.learner.core._finish", lambda *_, **__: (_ for _ in ()).throw(OSError()))
        longdoc(*command, fails=True)
    monkeypatch.setattr("longdoc_fastai.jobs.training.choose_encoder", None)
    assert f"The choice is {table[1].arch}" in longdoc(*command).stderr


def train_on_ranks(table):
    candidates.MULTILINGUAL, candidates.ENGLISH = table, table[:1]
    commands.train(Path("data.csv"), out=Path("model"), time_limit=3600, epochs=1, freeze_epochs=1, chunk_len=16, bs=32)


@pytest.mark.slow
def test_the_ranks_train_the_encoder_that_the_first_one_chose(table):
    DF.to_csv("data.csv", index=False)
    run_ranks(2, train_on_ranks, table)
    assert is_encoder_of(load_longdoc("model"), table[1].arch)


def test_the_estimator_chooses_too(table):
    classifier = LongDocClassifier("auto", time_limit=600, epochs=0, freeze_epochs=1, chunk_len=16, bs=32).fit(
        DF.text, DF.label
    )
    assert classifier.learner_.lr == 3e-3
    assert f"The choice is {table[1].arch}" in classifier.choice_ and classifier.score(DF.text, DF.label) > 0.95
