"""One table gives the same labels, split and errors through every way in."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from helpers import CUES, SAVED, make_df, make_dls, make_quick_learner, words
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import KINDS, noisy_df
from test_cli import longdoc

from longdoc_fastai import (
    CategoryBlock,
    ChunkedTextBlock,
    ChunkedTextDataLoaders,
    ColReader,
    ColSplitter,
    DataBlock,
    EndSplitter,
    MultiCategoryBlock,
    RandomSplitter,
    find_passages,
    load_longdoc,
    longdoc_learner,
)

SPLITS = {
    "by hash": {},
    "seed": {"seed": 3},
    "stratified": {"stratify": True, "seed": 1},
    "stratified by hash": {"stratify": True, "valid_pct": 0.3},
    "groups": {"group_col": "author"},
    "groups and a seed": {"group_col": "author", "seed": 0},
    "no groups": {"group_col": False, "seed": 2},
    "splitter": {"splitter": RandomSplitter(0.3, seed=5)},
    "splitter and groups": {"splitter": EndSplitter(0.3), "group_col": "author"},
}


def sides_of(arch, kind, split):
    df = noisy_df(60).drop(columns="is_valid").assign(author=[f"a{i % 17}" for i in range(60)])
    df = df[df.text.str.len() > 30]
    df.loc[df.index[3], ["label", "tags"]] = "rare"
    df = pd.concat([df, df[5:8]], ignore_index=True)
    options = KINDS[kind] | SPLITS[split]
    if "splitter" in options and kind in ("single", "multi", "questions"):
        df = df.replace("rare", "red")
    dls = make_dls(arch, df, valid_col=None, **options)
    return [list(map(str, getattr(dls, "vocab", []))), *(dl.items.index.tolist() for dl in dls.loaders)]


@pytest.mark.filterwarnings("ignore:.*validation texts")
@pytest.mark.parametrize("kind", KINDS)
def test_the_splits_and_their_order_are_those_that_checkpoints_were_made_with(arch, kind):
    pinned = json.loads((SAVED / "splits.json").read_text())[kind]
    assert {split: sides_of(arch, kind, split) for split in SPLITS} == pinned


def as_files(df):
    Path("in").mkdir(exist_ok=True)
    for row, text in df.text.items():
        Path("in", f"{row}.txt").write_text(text)
    return df.drop(columns="text").assign(file=[f"{row}.txt" for row in df.index])


def ways_in(arch, df, **options):
    df.to_csv("a.csv", index=False)
    df.to_excel("a.xlsx", index=False)
    options |= {"arch": arch, "chunk_len": 16}
    return [
        lambda: ChunkedTextDataLoaders.from_df(df, **options),
        lambda: ChunkedTextDataLoaders.from_csv("a.csv", **options),
        lambda: ChunkedTextDataLoaders.from_csv("a.xlsx", **options),
        lambda: ChunkedTextDataLoaders.from_files(as_files(df), "in", **options),
    ]


def batches(dls):
    return [list(getattr(dls, "vocab", [])), *([(x.tolist(), y.tolist()) for x, y in dl.dataset] for dl in dls.loaders)]


TYPED = {
    "single": ({}, {"label": ["red", "Red ", "green", "GREEN", "blue"]}),
    "multi": ({"label_delim": ";"}, {"label": ["red", "red; Green", "", "blue;red;", "green"]}),
    "flags": ({"label_col": ["a", "b"]}, {"a": ["x", "", "yes"], "b": ["no", "Yes", "", "?"]}),
    "questions": ({"label_col": ["a", "b"]}, {"a": ["red", "", "Green"], "b": ["none", "blue", "BLUE ", ""]}),
}


@settings(max_examples=12)
@given(seed=st.integers(0, 999), kind=st.sampled_from(list(TYPED)))
def test_a_typed_table_gives_the_same_labels_and_split(arch, tmp_path_factory, seed, kind):
    rng, (options, cells) = random.Random(seed), TYPED[kind]
    df = pd.DataFrame({name: rng.sample(some * 8, 24) for name, some in cells.items()})
    df["text"] = [words(12, seed * 100 + row) for row in range(24)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("table"))
        first, *others = (make() for make in ways_in(arch, df, **options))
        assert all(batches(dls) == batches(first) for dls in others)
        learn, rows = longdoc_learner(first), first.valid.items.index
        df.loc[rows].to_csv("valid.csv")
        true = [y for _, y in batches(first)[2]]
        for source in (None, df.loc[rows], "valid.csv"):
            assert learn.evaluate(source).true.squeeze().tolist() == pd.DataFrame(true).to_numpy().squeeze().tolist()


def test_a_datablock_and_the_command_line_read_it_alike(arch):
    df = noisy_df(40).assign(is_valid=lambda df: df.index >= 30)
    df.to_csv("a.csv")
    blocks, getters = (
        (ChunkedTextBlock(arch, 16), MultiCategoryBlock),
        [ColReader("text"), ColReader("tags", label_delim=";")],
    )
    own = DataBlock(blocks, getters=getters, splitter=ColSplitter()).dataloaders(df)
    longdoc(
        "train",
        "a.csv",
        "--out",
        "model",
        "--arch",
        arch,
        "--chunk-len",
        16,
        "--epochs",
        0,
        "--label-col",
        "tags",
        "--label-delim",
        ";",
    )
    expected = make_dls(arch, df, **KINDS["multi"])
    assert batches(own) == batches(load_longdoc("model", df).dls) == batches(expected)
    assert longdoc_learner(own).target == load_longdoc("model").target == expected.corpus.target


def table(**columns):
    return pd.DataFrame(columns).assign(text=lambda df: [words(9, seed) for seed in df.index])


REFUSED = {
    "semicolons": (table(label=["rent;repair", "repair;rent", "rent"] * 4), {}, "'rent;repair'.*label_delim=';'"),
    "commas": (table(label=["rent, repair", "repair", "rent"] * 4), {}, "label_delim=','"),
    "another separator": (table(label=["a;b", "a", "b", "b|a"] * 3), {"label_delim": ";"}, r"'b\|a'.*label_delim"),
    "one no": (
        table(a=["yes"] * 5 + ["no"] + [""] * 44, b=["x", ""] * 25),
        {"label_col": ["a", "b"]},
        "'a' has 5 yes, 1 no and 44 blank.*empty the noes.*question mark",
    ),
    "a failed formula": (table(label=["a", "b", "#N/A"] * 4), {}, "formula has failed"),
    "two labels": (table(label=["a", "b"] * 6).replace(words(9, 1), words(9, 0)), {}, "same text and different labels"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_every_way_in_refuses_the_same(arch, case):
    df, options, message = REFUSED[case]
    for make in ways_in(arch, df, **options):
        with pytest.raises(ValueError, match=message):
            make()
    flags = [part for name in options.get("label_col", []) for part in ("--label-col", name)]
    flags += ["--label-delim", ";"] * ("label_delim" in options)
    error = longdoc("train", "a.csv", "--out", "model", "--arch", arch, *flags, fails=True).stderr
    assert pd.Series([error]).str.contains(message)[0]


@pytest.mark.parametrize("case", ["a failed formula", "two labels"])
def test_so_do_a_datablock_evaluate_and_a_folder(arch, case):
    df, _, message = REFUSED[case]
    block = DataBlock(
        (ChunkedTextBlock(arch), CategoryBlock), getters=[ColReader("text"), ColReader("label")], splitter=EndSplitter()
    )
    learn = longdoc_learner(make_dls(arch, make_df().assign(label=["a", "b"] * 9)))
    calls = [lambda: longdoc_learner(block.dataloaders(df)), lambda: learn.evaluate(df)]
    if case == "two labels":
        for row in df.itertuples():
            Path("docs", row.label).mkdir(parents=True, exist_ok=True)
            Path("docs", row.label, f"{row.Index}.txt").write_text(row.text)
        calls.append(lambda: ChunkedTextDataLoaders.from_folder("docs", arch=arch))
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "cells, options, vocab",
    [
        (["{rent,repair}", "{rent}", "{}", '{"late fee",rent}'], {}, ["late fee", "rent", "repair"]),
        (["yes", "yes, in part", "no", "N/A"], {}, ["N/A", "no", "yes", "yes, in part"]),
        (["Lee, Ann", "Lee, Bo", "a/b", "a/c"], {}, ["Lee, Ann", "Lee, Bo", "a/b", "a/c"]),
        (["a;b", "b;a", "a", "b"], {"y_block": CategoryBlock}, ["a", "a;b", "b", "b;a"]),
    ],
)
def test_what_is_a_list_and_what_is_a_class(arch, cells, options, vocab):
    for make in ways_in(arch, table(label=cells * 3), **options):
        assert list(make().vocab) == vocab


def test_a_label_column_may_be_named_is_valid(arch):
    df = table(is_valid=[1, 0] * 20, other=[1, 1, 0, 0] * 10)
    df.to_csv("a.csv")
    longdoc(
        "train",
        "a.csv",
        "--out",
        "model",
        "--arch",
        arch,
        "--epochs",
        0,
        "--label-col",
        "is_valid",
        "--label-col",
        "other",
    )
    assert load_longdoc("model", df).evaluate().per_label.support.tolist() == [20, 20]


def test_only_a_prodigy_export_loses_its_rejected_rows(arch):
    df = table(label=["a", "b"] * 6, answer=["accept", "accept", "reject"] * 4)
    sizes = [len(make_dls(arch, one, valid_col=None, valid_pct=0).train_ds) for one in (df, df.assign(_task_hash=1))]
    assert sizes == [12, 8]


def test_advice_that_works(arch):
    with pytest.raises(TypeError, match=r"df\['a'\] \+"):
        make_dls(arch, text_col=["a", "b"])
    for name in ("cat_names", "wgts", "drop_mult"):
        with pytest.raises(TypeError, match=f"no option '{name}'. Remove it"):
            make_dls(arch, **{name: 1})
    Path("questions.json").write_text('{"pets": "The tenant may keep a cat."}')
    assert find_passages("The tenant may keep a cat.", "questions.json").label.tolist() == ["pets"]


def test_loaders_that_are_rebuilt_keep_the_labels_marks_and_groups(arch):
    df = noisy_df(80).assign(why=lambda df: [{"label": label} for label in df.label], author=lambda df: df.index // 4)
    dls = make_dls(arch, df, label_col=["label", "shade"], absent="none", evidence_col="why", group_col="author")
    rebuilt = longdoc_learner(type(dls)(dls.train.new(), dls.test_dl(df[60:], with_labels=True))).corpus
    assert rebuilt.target == dls.corpus.target and rebuilt.train.marks == dls.corpus.train.marks != []
    assert rebuilt.groups.numbers.tolist() == dls.corpus.groups.numbers.tolist()
    learn = make_quick_learner(arch, df)
    learn.dls.valid = learn.dls.test_dl(df[70:], with_labels=True)
    assert learn.corpus.valid.names == list(range(70, 80))


def test_train_reads_and_tokenizes_once(monkeypatch):
    from longdoc_fastai.text.chunks import Chunker

    texts = [f"The {CUES[i % 2]} house is on the corner of street {i}, and it is for sale." for i in range(20)]
    pd.DataFrame({"text": texts, "label": CUES[:2] * 10}).to_csv("a.csv")
    cut, seen = Chunker.cut_cleaned, []
    monkeypatch.setattr(Chunker, "cut_cleaned", lambda self, text: seen.append(text.texts[0]) or cut(self, text))
    longdoc("train", "a.csv", "--out", "model", "--time-limit", "4s")
    assert [seen.count(text) for text in texts] == [1] * 20
