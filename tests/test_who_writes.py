"""Several ranks never lose a model, or train two: saving from all of them, and a group of the script's own."""

import os
import tempfile
import time
from pathlib import Path

import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from filelock import SoftFileLock
from helpers import make_df, make_dls, make_learner, weights
from processes import run_ranks, start_ranks

from longdoc_fastai import ChunkedTextBlock, IndexSplitter, load_longdoc, longdoc_learner, rank0_first, rank_distrib
from longdoc_fastai.text import token_cache as cache


def save_from_all(arch):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    tempfile.tempdir = tempfile.mkdtemp(dir=".")  # as on two machines
    learn = rank0_first(make_learner, arch)  # which leaves a group alive
    with learn.distrib_ctx():
        learn.fit(1)
    for _ in range(10):
        learn.save_pretrained("model")
        assert torch.equal(weights(load_longdoc("model").model), weights(learn.model))
    torch.distributed.barrier()


def test_all_ranks_save_to_one_folder_at_once(arch):
    run_ranks(2, save_from_all, arch)
    assert not list(Path("model").glob(".*"))


def save_after_the_context(arch):
    learn = make_learner(arch)
    if rank_distrib() == 0:
        learn.save_pretrained("shared")
    with learn.distrib_ctx():
        learn.fit(1)
    time.sleep(2 * (rank_distrib() == 0))
    for folder in (f"own{rank_distrib()}", "shared"):
        learn.save_pretrained(folder)
        assert torch.equal(weights(load_longdoc(folder).model), weights(learn.model))


def test_a_save_after_the_context_is_never_stale(arch):
    run_ranks(2, save_after_the_context, arch)


def test_a_folder_that_lacks_a_part_replaces_nothing(arch):
    learn = make_learner(arch)
    learn.save_pretrained("model")
    learn.model.encoder.save_pretrained = lambda folder: None
    with pytest.raises(OSError, match="No config.json was written"):
        learn.save_pretrained("model")
    assert torch.equal(weights(load_longdoc("model").model), weights(learn.model))


def without_a_launcher(arch):
    rank, port = rank_distrib(), os.environ["MASTER_PORT"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    learn = make_learner(arch, data={"bs": 2})
    with learn.distrib_ctx():
        learn.fit(1)
        learn.save_pretrained("model")
    assert "RANK" not in os.environ
    return weights(learn.model)


def test_a_group_without_a_launchers_variables_trains_one_model(arch):
    alone = make_learner(arch)
    alone.fit(1)
    for found in [*run_ranks(2, without_a_launcher, arch), weights(load_longdoc("model").model)]:
        torch.testing.assert_close(found, weights(alone.model), atol=1e-5, rtol=0)


def other_files_behind_the_names(arch):
    files = [Path(str(rank_distrib()), "docs", f"{i}.txt") for i in range(6)]
    files[0].parent.mkdir(parents=True)
    for i, file in enumerate(files):
        file.write_text(f"w{i} w{rank_distrib()}")
    getters = {
        "get_x": lambda file: file.read_text(),
        "get_y": lambda file: int(file.stem) % 2,
        "splitter": IndexSplitter([5]),
    }
    learn = longdoc_learner(DataBlock((ChunkedTextBlock(arch), CategoryBlock), **getters).dataloaders(files))
    with learn.distrib_ctx():
        learn.fit(1)


def test_other_files_behind_the_same_names_are_different_data(arch):
    for rank in start_ranks(2, other_files_behind_the_names, arch):
        assert "differ in their texts" in rank.output, rank.output


def test_a_lock_that_a_killed_job_left_is_named_and_broken(arch, token_cache, monkeypatch, capsys):
    monkeypatch.setattr(cache, "FileLock", SoftFileLock)  # as on a disk without flock
    monkeypatch.setattr(cache, "_PATIENCE", 0.2)
    token_cache.chmod(0o755)
    df = make_df().assign(text=lambda df: df.text + " " * 60_000)
    make_dls(arch, df)
    assert {file.stat().st_mode & 0o077 for file in token_cache.iterdir()} == {0}, "the owner's alone"
    (shard,) = token_cache.glob("*.arrow")
    shard.unlink()
    shard.with_suffix(".lock").write_text("1\nanother machine\n")
    with pytest.warns(UserWarning, match="left by a job that was killed"):
        make_dls(arch, df)
    assert "for another process to tokenize" in capsys.readouterr().err and shard.exists()
