"""The steps of the fastai course, and `predict_df`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import IPython.display
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_df, make_dls, make_quick_learner, quiet, weights, words

from longdoc_fastai import (
    SGD,
    CategoryBlock,
    ChunkedTextBlock,
    ClassificationInterpretation,
    ColReader,
    ColSplitter,
    DataBlock,
    EarlyStoppingCallback,
    FuncSplitter,
    GradientAccumulation,
    Interpretation,
    L,
    Pipeline,
    RandomSplitter,
    RegressionBlock,
    SaveModelCallback,
    Sections,
    TrainTestSplitter,
    longdoc_learner,
    set_seed,
)
from longdoc_fastai import running as progress


@pytest.fixture
def shown(monkeypatch):
    tables = []
    monkeypatch.setattr(IPython.display, "display", tables.append)
    return tables


@pytest.fixture(scope="module")
def trained(arch):
    learn = make_quick_learner(arch, make_df(12, 11), dropout=True)
    learn.fit(1)
    return learn


def datablock(arch, **options):
    options = {"get_x": ColReader("text"), "get_y": ColReader("label"), "splitter": ColSplitter()} | options
    return DataBlock((ChunkedTextBlock(arch, chunk_len=16), CategoryBlock), **options)


@pytest.mark.parametrize("splitter", [RandomSplitter(seed=0), TrainTestSplitter(random_state=0), ColSplitter()])
def test_a_datablock_with_any_splitter(arch, splitter):
    set_seed(0)
    dls = datablock(arch, splitter=splitter).dataloaders(make_df(43, 10), bs=5)
    assert sum(len(y) for dl in dls.loaders for _, y in dl) == 53
    learn = quiet(longdoc_learner(dls))
    learn.fit_one_cycle(6)
    assert [learn.predict(f"{cue} w1 w2 " * 10)[0] for cue in ("red", "green")] == ["red", "green"]


def test_a_datablock_of_files(arch, tmp_path):
    for i, row in make_df().iterrows():
        (tmp_path / f"{row.label}_{i}.txt").write_text(row.text)
    block = datablock(
        arch,
        get_x=lambda path: path.read_text(),
        get_y=lambda path: path.stem.split("_")[0],
        splitter=FuncSplitter(lambda path: path.stem.endswith("7")),
    )
    learn = quiet(longdoc_learner(block.dataloaders(sorted(tmp_path.glob("*.txt")))))
    assert torch.equal(learn.predict(tmp_path / "red_0.txt")[2], learn.predict(make_df().text[0])[2])
    assert learn.predict_df(tmp_path / "red_0.txt").equals(learn.predict_df(make_df().text[0]))


def test_summaries(arch, capsys):
    datablock(arch).summary(make_df())
    assert "TensorChunks of size 4x" in capsys.readouterr().out
    learn = make_quick_learner(arch)
    total = sum(parameter.numel() for parameter in learn.model.parameters())
    assert f"Total params: {total:,}" in learn.summary()


def test_lr_find_leaves_the_weights(arch):
    learn = make_quick_learner(arch)
    before = weights(learn.model)
    assert 1e-7 < learn.lr_find(num_it=30, show_plot=False).valley < 10
    assert torch.equal(weights(learn.model), before)


def test_show_results(trained, shown):
    trained.show_results(shuffle=False, trunc_at=None)
    frame, texts = shown[0].frame, trained.dls.valid_ds.items.text[:4]
    assert frame.text.tolist() == texts.tolist()
    assert frame.prediction.tolist() == trained.predict_df(texts).prediction.tolist()


def test_tables_escape_texts_and_labels(arch, shown):
    df = make_df().assign(text=["<red>", "<red> w1"] * 9, label=["<b>", "<i>"] * 9)
    make_quick_learner(arch, df).show_results()
    html = shown[0]._repr_html_()
    assert "&lt; red &gt;" in html and "&lt;b&gt;" in html and "<b>" not in html and "<i>" not in html


def test_interpretation(trained, shown):
    valid = trained.dls.valid_ds.items
    table = trained.predict_df(valid)
    interpretation = ClassificationInterpretation.from_learner(trained)
    expected = [
        [((valid.label == a) & (table.prediction == p)).sum() for p in ("green", "red")] for a in ("green", "red")
    ]
    assert interpretation.confusion_matrix().tolist() == expected
    assert sum(count for _, _, count in interpretation.most_confused()) == (valid.label != table.prediction).sum()

    interpretation.plot_top_losses(9, trunc_at=None)  # more than a batch, of unequal shapes
    losses = -np.log(table.p_red.where(valid.label == "red", table.p_green)).sort_values()[:9]
    assert shown[0].frame.text.tolist() == valid.text[losses.index].tolist()
    assert shown[0].frame.target.tolist() == valid.label[losses.index].tolist()
    np.testing.assert_allclose(shown[0].frame.loss, losses, atol=1e-5)


@pytest.mark.parametrize("data", [{"label_delim": ";"}, {"label_col": "number", "y_block": RegressionBlock}])
def test_tables_for_other_targets(arch, shown, data):
    learn = make_quick_learner(arch, make_df().assign(number=np.arange(18.0)), data)
    learn.dls.show_batch()
    learn.show_results(shuffle=False)
    Interpretation.from_learner(learn).plot_top_losses(5)
    assert [len(table.frame) for table in shown] == [4, 4, 5]
    assert shown[1].frame.target.tolist() == ([12, 13, 14, 15] if "y_block" in data else ["red", "green"] * 2)
    assert shown[2].frame.loss.is_monotonic_decreasing


@pytest.mark.filterwarnings("ignore:max_chunks")
def test_tta_averages_random_chunks(arch, trained):
    torch.testing.assert_close(trained.tta(n=2)[0], trained.get_preds()[0])
    learn = make_quick_learner(arch, data={"max_chunks": 1, "keep": "random"})
    assert not torch.allclose(learn.tta(n=2)[0], learn.get_preds()[0])


def test_weighted_dataloaders(arch):
    df = make_df(40, 6)
    dls = datablock(arch).weighted_dataloaders(df, np.where(df.label == "red", 1, 1e-9), bs=4)
    assert {label for _, y in dls.train for label in y.tolist()} == {1}
    learn = quiet(longdoc_learner(dls))
    learn.fit(1)
    learn.export()
    assert learn.predict("red")[0] == "red"


def test_gradient_accumulation_equals_a_larger_batch(arch):
    small, large = (make_quick_learner(arch, data={"bs": bs, "shuffle": False}, opt_func=SGD) for bs in (2, 6))
    small.fit(1, 0.01, cbs=GradientAccumulation(6))
    large.fit(1, 0.01)
    torch.testing.assert_close(weights(small.model), weights(large.model), atol=1e-6, rtol=0)


def test_early_stopping_and_the_best_model(arch):
    df = make_df()
    df.loc[df.is_valid, "label"] = ["green", "red"] * 3  # wrong, so that validation gets worse
    learn = make_quick_learner(arch, df)
    learn.fit(20, 1e-3, cbs=[EarlyStoppingCallback(patience=2), SaveModelCallback()])
    losses = [row[1] for row in learn.recorder.values]
    assert len(losses) < 20 and learn.validate()[0] == pytest.approx(min(losses)) != losses[-1]


def test_workers_after_the_tokenizer_was_used(arch, capfd):
    alone, with_workers = (make_quick_learner(arch, data={"num_workers": n}) for n in (0, 2))
    for learn in (alone, with_workers):
        learn.fit(2)
    assert torch.equal(weights(alone.model), weights(with_workers.model))
    assert "TOKENIZERS_PARALLELISM" not in capfd.readouterr().err


TEXTS = [words(50), "red w1", words(20, seed=1)]


@pytest.mark.parametrize(
    "make_input, index",
    [
        (list, [0, 1, 2]),
        (tuple, [0, 1, 2]),
        (iter, [0, 1, 2]),
        (np.array, [0, 1, 2]),
        (lambda texts: np.array(texts)[:, None], [0, 1, 2]),
        (lambda texts: pd.Series(texts, index=[9, 9, 1]), [9, 9, 1]),
        (lambda texts: dict(zip("cab", texts, strict=True)), list("cab")),
        (lambda texts: pd.DataFrame({"id": 1, "text": texts}, index=list("xyz")), list("xyz")),
        (lambda texts: pd.DataFrame({"body": texts}), [0, 1, 2]),
        (lambda texts: {"id": [1, 2, 3], "text": texts}, [0, 1, 2]),
        (lambda texts: [{"id": 1, "text": text} for text in texts], [0, 1, 2]),
    ],
)
def test_predict_df_takes_any_collection(trained, make_input, index):
    table = trained.predict_df(make_input(TEXTS))
    labels, _, probabilities = zip(*map(trained.predict, TEXTS), strict=True)
    assert table.index.tolist() == index and table.prediction.tolist() == list(labels)
    np.testing.assert_allclose(table[["p_green", "p_red"]], torch.stack(probabilities), atol=1e-5)
    assert table.n_tokens.tolist() == [50, 2, 20] and table.n_chunks.tolist() == [4, 1, 2]


def test_predict_df_of_one_or_no_document(trained):
    assert trained.predict_df(Sections(["red", "w1"])).n_chunks.tolist() == [2]
    assert trained.predict_df([]).shape == (0, 5)


def test_predict_df_uses_the_users_own_getter(arch):
    block = datablock(arch, get_x=lambda row: Sections([row.label, row.text]))
    learn = quiet(longdoc_learner(block.dataloaders(make_df())))
    np.testing.assert_allclose(learn.predict_df(make_df()[12:]).p_red, learn.get_preds()[0][:, 1], atol=1e-5)


@pytest.mark.parametrize(
    "get_x",
    [
        ColReader("text", pref="blue blue "),
        Pipeline([ColReader("text"), lambda text: text.replace("red", "w1")]),
        lambda row: row.text[:10],
    ],
)
def test_predict_df_runs_every_getter(arch, get_x):
    learn, valid = quiet(longdoc_learner(datablock(arch, get_x=get_x).dataloaders(make_df()))), make_df()[12:]
    for table in (valid, valid[["text"]]):
        np.testing.assert_allclose(learn.predict_df(table).p_red, learn.get_preds()[0][:, 1], atol=1e-6)
    assert learn.predict_df("red red").p_red[0] == pytest.approx(learn.predict("red red")[2][1].item(), abs=1e-6)


def test_bad_input_to_predict(trained):
    with pytest.raises(ValueError, match="text is missing in row 1"):
        trained.predict_df(["red", None])
    with pytest.raises(ValueError, match="no column 'text'"):
        trained.predict_df(pd.DataFrame({"id": [1], "body": ["red"]}))
    with pytest.raises(ValueError, match="text is missing"):
        trained.predict(None)
    with pytest.raises(TypeError, match="predict_df for several"):
        trained.predict(["red", "green"])


def test_predict_df_shows_progress_only_on_a_long_job(arch, monkeypatch):
    bars, trained = [], longdoc_learner(make_dls(arch))
    monkeypatch.setattr(
        "fastprogress.fastprogress.progress_bar", lambda items, total, leave: bars.append(total) or L(items)
    )
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=4).__next__)
    assert len(trained.predict_df("red")) == 1 and bars == []
    assert len(trained.predict_df(TEXTS)) == 3 and bars == [2]


def test_predictions_from_many_threads(trained):
    texts = [words(30 + 7 * seed, seed) for seed in range(32)]
    expected = trained.predict_df(texts).p_red
    trained.model.train()

    def request(i):
        return trained.predict_df(texts[i]).p_red[0] if i % 4 else trained.predict(texts[i])[2][1]

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose(list(pool.map(request, range(32))), expected, atol=1e-5)
