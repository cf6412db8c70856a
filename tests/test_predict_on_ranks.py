"""`longdoc predict` on several ranks writes what one process does."""

import os
import warnings
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_df, make_quick_learner, words
from processes import run_ranks, start_ranks

from longdoc_fastai.jobs import predicting


@pytest.fixture(scope="module")
def folder(arch, tmp_path_factory):
    learn, folder = make_quick_learner(arch, make_df(24, 24)), tmp_path_factory.mktemp("ranks")
    learn.fine_tune(0, freeze_epochs=1)
    learn.save_pretrained(folder / "model")
    learn.export_onnx(folder / "export")
    return folder


def predict(model, source, out, machine=None):
    """Returns how many documents this rank has scored. The other ranks may be on a `machine` with its own files."""
    if machine and os.environ["RANK"] != "0":
        os.chdir(machine)
    scored, score_texts = [], predicting.score_texts
    predicting.score_texts = lambda pipeline, texts, *rest: scored.extend(texts) or score_texts(pipeline, texts, *rest)
    try:
        predicting.predict(Path(model), Path(source), Path(out), evidence=True, review=0.8)
    except ValueError as error:
        assert "1 document(s) could not be read" in str(error)
    return len(scored)


def assert_same_output():
    for suffix in (".csv", ".passages.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(f"shared{suffix}"), pd.read_csv(f"one{suffix}"), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name, world", [("model", 2), ("export", 3)])
def test_a_table_is_shared_out(folder, name, world):
    pd.DataFrame({"id": range(400), "text": [words(i % 50 + (i > 0), i) for i in range(400)]}).to_csv("new.csv")
    run_ranks(0, predict, folder / name, "new.csv", "one.csv")
    assert min(run_ranks(world, predict, folder / name, "new.csv", "shared.csv")) > 0.8 * 400 / world
    assert_same_output()


def test_a_file_that_another_machine_lacks_or_has_changed_is_read_by_the_first(folder):
    for root in ("documents", "other/documents"):
        Path(root).mkdir(parents=True)
        for i in range(30):
            if root == "documents" or i % 3:
                Path(root, f"{i:02}.txt").write_text(words(20, i if root == "documents" or i % 3 == 1 else 99))
    run_ranks(0, predict, folder / "model", "documents", "one.csv")
    counts = run_ranks(2, predict, folder / "model", "documents", "shared.csv", "other")
    assert sum(counts) == 30 and 0 < counts[1] <= 10 and os.listdir("other") == ["documents"]
    assert_same_output()


def test_an_error_on_the_first_rank_ends_all(folder):
    Path("new.csv").write_text("body\nred\n")
    outcomes = start_ranks(2, predicting.predict, folder / "model", Path("new.csv"), Path("out.csv"))
    assert all(outcome.exit_code for outcome in outcomes) and "column" in outcomes[0].output


def warnings_of_predict(*arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        predict(*arguments)
    return " ".join(str(one.message) for one in caught)


def test_the_first_rank_gives_the_warnings_of_all(folder):
    Path("in").mkdir()
    for i in range(4):
        Path("in", f"{i}.txt").write_text(f"{words(20, i)} “w1”", "cp1252")
    said = run_ranks(2, warnings_of_predict, folder / "export", "in", "out.csv")[0]
    assert all(f"{i}.txt is not UTF-8" in said for i in range(4))
