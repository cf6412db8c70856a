"""The budget, `max_memory`, layer checkpointing, `plan` and `memory_sweep`."""

import copy
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FAMILIES, gradient, make_df, make_learner, relative_error, save_small_encoder, weights, words

from longdoc_fastai import SGD, load_learner, memory_sweep, plot_sweep
from longdoc_fastai.model import devices
from longdoc_fastai.model import memory as budget
from longdoc_fastai.model.devices import MB

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Few weights, and 130 KB of activations for each token."""
    return save_small_encoder(tmp_path_factory.mktemp("wide"), "bert", intermediate_size=8192)


def auto(arch, **options):
    return make_learner(arch, token_budget="auto", **options)


def test_auto_is_repeatable_and_leaves_the_random_state(arch):
    first = auto(arch, dropout=True)
    state = torch.get_rng_state()
    make_learner(arch, dropout=True)
    assert torch.equal(state, torch.get_rng_state())
    first.export()
    assert first.token_budget == auto(arch).token_budget == load_learner("export.pkl").token_budget == 8192


def test_auto_follows_the_free_memory_in_coarse_steps(wide, monkeypatch):
    budgets = []
    for free in (20_000, 700, 690, 400):
        monkeypatch.setattr(budget, "free_bytes", lambda _, free=free: free * MB)
        budgets.append(auto(wide).token_budget)
    assert budgets == [4096, 1024, 1024, 512]
    monkeypatch.setattr(budget, "free_bytes", lambda _: 0)
    with pytest.warns(UserWarning, match="one chunk at a time may need"):
        assert auto(wide).token_budget == 16


def test_ranks_share_a_containers_limit(monkeypatch):
    monkeypatch.setattr(devices, "container_headroom", lambda: [9000 * MB, 120 * MB])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert devices.free_bytes(CPU) == 30 * MB


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100"}),
        (
            "4:memory:/docker/abc\n1:cpu:/",  # in a container, its own group is mounted at the root
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 400, "memory/memory.stat": "rss 4"},
        ),
    ],
)
def test_container_limits_of_both_versions(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {"proc/self/cgroup": membership}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert list(devices.container_headroom(tmp_path)) == [500]


def test_an_impossible_max_memory_is_refused_with_a_minimum_that_does(wide):
    with pytest.raises(ValueError, match="too little.*one chunk at a time") as caught:
        auto(wide, max_memory="50MB")
    minimum = re.search(r"max_memory='(\d+MB)'", str(caught.value))[1]
    assert 16 <= auto(wide, max_memory=minimum).token_budget < 1024
    with pytest.raises(ValueError, match="too little.*token_budget=100000"):
        make_learner(wide, token_budget=100_000, max_memory=minimum)


@pytest.mark.parametrize("size", ["lots", "8", "-1GB", "8 GB RAM", 0, 8.5, True])
def test_an_unreadable_max_memory_is_refused(arch, size):
    with pytest.raises(ValueError, match="is not a size.*'8GB'"):
        auto(arch, max_memory=size)


def test_a_size_is_no_token_budget(arch):
    with pytest.raises(ValueError, match="'auto' or a number.*max_memory"):
        make_learner(arch, token_budget="8GB")


def test_a_long_chunks_activations_are_worked_out_from_shorter_ones(small_encoder):
    config = {"attn_implementation": "eager"}  # so that they grow with the square of the length
    model = make_learner(small_encoder("modernbert"), config=config).model
    assert budget.chunk_activation_bytes(model, 3000) == pytest.approx(budget._saved_bytes(model, 3000), rel=0.02)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("albert", "mpnet")])
def test_layer_checkpointing_changes_nothing_else(small_encoder, family):
    learners = [make_learner(small_encoder(family), dropout=True, checkpoint_layers=on) for on in (False, True)]
    x, gradients, kept = learners[0].dls.valid.one_batch()[0], [], []
    for learn in learners:
        torch.manual_seed(0)
        gradients.append(gradient(learn.model, learn.model(x).square().sum()))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes), lambda t: t):
            learn.model.embed(x[0, :1].as_subclass(torch.Tensor))
        kept.append(sum(sizes))
    assert relative_error(*gradients) < 1e-5 and kept[1] < kept[0] / 3
    plain, checkpointed = learners
    assert list(plain.model.state_dict()) == list(checkpointed.model.state_dict())
    checkpointed.export()
    assert torch.equal(load_learner("export.pkl").predict("red")[2], plain.predict("red")[2])


def test_a_frozen_layer_is_not_recomputed(arch):
    learn, calls = auto(arch, checkpoint_layers=True), []
    for i, layer in enumerate(learn.model.encoder.encoder.layer):
        layer.intermediate.register_forward_hook(lambda *_, i=i: calls.append(i))
    learn.freeze_to(-2)
    learn.model(learn.dls.test_dl(["red"]).one_batch()[0]).sum().backward()
    assert calls == [0, 1, 1]


@pytest.mark.parametrize("family", ["albert", "mpnet"])
def test_an_encoder_without_layer_checkpointing_says_so(small_encoder, family):
    with pytest.raises(ValueError, match="no layer checkpointing.*shorter chunk_len"):
        make_learner(small_encoder(family), checkpoint_layers=True)


def test_plan_leaves_everything_as_it_was(arch):
    def state(learn):
        generators = [
            torch.get_rng_state(),
            np.random.get_state()[1],
            random.getstate()[1],
            learn.dls.rng.getstate()[1],
        ]
        return copy.deepcopy([learn.model.state_dict(), learn.opt.state_dict()["state"], generators])

    results = []
    for with_plan in (False, True):
        learn = make_learner(arch, dropout=True)
        learn.fit(1)
        if with_plan:
            before = state(learn)
            learn.plan()
            torch.testing.assert_close(state(learn), before, atol=0, rtol=0)
            assert not learn.model.training and all(parameter.grad is None for parameter in learn.model.parameters())
        learn.fit(1)
        results.append(weights(learn.model))
    assert torch.equal(*results)


@pytest.mark.filterwarnings("ignore:max_chunks")
def test_plan_counts_the_data_and_the_memory(wide):
    df = make_df(2, 1).assign(text=[words(140), words(28), words(7)])
    learn = make_learner(wide, df, {"max_chunks": 5})
    plan, size = learn.plan(), weights(learn.model).nbytes / MB
    assert (plan.n_documents, plan.n_tokens, plan.median_tokens, plan.most_tokens) == (3, 175, 28, 140)
    assert (plan.n_chunks, plan.dropped_tokens, plan.token_budget) == (8, 70, 32)
    assert (plan.weights_mb, plan.gradients_mb, plan.optimizer_mb) == pytest.approx((size, 2 * size, 2 * size))
    assert plan.peak_mb > 5 * size and plan.epoch_seconds > 0
    assert all("70 tokens (40.0%)" in shown and "Time per epoch" in shown for shown in (repr(plan), plan._repr_html_()))
    learn.freeze()
    assert learn.plan().gradients_mb < size / 10
    assert make_learner(wide, df, opt_func=SGD).plan().optimizer_mb == 0


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_pair_that_does_not_fit(wide):
    Path("sweep.csv").write_text("")
    options = {"token_budget": 512, "max_memory": "2GB", "csv": "sweep.csv", "device": "cpu"}
    table = memory_sweep(wide, [2], [12_000, 1500], compare=True, **options)
    assert table.columns.tolist()[:6] == ["timestamp", "batch_size", "max_len", "gpu", "mem_use", "mem_total"]
    assert list(zip(table.max_len, table.method, strict=True)) == [
        (length, method) for length in (12_000, 1500) for method in ("two-pass", "one-pass")
    ]
    long, too_big, short, short_in_one_pass = table.mem_use
    assert too_big == -1 and 0 < max(long, short) < short_in_one_pass < 2048 and set(table.mem_total) == {2048}
    assert (table.tokens_per_second > 0).tolist() == [True, False, True, True]

    options |= {"precision": "bf16", "opt_func": torch.optim.SGD, "checkpoint_layers": True, "token_budget": "auto"}
    more = memory_sweep(wide, 1, 50, **options)
    stored = pd.read_csv("sweep.csv")
    assert stored.mem_use.tolist() == [*table.mem_use, *more.mem_use] and more.mem_use[0] > 0
    assert len(plot_sweep(stored).get_legend_handles_labels()[1]) == 3


@pytest.mark.slow
def test_a_sweep_keeps_its_rows_and_reports_an_error_that_is_not_memory(arch):
    def fails_the_second_time(parameters, lr):
        if len(Path("sweep.csv").read_text().splitlines()) > 1:
            raise ValueError("a broken optimizer")
        return SGD(parameters, lr)

    with pytest.raises(RuntimeError, match="(?s)not for memory.*a broken optimizer"):
        memory_sweep(arch, [1, 2], 20, opt_func=fails_the_second_time, csv="sweep.csv")
    assert pd.read_csv("sweep.csv").batch_size.tolist() == [1]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_sizes": [0]}, "batch_sizes"),
        ({"max_lens": []}, "max_lens"),
        ({"precision": "half"}, "Unknown precision"),
        ({"max_memory": "much"}, "not a size"),
        ({"csv": "notes.csv"}, "something other than a sweep"),
    ],
)
def test_bad_sweeps_are_refused_at_once(arch, options, message):
    Path("notes.csv").write_text("a,b\n")
    with pytest.raises(ValueError, match=message):
        memory_sweep(arch, **{"batch_sizes": [1], "max_lens": [8]} | options)
    assert Path("notes.csv").read_text() == "a,b\n"
