"""What differs on a cluster: the launcher's threads, a rank's own GPU, and ranks that are slow."""

import os
import threading
import time
from datetime import timedelta

import pandas as pd
import pytest
import torch
from accelerate.utils import InitProcessGroupKwargs
from helpers import make_df, make_dls, make_learner, words
from processes import run_ranks, start_ranks

from longdoc_fastai import Callback, ResumeCallback, rank_distrib
from longdoc_fastai.text.chunks import Chunker


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="one CPU")
@pytest.mark.parametrize("n_ranks, is_parallel", [("1", False), ("8", True)])
def test_the_launchers_one_thread_does_not_bind_the_tokenizer(arch, monkeypatch, n_ranks, is_parallel):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", n_ranks)
    threads, cut = set(), Chunker.cut_cleaned
    monkeypatch.setattr(Chunker, "cut_cleaned", lambda *given: threads.add(threading.get_ident()) or cut(*given))
    make_dls(arch, pd.concat([make_df()] * 2).assign(text=[words(10_000, seed) for seed in range(36)]))
    assert (len(threads) > 1) == is_parallel


def test_a_rank_selects_its_own_gpu_before_the_first_batch(arch, monkeypatch):
    events = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, value in {"is_available": True, "device_count": 4, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    monkeypatch.setattr("fastai.data.core.default_device", lambda: events.append("asked") or torch.device("cpu"))
    make_dls(arch)
    assert events[:2] == [torch.device("cuda", 3), "asked"]


def objects_sent(arch):
    groups = []
    for name in ("all_gather_object", "broadcast_object_list"):
        real = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, real=real, **k: groups.append(k.get("group")) or real(*a, **k))
    for _ in range(2):  # the second time, rank 0 reads the checkpoint and sends it
        learn = make_learner(arch, cache_vectors=True)
        with learn.distrib_ctx():
            groups.clear()
            learn.fine_tune(1, freeze_epochs=1, cbs=ResumeCallback())
            assert set(groups) == {learn.ranks.hosts} and learn.ranks.hosts != torch.distributed.group.WORLD
            assert torch.distributed.get_backend(learn.ranks.hosts) == "gloo"


def test_checkpoints_and_vectors_never_go_through_the_devices_group(arch):
    run_ranks(2, objects_sent, arch)


def slow_rank(arch, own_timeout):
    learn, second = make_learner(arch), timedelta(seconds=2)
    torch.distributed.init_process_group("gloo")
    torch.distributed.distributed_c10d._set_pg_timeout(second)  # stands for NCCL's ten minutes
    handlers = [InitProcessGroupKwargs(timeout=second)] * own_timeout
    with learn.distrib_ctx(kwargs_handlers=handlers):
        learn.fit(1, cbs=Callback(after_train=lambda _: time.sleep(4 * (rank_distrib() == 0))))


@pytest.mark.sweep
@pytest.mark.parametrize("own_timeout", [False, True])
def test_a_rank_may_work_alone_beyond_the_groups_timeout_but_not_the_users(arch, own_timeout):
    assert [bool(outcome.exit_code) for outcome in start_ranks(2, slow_rank, arch, own_timeout)] == [own_timeout] * 2
