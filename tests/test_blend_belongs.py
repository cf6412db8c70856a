"""A blend belongs to the weights beside it, and the history ends on the model that the user gets."""

import inspect
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from helpers import make_dls, make_quick_learner
from test_words import needles, short_warm_up, tuned  # noqa: F401

from longdoc_fastai import Callback, accuracy

TEST = needles(0, 40, seed=1)


def learner(arch, **options):
    return make_quick_learner(arch, needles(), {"bs": 16}, metrics=accuracy, **options)


def score(learn, df=TEST):
    return (learn.predict_df(df).prediction == df.label).mean()


@pytest.mark.sweep
@pytest.mark.parametrize("epochs", [0, 2])
@pytest.mark.parametrize("options", [{}, {"at_end": True}])
def test_the_file_of_save_model_callback_has_the_finished_model(arch, epochs, options):
    learn = learner(arch)
    learn.fine_tune(epochs, freeze_epochs=1, cbs=SaveModelCallback(**options))
    expected = learn.predict_df(TEST)
    for other in (learn, learner(arch)):
        assert other.load("model").predict_df(TEST).equals(expected) and score(other) == 1


def test_the_weights_of_one_epoch_get_a_blend_of_their_own(arch):
    learn = learner(arch)
    learn.fine_tune(2, cbs=SaveModelCallback(every_epoch=True))
    last = learn.model.blend
    assert score(learn.load("model_0")) == 1 and learn.model.blend is not last


def test_a_fit_on_corrected_labels_gets_a_new_blend(arch):
    learn = tuned(arch, metrics=accuracy)
    swapped = {"label": {"red": "green", "green": "red"}}
    learn.dls = make_dls(arch, needles().replace(swapped), bs=16)
    learn.fit_one_cycle(1)
    assert score(learn, TEST.replace(swapped)) == learn.final_record[-1] == 1


class Interrupt(Callback):
    def after_step(self):
        raise KeyboardInterrupt


@pytest.mark.sweep
@pytest.mark.parametrize(
    "fit, use",
    [
        ("fit", "predict_df"),
        ("fit", "save_pretrained"),
        ("fit", "export"),
        ("fine_tune", "validate"),
        ("fine_tune", "save"),
    ],
)
def test_after_an_interrupted_fit_the_model_gets_a_new_blend_before_it_is_used(arch, fit, use):
    learn = tuned(arch)
    earlier = learn.model.blend
    with pytest.raises(KeyboardInterrupt):
        getattr(learn, fit)(1, cbs=Interrupt())
    getattr(learn, use)(*{"predict_df": ["red"], "validate": []}.get(use, ["file"]))
    assert learn.model.blend not in (None, earlier) and score(learn) == 1


def test_lr_find_leaves_no_trace(arch):
    learn = learner(arch, cbs=CSVLogger())
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert not len(learn.history.training_keys) and not Path("history.csv").exists()
    learn.fine_tune(1)
    blend, logged = learn.model.blend, Path("history.csv").read_text()
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert learn.model.blend is blend and Path("history.csv").read_text() == logged
    learn.save_encoder("encoder")
    assert learn.load_encoder("encoder").model.blend is None


def test_an_interrupt_in_the_held_out_scoring_leaves_gradients_on(arch):
    learn = learner(arch)

    def interrupt(*_):
        if any(frame.function == "head_scores" for frame in inspect.stack(0)):
            raise KeyboardInterrupt

    learn.model.head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:  # a notebook keeps the traceback too
        learn.fine_tune(0)
    assert torch.is_grad_enabled() and kept.traceback


@pytest.mark.parametrize("epochs", [0, 1])
def test_loggers_end_on_the_finished_model(arch, epochs):
    pytest.importorskip("tensorboard")
    from fastai.callback.tensorboard import TensorBoardCallback
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    learn = learner(arch).to_fp16()
    learn.fine_tune(epochs, cbs=[CSVLogger(), TensorBoardCallback("board")])
    history, last = pd.read_csv("history.csv"), list(learn.final_record)
    learn.recorder.plot_loss()
    loss, final = learn.validate()
    assert history.epoch.tolist() == list(range(epochs + 1)) and (history.accuracy[:-1] < 0.8).all() and final == 1
    assert history[["valid_loss", "accuracy"]].iloc[-1].tolist() == last[1:] == pytest.approx([loss, final], abs=1e-5)
    assert EventAccumulator("board").Reload().Scalars("accuracy")[-1].value == final
