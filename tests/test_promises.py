"""The docs' promises as a user meets them: a process of its own, the defaults, and bars and logging on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import make_df, weights, words
from processes import run_ranks, start_ranks

from longdoc_fastai import (
    Callback,
    ChunkedTextDataLoaders,
    ResumeCallback,
    accuracy,
    load_learner,
    load_longdoc,
    longdoc_learner,
    num_distrib,
    set_seed,
)


def default_learner(arch, df=None, **options):
    set_seed(0)
    df = make_df(32, 8) if df is None else df
    dls = ChunkedTextDataLoaders.from_df(df, valid_col="is_valid", arch=arch, bs=8 // max(num_distrib(), 1))
    return longdoc_learner(dls, metrics=accuracy, **options)


def killed_in(arch, method, epoch, name):
    def kill(self):
        if (self.n_epoch, self.epoch, self.iter) == (3, epoch, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    learn = default_learner(arch)
    with learn.distrib_ctx():
        getattr(learn, method)(3, cbs=[ResumeCallback(name, every_batches=3), Callback(before_batch=kill)])
    return weights(learn.model)


@pytest.mark.parametrize(
    "world, method, epoch", [(0, "fit_one_cycle", 1), (0, "fine_tune", 2), (2, "fit_one_cycle", 1)]
)
@pytest.mark.slow
def test_a_run_that_is_killed_in_a_later_epoch_resumes(arch, world, method, epoch):
    assert start_ranks(world, killed_in, arch, method, epoch, "run")[0].exit_code == -signal.SIGKILL
    resumed = start_ranks(world, killed_in, arch, method, None, "run")[0]
    assert resumed.exit_code == 0 and f"of epoch {epoch}" in resumed.output, resumed.output
    assert torch.equal(resumed.result, run_ranks(world, killed_in, arch, method, None, "unbroken")[0])


def whole_job(arch):
    learn, start = default_learner(arch, config={"hidden_dropout_prob": 0.0}).to_fp16(), words(3000)
    assert learn.plan().dropped_tokens == 0
    with learn.distrib_ctx():
        learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
        learn.fine_tune(1)
        learn.save_pretrained("model")
        learn.export()
    table = learn.predict_df([f"{start} red", f"{start} green"])
    assert table.n_tokens.tolist() == [3001] * 2 and table.p_red[0] != table.p_red[1], "every token counts"
    assert learn.explain(f"{start} red").chunks.end.max() == len(start) + 4 and len(learn.length_report().by_length)
    for loaded in (load_longdoc("model"), load_learner("export.pkl")):
        assert loaded.predict(f"{start} red")[2][1] == pytest.approx(table.p_red[0], abs=1e-6)
    return torch.tensor(table.p_red.tolist())


def test_the_whole_job_on_one_rank_and_on_two(arch):
    torch.testing.assert_close(run_ranks(2, whole_job, arch)[1], run_ranks(0, whole_job, arch)[0], atol=1e-4, rtol=0)


def out_of_memory(arch):
    learn = default_learner(arch, make_df(8, 2).assign(text=[words(500, seed) for seed in range(10)]))
    learn.model.encoder.embeddings.register_forward_hook(lambda *call: None if len(call[2]) < 3 else torch.empty(2**60))
    learn.fit(1)
    return learn.token_budget


def test_running_out_of_memory_is_survived_with_a_warning(arch):
    [outcome] = start_ranks(0, out_of_memory, arch)
    assert outcome.result == 256 and "Out of memory" in outcome.output, outcome.output


@pytest.mark.slow
def test_the_command_line_resumes_in_a_later_epoch_and_writes_a_clean_log(arch):
    make_df(80, 8).to_csv("data.csv")
    default_learner(arch).save_pretrained("model")
    before = Path("model/longdoc.json").read_bytes()
    options = f"train data.csv --out model --arch {arch} --freeze-epochs 0 --epochs 8 --checkpoint-every 0.01"
    command = [sys.executable, "-m", "longdoc_fastai.cli", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        log = b""
        while b"\n2  " not in log and (line := run.stderr.readline()):
            log += line
        run.kill()
    assert b"holds a finished model" in log and Path("model/longdoc.json").read_bytes() == before
    again = subprocess.run(command, capture_output=True)
    assert again.returncode == 0 and b"Resuming" in again.stderr and b"of epoch 0" not in again.stderr, again.stderr
    assert b"\r" not in log + again.stderr and Path("model/longdoc.json").read_bytes() != before
