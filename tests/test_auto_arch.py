"""`arch="auto"`, with small encoders for candidates."""

import re
from pathlib import Path

import pytest
from helpers import make_df, make_dls, save_small_encoder, words
from processes import run_ranks
from test_cli import longdoc
from transformers import AutoModel

from longdoc_fastai import LongDocClassifier, RegressionBlock, load_longdoc, longdoc_learner
from longdoc_fastai.cli import training
from longdoc_fastai.diagnose.speeds import Speeds
from longdoc_fastai.learner import timing
from longdoc_fastai.workflows import candidates
from longdoc_fastai.workflows.candidates import Candidate
from longdoc_fastai.workflows.choosing import choose_encoder

DF = make_df(200, 0, longest=20).drop(columns="is_valid")
DF["text"] += [f" {words(10, seed)}" for seed in DF.index]  # so that no two are near copies
SMALL = ["--chunk-len", 16, "--bs", 32]


@pytest.fixture(scope="module")
def table(arch, tmp_path_factory):
    """A useful encoder, and a larger one to which all words are the same."""
    blind = save_small_encoder(tmp_path_factory.mktemp("blind"), "bert", num_hidden_layers=3)
    model = AutoModel.from_pretrained(blind)
    model.get_input_embeddings().weight.data.zero_()
    model.save_pretrained(blind)
    return [Candidate(arch, 1.0, lr=3e-3), Candidate(blind, 1.5), Candidate("only/for-a-gpu", 2.0, needs_gpu=True)]


@pytest.fixture(autouse=True)
def with_small_candidates(table, monkeypatch):
    monkeypatch.setattr(candidates, "MULTILINGUAL", table)  # made-up words are no English
    monkeypatch.setattr(candidates, "ENGLISH", table[:1])


def is_encoder_of(learn, arch):
    return learn.model.encoder.config.num_hidden_layers == AutoModel.from_pretrained(arch).config.num_hidden_layers


def test_the_trial_finds_the_better_encoder_and_its_rows_are_not_reported(table):
    DF.to_csv("data.csv", index=False)
    said = longdoc("train", "data.csv", "--out", "model", "--epochs", 0, *SMALL).stderr
    assert f"The choice is {table[0].arch}" in said and table[1].arch in said and table[2].arch not in said
    n_tried = int(re.search(r"linear probe on (\d+) training rows", said)[1])
    assert n_tried >= 32 and f"On {200 - n_tried} documents" in said, said
    learn = load_longdoc("model")
    assert is_encoder_of(learn, table[0].arch) and len(learn.current_record().review_rows) == 200 - n_tried
    assert not list(Path("model").glob(".longdoc*"))


@pytest.mark.parametrize(
    "labels, options", [(["a;b", "c"], {"label_delim": ";"}), ([1.5, 7.25], {"y_block": RegressionBlock()})]
)
def test_the_trial_serves_other_targets(table, labels, options):
    df = DF.assign(label=DF.label.map(dict(zip(["red", "green"], labels, strict=True))))
    dls = make_dls(table[0].arch, df, valid_col=None, valid_pct=0, **options)
    assert choose_encoder(dls, table, lambda arch: longdoc_learner(dls, arch=arch), 3600).arch == table[0].arch


def test_an_encoder_that_cannot_fit_is_not_even_loaded(table, monkeypatch):
    monkeypatch.setattr(timing, "measure_speeds", lambda *arguments: Speeds(1, 3, 0, 0))
    dls, loaded = make_dls(table[0].arch, DF, valid_col=None), []

    def make_learner(arch):
        loaded.append(arch)
        return longdoc_learner(dls, arch=arch)

    choice = choose_encoder(dls, table, make_learner, 1.1 * longdoc_learner(dls).measure_costs().frozen)
    assert loaded == [choice.arch] == [table[0].arch] and not choice.has_time_to_train


def test_an_encoder_that_cannot_be_had_is_passed_over(table):
    Path("empty").mkdir()
    dls = make_dls(table[0].arch, DF, valid_col=None)
    with pytest.warns(UserWarning, match="empty cannot be tried"):
        choice = choose_encoder(
            dls, [table[0], Candidate("empty", 2)], lambda arch: longdoc_learner(dls, arch=arch), 600
        )
    assert choice.arch == table[0].arch


def test_the_language_decides_the_table(table):
    english = DF.assign(text=DF.text + " and the court", is_valid=False)
    for df, expected in ((english, table[:1]), (english.assign(text=DF.text), table)):
        read = lambda arch, df=df: make_dls("google/bert_uncased_L-2_H-128_A-2", df)  # noqa: E731
        assert candidates.read_for_its_language(read, lambda dls: dls)[1] == expected


def test_a_killed_run_keeps_its_encoder(table, monkeypatch):
    DF.to_csv("data.csv", index=False)
    command = ["train", "data.csv", "--out", "model", "--epochs", 1, "--freeze-epochs", 1, *SMALL]
    with monkeypatch.context() as patch:
        patch.setattr(
            "longdoc_fastai.learner.tuning.TuningLearner._finish", lambda *_: (_ for _ in ()).throw(OSError())
        )
        longdoc(*command, fails=True)
    monkeypatch.setattr("longdoc_fastai.cli.auto_arch.choose_encoder", None)
    assert f"The choice is {table[0].arch}" in longdoc(*command).stderr


def train_on_ranks(table):
    candidates.MULTILINGUAL, candidates.ENGLISH = table, table[:1]
    training.train([Path("data.csv")], Path("model"), time_limit=3600, epochs=1, freeze_epochs=1, chunk_len=16, bs=32)


def test_the_ranks_train_the_encoder_that_the_first_one_chose(table):
    DF.to_csv("data.csv", index=False)
    run_ranks(2, train_on_ranks, table)
    assert is_encoder_of(load_longdoc("model"), table[0].arch)


def test_the_estimator_chooses_too(table):
    classifier = LongDocClassifier("auto", time_limit=600, epochs=0, freeze_epochs=1, chunk_len=16, bs=32).fit(
        DF.text, DF.label
    )
    assert classifier.learner_.lr == 3e-3
    assert f"The choice is {table[0].arch}" in classifier.choice_ and classifier.score(DF.text, DF.label) > 0.95
