"""All later code opens what a release stored. `release.py` wrote those files."""

import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from helpers import SAVED, make_df, make_dls, quiet
from openpyxl import load_workbook
from release import BLENDED, KINDS, LABELLED, QUESTIONS, TEXTS, Interrupt, answers, checkpointed_run, learner_of

from longdoc_fastai import ChunkedTextDataLoaders, Labeller, Predictor, load_longdoc
from longdoc_fastai.storage import pickles

RELEASE, SECOND, THIRD, FOURTH = (SAVED / f"release-0.{number}.0" for number in (1, 2, 3, 4))
since_third = pytest.mark.parametrize("release", [THIRD, FOURTH], ids=lambda folder: folder.name)
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
for case in EXPECTED["answers"].values():  # the third text was empty, which gets no answer now
    case |= {name: case[name][:2] for name in ("texts", "outputs")}
    case["table"] = {name: cells[:2] for name, cells in case["table"].items()}
LOOSELY = {"atol": 1e-5, "check_dtype": False}


@pytest.fixture(params=[SECOND, THIRD, FOURTH], ids=lambda folder: folder.name)
def blended(request):
    """The folder of a release whose models have a blend."""
    return request.param


def pinned_answers(folder, kind):
    return json.loads((folder / "expected.json").read_text())["answers"][kind]


def assert_same_answers(found, expected):
    assert (found["types"], found["texts"]) == (expected["types"], expected["texts"])
    for name in ("outputs", "effects"):
        torch.testing.assert_close(found[name], expected[name], atol=1e-5, rtol=0)
    pd.testing.assert_frame_equal(pd.DataFrame(found["table"]), pd.DataFrame(expected["table"]), atol=1e-5)


@pytest.mark.pickles
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_answers_as_it_did_and_trains_on(kind):
    learn = load_learner(RELEASE / f"{kind}.export")
    assert_same_answers(answers(learn), EXPECTED["answers"][kind])
    columns, data, _ = KINDS[kind]
    learn.dls = make_dls(str(RELEASE / "encoder"), make_df().assign(**columns), **data)
    quiet(learn).fit(1)
    learn.export()
    learn.save_pretrained("model")
    assert load_learner("export.pkl").predict_df(TEXTS).equals(learn.predict_df(TEXTS))


@pytest.mark.pickles
@pytest.mark.parametrize("kind", BLENDED)
def test_a_blended_export_answers_as_it_did_and_trains_on(blended, kind):
    learn, expected = load_learner(blended / f"{kind}.export"), pinned_answers(blended, kind)
    assert_same_answers(answers(learn), expected)
    pd.testing.assert_frame_equal(learn.predict_df(TEXTS, review=0.2), pd.DataFrame(expected["review"]), **LOOSELY)
    columns, data, _ = BLENDED[kind]
    learn.dls = make_dls(str(blended / "encoder"), make_df().assign(**columns), **data)
    quiet(learn).fine_tune(1)
    learn.export()
    assert load_learner("export.pkl").predict_df(TEXTS).equals(learn.predict_df(TEXTS))


@pytest.mark.parametrize("kind", BLENDED)
def test_blended_weights_and_saved_models_answer_as_they_did(blended, kind):
    expected = pinned_answers(blended, kind)
    for learn in (learner_of(kind, str(blended / "encoder")).load(str(blended / kind)), load_longdoc(blended / kind)):
        assert_same_answers(answers(learn), expected)
    pd.testing.assert_frame_equal(learn.predict_df(TEXTS, review=0.2), pd.DataFrame(expected["review"]), **LOOSELY)


def test_a_workbook_is_still_a_table_of_labels():
    book = load_workbook(SECOND / "answers.xlsx")
    book["Answers"].delete_cols([cell.value for cell in book["Answers"][1]].index("n_chunks") + 1)  # all are checked
    book.save("checked.xlsx")
    assert load_longdoc(SECOND / "blended-questions").evaluate("checked.xlsx").summary.accuracy == 1


@since_third
def test_the_checked_answers_of_a_workbook_with_a_row_for_each_are_still_labels(release):
    book = load_workbook(release / "answers.xlsx")
    header, *rows = book["Answers"].rows
    columns = [cell.value for cell in header]
    for row in rows:
        row[columns.index("checked")].value = "x"
    book.save("checked.xlsx")
    rows = ChunkedTextDataLoaders.from_csv("checked.xlsx", arch=release / "encoder", valid_pct=0).train_ds.items
    given = load_longdoc(release / "blended-questions").predict_df(rows.text)
    assert len(rows) == 18 and all(
        rows[name].tolist() == given[f"prediction_{name}"].tolist() for name in ("label", "law")
    )


@pytest.mark.slow
@pytest.mark.pickles
def test_exports_open_in_a_process_that_has_imported_nothing_of_ours():
    code = "import sys; from fastai.learner import load_learner\n"
    code += "print(*(type(load_learner(f)).__name__ for f in sys.argv[1:]))"
    files = [RELEASE / "multi.export", RELEASE / "equalized.export"]
    run = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True)
    assert run.stdout.split() == ["LongDocLearner", "EqualizedLearner"], run.stderr


@pytest.mark.filterwarnings("error:.*optimizer state")
@pytest.mark.parametrize("kind", KINDS)
def test_saved_weights_load_with_their_optimizer(kind):
    learn = learner_of(kind, str(RELEASE / "encoder")).load(str(RELEASE / kind))
    torch.testing.assert_close(answers(learn)["outputs"], EXPECTED["answers"][kind]["outputs"], atol=1e-5, rtol=0)
    learn.fit(1)
    assert {state["step"] for state in learn.opt.state_dict()["state"]} == {9}


def test_each_name_that_a_pickle_may_hold_is_found():
    for module in pickles._MODULES:
        assert pickle.loads(f"c{module}\nReadLabels\n.".encode()).__name__ == "ReadColumns"
    assert all(callable(pickle.loads(f"clongdoc_fastai.block\n{name}\n.".encode())) for name in pickles._PLACES)
    with pytest.raises(ImportError):
        exec("from longdoc_fastai.shards import cached_shard")


@pytest.mark.parametrize("write", ["save_pretrained", "export_onnx", "export"])
def test_an_earlier_models_rare_wording_is_not_written_out_again(write):
    learn = load_longdoc(SECOND / "blended-multi")
    with pytest.raises(ValueError, match="Fit it again"):
        getattr(learn, write)("copy")
    assert not Path("copy").exists()


def pinned_other(folder, name):
    return json.loads((folder / "expected-others.json").read_text())[name]


@since_third
@pytest.mark.parametrize("phase, n_left", [("warm-up", 6), ("second-phase", 2)])
def test_a_checkpoint_of_fine_tune_resumes(release, phase, n_left):
    counter = Interrupt()
    found = checkpointed_run(release, Path(shutil.copy(release / f"{phase}.ckpt", ".")).absolute(), counter)
    assert counter.n_run == n_left
    if phase == "second-phase":  # a warm-up may start again
        torch.testing.assert_close(found, pinned_other(release, "checkpoints"), atol=1e-3, rtol=0)


@since_third
@pytest.mark.pickles
def test_a_stock_learner_around_the_block_answers_as_it_did(release):
    learn = load_learner(release / "stock-learner.export")
    found = [learn.predict(text)[2].tolist() for text in TEXTS]
    torch.testing.assert_close(found, pinned_other(release, "stock-learner"), atol=1e-5, rtol=0)


@since_third
def test_the_widget_goes_on_from_its_earlier_file(release):
    labeller = Labeller(LABELLED, QUESTIONS, shutil.copy(release / "widget.csv", "."), arch=release / "encoder")
    assert (labeller.widget.document["name"], labeller.widget.question["name"]) == ("note", "green")
    labeller.handle({"step": labeller.widget.question["step"], "action": "answer", "answer": 0, "marks": []})
    rows = labeller.dataloaders().train_ds.items.sort_index()
    assert rows[["red", "green"]].fillna("").to_numpy().tolist() == [["yes", ""], ["no", "yes"]]


@pytest.mark.pickles
@pytest.mark.filterwarnings("ignore:.*validation texts")
def test_pickled_loaders_read_labels_as_they_did():
    with gzip.open(THIRD / "loaders.pkl.gz") as file:
        stored = torch.load(io.BytesIO(file.read()), weights_only=False)
    for dls, expected in stored["cases"].values():
        again = dls.test_dl(stored["table"][9:], with_labels=True)
        assert [[y.tolist() for _, y in dl.dataset] for dl in (dls.valid, again)] == [expected] * 2
    corpus = stored["cases"]["questions"][0].corpus
    assert corpus.target.absent == "none" and any(corpus.train.marks)


def test_an_onnx_export_answers_as_its_learner_did():
    found, expected = (
        Predictor(FOURTH / "onnx").predict_df(TEXTS, review=0.2),
        pinned_answers(FOURTH, "blended-questions"),
    )
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected["review"]), atol=1e-4, check_dtype=False)
