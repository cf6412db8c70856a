"""Runs that are killed, in real processes, against runs that are not."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import GradientAccumulation
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import OptimWrapper
from fastai.torch_core import rank_distrib
from helpers import SAVED, CpuMixedPrecision, make_df, make_learner, weights
from processes import run_ranks, start_ranks

from longdoc_fastai import ResumeCallback

pytestmark = pytest.mark.filterwarnings("ignore:max_chunks")


class StopAt(Callback):
    """Counts the training batches that run, and acts before the batch at `place`: frozen, epoch, training, batch."""

    def __init__(self, place, action):
        self.place, self.action, self.n_run = place, action, 0

    def before_batch(self):
        self.n_run += self.training
        if (self.opt.frozen_idx > 0, self.epoch, self.training, self.iter) == self.place:
            self.action(self.learn)


def kill(learn):
    if rank_distrib() == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def terminate(learn):
    if not learn.ranks or learn.ranks.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def kill_in_the_next_save(learn):
    def lose_half(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        kill(learn)

    os.fsync = lose_half


def interrupt(learn):
    raise KeyboardInterrupt


def fine_tune(arch, place=None, action=None, resume=True, extras=False):
    """One frozen epoch and two others, of six batches each, with dropout."""
    data = {"bs": 2 // int(os.environ.get("WORLD_SIZE", 1))}
    data |= {"max_chunks": 2, "keep": "random"} if extras else {}
    learn, stop = make_learner(arch, data=data, dropout=True, metrics=accuracy), StopAt(place, action)
    callbacks = [stop, CSVLogger()] + [ResumeCallback(every_batches=2 if action is not terminate else None)] * resume
    if extras:
        learn.recorder.train_metrics = True
        callbacks += [CpuMixedPrecision(growth_interval=1), GradientAccumulation(8), EarlyStoppingCallback(patience=9)]
        if not Path("models/resume.ckpt").exists():
            learn.token_budget = 16  # as if memory had run out in the first process
    with learn.distrib_ctx():
        learn.fine_tune(2, 1e-3, freeze_epochs=1, cbs=callbacks)
    recorder = learn.recorder
    history = [recorder.lrs, list(map(float, recorder.losses)), list(map(list, recorder.values)), recorder.iters]
    logged = [line.rsplit(",", 1)[0] for line in Path("history.csv").read_text().splitlines()]
    return weights(learn.model).tolist(), history, recorder.hps, logged if not rank_distrib() else None, stop.n_run


@pytest.mark.parametrize(
    "world, place, action, n_left, extras",
    [
        (0, (True, 0, True, 3), kill, 16, False),
        (0, (False, 0, True, 1), kill, 12, False),
        (0, (False, 1, True, 3), kill, 4, True),
        (0, (False, 0, False, 1), kill, 6, False),
        (0, (False, 1, True, 3), kill_in_the_next_save, 4, False),
        (0, (False, 0, True, 2), terminate, 9, False),
        (0, (False, 0, False, 1), terminate, 6, True),
        (2, (False, 1, True, 3), kill, 4, False),
        (2, (False, 0, True, 3), kill_in_the_next_save, 10, False),
        (2, (True, 0, True, 2), terminate, 15, True),
    ],
)
@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one(arch, world, place, action, n_left, extras):
    unbroken = run_ranks(world, fine_tune, arch, None, None, False, extras)
    stopped = start_ranks(world, fine_tune, arch, place, action, True, extras)
    assert stopped[0].exit_code == (143 if action is terminate else -9), stopped[0].output
    for found, expected in zip(run_ranks(world, fine_tune, arch, None, None, True, extras), unbroken, strict=True):
        assert found[:-1] == expected[:-1] and (found[-1], expected[-1]) == (n_left, 18)
    assert os.listdir("models") == ["resume.ckpt"]


def test_a_warm_up_that_has_ended_is_not_repeated(arch):
    unbroken = make_learner(arch, dropout=True)
    unbroken.fine_tune(1)
    with pytest.raises(KeyboardInterrupt):
        make_learner(arch, dropout=True).fine_tune(1, cbs=[ResumeCallback, StopAt((False, 0, True, 1), interrupt)])
    learn = make_learner(arch, dropout=True)
    with patch("longdoc_fastai.learner.core.warm_up", None):
        learn.fine_tune(1, cbs=ResumeCallback)
    assert torch.equal(weights(learn.model), weights(unbroken.model))
    assert learn.predict_df(make_df()).equals(unbroken.predict_df(make_df()))


@pytest.mark.parametrize("then, now", [(1024, 32), (32, 1024)])
def test_a_resumed_run_has_the_smaller_token_budget(arch, then, now):
    with pytest.raises(KeyboardInterrupt):
        callbacks = [ResumeCallback(every_batches=1), StopAt((False, 0, True, 2), interrupt)]
        make_learner(arch, token_budget=then).fine_tune(1, cbs=callbacks)
    (learn := make_learner(arch, token_budget=now)).fine_tune(1, cbs=ResumeCallback())
    assert learn.token_budget == 32


def test_a_finished_run_is_loaded_not_repeated(arch):
    handler, first, second = signal.getsignal(signal.SIGTERM), fine_tune(arch), fine_tune(arch)
    assert first[:2] == second[:2] and second[-1] == 0 and signal.getsignal(signal.SIGTERM) == handler


def test_in_a_notebook_with_the_same_learner_and_a_pytorch_optimizer(arch):
    options = {"dropout": True, "opt_func": partial(OptimWrapper, opt=torch.optim.AdamW)}
    unbroken = make_learner(arch, **options)
    unbroken.fine_tune(2)
    learn = make_learner(arch, cbs=ResumeCallback(every_seconds=1e-9), **options)
    with pytest.raises(KeyboardInterrupt), learn.added_cbs(StopAt((False, 1, True, 1), interrupt)):
        learn.fine_tune(2)
    learn.get_preds()
    learn.fine_tune(2)
    assert torch.equal(weights(learn.model), weights(unbroken.model))
    saved = Path("models/resume.ckpt").read_bytes()
    learn.lr_find(num_it=3, show_plot=False, suggest_funcs=None)
    learn.export()
    assert Path("models/resume.ckpt").read_bytes() == saved and load_learner("export.pkl").predict("red")


@pytest.mark.parametrize(
    "options, fit, difference",
    [
        ({"data": {"bs": 3}}, (1, 1e-3), r"in: bs \(then 4, now 3\)\."),
        ({"df": make_df().replace({"text": {make_df().text[1]: "w1"}})}, (1, 1e-3), "in: training texts"),
        ({"df": make_df().assign(label=make_df().label[::-1].tolist())}, (1, 1e-3), "training labels"),
        ({"loss_func": CrossEntropyLossFlat(weight=torch.tensor([1.0, 5.0]))}, (1, 1e-3), "in: loss's weights"),
        ({"pool": "max"}, (1, 1e-3), "now 'MaxHead'"),
        ({}, (2, 1e-3), r"epochs \(then 1, now 2\)"),
        ({}, (1, 2e-3), "in: schedule of lr"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_with_the_difference(arch, options, fit, difference):
    make_learner(arch).fit_one_cycle(1, 1e-3, cbs=ResumeCallback())
    with pytest.raises(ValueError, match=difference):
        make_learner(arch, **options).fit_one_cycle(*fit, cbs=ResumeCallback())


def test_a_damaged_checkpoint_is_refused_and_kept(arch):
    make_learner(arch).fit(1, 0.0, cbs=ResumeCallback())
    content = Path("models/resume.ckpt").read_bytes().replace(torch.ones(1).numpy().tobytes(), bytes(4), 1)
    Path("models/resume.ckpt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        make_learner(arch).fit(1, cbs=ResumeCallback())
    assert Path("models/resume.ckpt").read_bytes() == content


def stored_run(*callbacks):
    """The run that the checkpoints in `saved/` were taken from, before its fifth batch. It must not change."""
    texts = [f"w{i} w{2 * i} {label} " * (i + 1) for i, label in enumerate(["red", "green"] * 4)]
    df = pd.DataFrame({"text": texts, "label": ["red", "green"] * 4, "is_valid": [False] * 6 + [True] * 2})
    learn = make_learner(str(SAVED / "format-1"), df, {"bs": 2, "chunk_len": 16})
    learn.freeze_to(-2)
    learn.fit_one_cycle(3, 1e-3, cbs=[ResumeCallback(every_batches=1), *callbacks])
    return learn.predict_df(df).p_red.tolist()


@pytest.mark.parametrize("folder", sorted(SAVED.glob("checkpoint-*")), ids=lambda folder: folder.name)
def test_the_checkpoints_of_earlier_releases_resume(folder):
    shutil.copytree(folder, "models")
    counter = StopAt(None, None)
    assert stored_run(counter) == pytest.approx(json.loads((folder / "expected.json").read_text()), abs=1e-4)
    assert counter.n_run == 5


@pytest.mark.slow
def test_a_checkpoint_of_version_3_keeps_the_rate_that_went_by_its_batches(arch):
    def run(*callbacks):
        learn = make_learner(arch, make_df(30), {"bs": 1}, words=False, token_budget=1024)
        learn.fine_tune(1, keep_better=False, cbs=[GradientAccumulation(2), *callbacks])
        return weights(learn.model)

    def interrupt(learn):
        raise KeyboardInterrupt

    with patch("longdoc_fastai.LongDocLearner.count_steps", return_value=30):
        expected = run()
        with pytest.raises(KeyboardInterrupt):
            run(ResumeCallback(every_batches=4), StopAt((False, 0, True, 9), interrupt))
    checkpoint = torch.load("models/resume.ckpt")
    checkpoint["training"]["first_phase"] = None
    torch.save(checkpoint | {"checkpoint_version": 3}, "models/resume.ckpt")
    with pytest.raises(KeyboardInterrupt):  # and it is written again, as today's
        run(ResumeCallback(every_batches=4), StopAt((False, 0, True, 19), interrupt))
    torch.testing.assert_close(run(ResumeCallback()), expected)
