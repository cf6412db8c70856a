"""What the user has set, and what a fit has found, is neither lost nor overruled."""

import pickletools
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import TINY_BERT, make_df, make_quick_learner, weights, words
from sklearn.metrics import classification_report, f1_score
from test_thresholds import multi_label_learner

from longdoc_fastai import (
    BCEWithLogitsLossFlat,
    Callback,
    ClassificationInterpretation,
    CrossEntropyLossFlat,
    CSVLogger,
    F1ScoreMulti,
    FocalLossFlat,
    Learner,
    MixUp,
    RegressionBlock,
    ResumeCallback,
    SaveModelCallback,
    accuracy_multi,
    load_learner,
)


def test_save_and_load_keep_the_threshold_and_who_set_it(arch):
    learn = multi_label_learner(arch)
    learn.fit(2, 1e-3)
    learn.save("fitted")
    loaded = multi_label_learner(arch).load("fitted")
    assert loaded.threshold == learn.threshold != 0.5 and loaded.has_fitted_threshold
    learn.threshold = {"red": 0.25}
    learn.save("own")
    assert loaded.load("own").threshold.tolist() == pytest.approx([loaded.threshold[0].item()] * 2 + [0.25])
    assert torch.equal(loaded.load("fitted").threshold, learn.threshold), "the user's stays"
    Learner(learn.dls, learn.model).load("own", with_opt=False)  # the file is still fastai's
    with pytest.raises(ValueError, match="'redd', which is no label. Did you mean 'red'"):
        learn.threshold = {"redd": 0.5}


def test_a_threshold_of_one_half_stays_if_the_user_set_it(arch):
    learn = multi_label_learner(arch)
    learn.threshold = 0.5
    learn.fit(2, 1e-3, cbs=[SaveModelCallback(), ResumeCallback()])
    assert learn.threshold == 0.5


def test_fastais_metrics_and_report_use_the_threshold(arch, capsys):
    learn = multi_label_learner(arch)
    learn.metrics = [F1ScoreMulti(), F1ScoreMulti(thresh=0.5), accuracy_multi]
    learn.fit(2, 1e-3)
    probabilities, targets = (part.numpy() for part in learn.get_preds())
    given = probabilities > learn.threshold
    expected = [f1_score(targets, labels, average="macro", zero_division=0) for labels in (given, probabilities > 0.5)]
    assert (
        list(learn.final_record[-3:]) == pytest.approx([*expected, (given == targets).mean()])
        and len(set(expected)) == 2
    )
    assert list(learn.recorder.metric_names[3:5]) == ["f1_score"] * 2
    interpretation = ClassificationInterpretation.from_learner(learn)
    interpretation.print_classification_report()
    assert (
        classification_report(targets, given, target_names=learn.dls.vocab, zero_division=0) in capsys.readouterr().out
    )
    with pytest.raises(ValueError, match="print_classification_report"):
        interpretation.plot_confusion_matrix()


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fit_flat_cos", "fit_sgdr", "fine_tune"])
@pytest.mark.parametrize("lr, factor", [([1e-4] * 4, 1), (slice(1e-4, 1e-4), 1), (1e-4, 30)])
def test_a_rate_for_each_group_is_used_as_given(arch, method, lr, factor):
    learn, ratios = make_quick_learner(arch), []
    note = Callback(before_step=lambda self: ratios.append(self.opt.hypers[-1]["lr"] / self.opt.hypers[0]["lr"]))
    arguments = {"fit_sgdr": (1, 1, lr), "fine_tune": (1, lr, 1)}.get(method, (1, lr))
    getattr(learn, method)(*arguments, cbs=note)
    assert ratios == pytest.approx([factor] * len(ratios)) and ratios


@pytest.mark.parametrize("freeze_epochs", [None, 2])
def test_fine_tune_keeps_the_first_phase_if_that_was_best(arch, freeze_epochs):
    learn = make_quick_learner(arch, words=False)

    def spoil(self):
        if not self.opt.frozen_idx:
            self.model.head.out.bias.data[0] += 50

    watch = Callback(after_step=spoil)
    learn.fine_tune(2, 1e-3, freeze_epochs, cbs=[saver := SaveModelCallback(), watch])
    assert min(row[1] for row in learn.recorder.values[:2]) > 5
    assert learn.validate()[0] == pytest.approx(saver.best) and saver.best < 1 and saver.reset_on_fit


def test_a_regression_checkpoint_knows_its_head(arch):
    df, data = make_df().assign(label=np.arange(18.0)), {"y_block": RegressionBlock}
    make_quick_learner(arch, df, data, pool="mean", head_lr_mult=1).fit(1, cbs=ResumeCallback())
    with pytest.raises(ValueError, match="then 'MeanHead', now 'MaxHead'"):
        make_quick_learner(arch, df, data, pool="max", head_lr_mult=1).fit(1, cbs=ResumeCallback())


@pytest.mark.parametrize("is_local", [True, False])
def test_an_export_holds_no_posix_path_and_no_home_folder(arch, is_local, monkeypatch, tmp_path):
    home, base = Path.home(), Path(arch).parent
    options = {"path": home / "project", "token_cache": str(home / "tokens")}
    learn = make_quick_learner(arch if is_local else TINY_BERT, data=options, cbs=CSVLogger())
    learn.export(tmp_path / "export.pkl")
    with zipfile.ZipFile("export.pkl") as file:
        pickled = file.read(next(name for name in file.namelist() if name.endswith("data.pkl")))
    texts = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    assert not [text for text in texts if "PosixPath" in text or text.startswith((f"{home}/", str(base)))]
    loaded = load_learner("export.pkl")
    loaded.save_pretrained("model")
    assert loaded.path == learn.path and torch.equal(weights(loaded.model), weights(learn.model))


def test_the_heads_memory_counts_against_max_memory(arch):
    df = make_df(2, 0).assign(text=[words(100_000), "red"], label=[["0"], ["1"]])
    with pytest.raises(ValueError, match="too little") as caught:
        make_quick_learner(arch, df, {"vocab": list(map(str, range(4000)))}, max_memory="100MB")
    with pytest.raises(ValueError, match="too little") as few:
        make_quick_learner(arch, df, max_memory="100MB")
    many, two = (int(str(error.value).split("max_memory='")[1].split("MB")[0]) for error in (caught, few))
    assert many - two > 4 * (2 * 7143 * 4000 * 4) / 2**20


def test_things_that_fastai_users_try(arch):
    learn, df = make_quick_learner(arch), make_df()
    with pytest.raises(TypeError, match="MixUp"):
        learn.fit_one_cycle(1, cbs=MixUp)
    with pytest.raises(TypeError, match="predict_df"):
        learn.predict(df)
    found = learn.get_preds(dl=learn.dls.test_dl(datasets.Dataset.from_pandas(df[12:]), with_labels=True))
    assert all(map(torch.equal, found, learn.get_preds()))
    doubles = torch.tensor(np.array([1.0, 3.0]))
    for loss in (
        CrossEntropyLossFlat(weight=doubles),
        FocalLossFlat(weight=doubles),
        torch.nn.CrossEntropyLoss(doubles),
    ):
        make_quick_learner(arch, loss_func=loss).fit(1)
    make_quick_learner(arch, data={"label_delim": ";"}, loss_func=BCEWithLogitsLossFlat(pos_weight=doubles)).fit(1)


def test_a_callback_of_the_users_own_acts_in_predict(arch):
    learn = make_quick_learner(arch, cbs=Callback(after_pred=lambda self: setattr(self.learn, "pred", self.pred * 0)))
    assert learn.predict("red")[2].tolist() == [0.5, 0.5]
