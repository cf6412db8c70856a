"""Copies, near copies and the user's own groups stay on one side of every split and fold."""

import random
import warnings

import numpy as np
import pandas as pd
import pytest
from fastai.data.transforms import ColSplitter, EndSplitter, RandomSplitter
from helpers import make_dls, make_quick_learner, words
from test_cli import longdoc

from longdoc_fastai import load_longdoc
from longdoc_fastai.corpus.groups import find_groups, sketch_of
from longdoc_fastai.text.chunks import as_keys, text_key

DF = pd.DataFrame({"text": [words(60, seed) for seed in range(60)], "label": ["red", "green"] * 30})
DF["author"] = [f"Author {i // 4}" for i in range(60)]


def edited(text, n_edits, seed):
    rng, pieces = random.Random(seed), text.split()
    for place in rng.sample(range(len(pieces)), n_edits):
        pieces[place] = f"w{rng.randrange(40)}"
    return " ".join(pieces)


def groups_of(texts, names=()):
    return find_groups(as_keys(map(text_key, texts)), np.stack(list(map(sketch_of, texts))), names).numbers


def sides(dls, column):
    return set(dls.train.items[column]), set(dls.valid.items[column])


def test_near_copies_are_found_and_other_texts_are_not():
    texts = [edited(words(400, template), 8, copy) for template in range(100) for copy in range(3)]
    assert groups_of(texts).tolist() == np.arange(100).repeat(3).tolist()


def test_chinese_has_no_spaces_to_go_by():
    texts = ["".join(random.Random(seed).choices([chr(0x4E00 + i) for i in range(500)], k=300)) for seed in range(9)]
    assert groups_of([*texts, "甲方：李明。" + texts[3][:-5]]).tolist() == [*range(9), 3]


def test_a_form_that_all_share_is_no_group_but_copies_within_it_are():
    texts = [f"{words(300)} {words(150, seed)}" for seed in range(1, 31)]
    for more in ([], [f"{words(900)} {words(100, seed)}" for seed in range(31, 60)]):
        groups = groups_of([*texts, *more, edited(texts[7], 2, 0)])
        assert groups[-1] == groups[7] and np.bincount(groups).max() < 0.3 * len(groups)


def test_copies_do_not_chain_the_users_groups_into_one():
    names = [i // 4 for i in range(60)]
    texts = ["The same disclaimer." if i % 4 == 0 else text for i, text in enumerate(DF.text)]
    assert groups_of(texts, names).tolist() == names


def test_a_row_keeps_its_side_when_the_table_grows_or_is_sorted(arch):
    for options in ({}, {"group_col": "author"}):
        before = make_dls(arch, DF[:40], valid_col=None, **options)
        after = make_dls(arch, DF[::-1], valid_col=None, **options)
        assert all(then and then <= now for then, now in zip(sides(before, "text"), sides(after, "text"), strict=True))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"stratify": True}, {"splitter": RandomSplitter(0.3, 0)}])
def test_named_groups_stay_whole(arch, options):
    dls = make_dls(arch, DF, valid_col=None, group_col="author", **options)
    train, valid = sides(dls, "author")
    assert train and valid and train.isdisjoint(valid)
    corpus = dls.corpus
    authors = pd.concat([dls.train.items, dls.valid.items]).author.to_numpy()
    for folds in (corpus.folds(4), corpus.inner_folds.of_row):
        assert (pd.Series(folds).groupby(authors[: len(folds)]).nunique() == 1).all() and len(set(folds)) > 3


def test_a_splitter_of_fastais_is_obeyed_and_a_split_that_parts_a_named_group_is_not_scored(arch):
    assert make_dls(arch, DF, valid_col=None, splitter=EndSplitter(0.1)).valid.items.index.tolist() == list(
        range(54, 60)
    )
    marked = DF.assign(late=DF.index >= 50)
    assert len(make_dls(arch, marked, valid_col=None, splitter=ColSplitter("late")).valid_ds) == 10
    with pytest.warns(UserWarning, match="2 of 10 validation texts are in one group with .* rows 50.* 51"):
        assert make_dls(arch, marked, valid_col="late", group_col="author").corpus.checked.names[0] == 52
    with pytest.raises(ValueError, match="Did you mean 'author'"):
        make_dls(arch, DF, valid_col=None, group_col="auther")
    with pytest.raises(ValueError, match="Give one of them"):
        make_dls(arch, marked, valid_col="late", splitter=EndSplitter())


def test_near_copies_across_the_users_split_are_not_scored(arch):
    copies = DF[:6].assign(text=[edited(text, 1, 0) for text in DF.text[:6]]).set_axis(list("abcdef"))
    df = pd.concat([DF.assign(is_valid=DF.index >= 45), copies.assign(is_valid=True)])
    with pytest.warns(UserWarning, match="6 of 21 validation texts are near copies"):
        learn = make_quick_learner(arch, df)
    assert learn.evaluate().documents == list(range(45, 60))
    learn.save_pretrained("model")
    assert load_longdoc("model").evaluate(df[45:]).documents == list(range(45, 60))
    with warnings.catch_warnings(action="error"):
        dls = make_dls(arch, df, group_col=False)
    assert len(dls.corpus.checked) == 21


def test_the_command_line_and_a_saved_model_know_the_groups(arch):
    DF[:48].to_csv("a.csv")
    options = ["--arch", arch, "--epochs", 0, "--valid-pct", 0.3, "--group-col", "author"]
    longdoc("train", "a.csv", "--out", "model", *options)
    before = sides(load_longdoc("model", DF[:48]).dls, "author")
    more = DF.assign(author=[*DF.author[:48], *DF.author[:48:4]])
    assert sides(load_longdoc("model", more).dls, "author") == before and before[1] and before[0].isdisjoint(before[1])


def test_a_loaded_model_knows_many_near_copies_of_one_row_and_says_what_it_cannot_know(arch):
    learn = make_quick_learner(arch, DF, {"valid_col": None, "group_col": "author"})
    learn.save_pretrained("model")
    copies = learn.dls.train.items[:2].loc[lambda rows: rows.index.repeat(7)]
    copies = copies.assign(text=[f"{text} {words(2, seed)}" for seed, text in enumerate(copies.text)])
    with pytest.raises(ValueError, match="14 document.* near copies"):
        load_longdoc("model").evaluate(copies)
    new = DF.assign(text=[words(60, 100 + seed) for seed in range(60)])
    assert "may be of groups that it was trained on" in load_longdoc("model").evaluate(new).verdict
    assert set(new.author[learn.evaluate(new).documents]) == set(learn.dls.valid.items.author)


def test_a_form_that_is_not_kept_apart_is_named_and_few_groups_still_give_validation_rows(arch):
    df = DF.assign(text=[f"{words(200, i % 2)} {words(5, i)}" for i in range(60)], author=DF.index // 15)
    learn = make_quick_learner(arch, df, {"valid_col": None, "group_col": "author"})
    assert "15 of these documents are made from a form" in " ".join(learn.evaluate().notes)


def test_weights_remember_their_rows_under_another_split(arch):
    learn = make_quick_learner(arch, DF.assign(is_valid=DF.index >= 45))
    learn.fit(1)
    learn.save("weights")
    other = make_quick_learner(arch, DF.assign(is_valid=DF.index >= 30)).load("weights")
    assert other.evaluate().documents == list(range(45, 60))
