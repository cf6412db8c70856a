"""Running out of memory, for real and on cue."""

import resource
import sys
import warnings

import psutil
import pytest
import torch
from helpers import (
    CpuMixedPrecision,
    flat,
    make_df,
    make_learner,
    relative_error,
    save_small_encoder,
    weights,
    words,
)
from processes import run_ranks, world_size
from torch.nn import functional as F

from longdoc_fastai import SGD, Callback, GradientAccumulation, Optimizer, rank_distrib

# Without Adam and clipping, a gradient that counts twice shows in the weights.
PLAIN = {"opt_func": SGD, "max_grad_norm": None, "token_budget": 64, "lr": 0.005}


def fail_allocation(*_):
    torch.empty(2**60, dtype=torch.uint8)


def inject(learn, place, fail=fail_allocation, times=1):
    """Fail at `place` in the second batch, after some of its work is done. Returns the list of failures."""
    failures, calls = [], []

    def maybe_fail(*_):
        if learn.training and learn.iter == 1 and len(failures) < times:
            calls.append(place)
            if len(calls) > (place in ("first pass", "replay")):
                failures.append(place)
                fail()

    def on_encoder(_, __, out):
        in_backward = torch._C._current_graph_task_id() != -1
        if place == ("replay" if in_backward else "first pass"):
            maybe_fail()
        if place == "kept graph" and not in_backward and out.requires_grad:
            out.register_hook(maybe_fail)

    def on_head(_, inputs, __):
        if place == "head":
            maybe_fail()
        if place == "head backward" and inputs[0].requires_grad:
            inputs[0].register_hook(maybe_fail)

    learn.model.encoder.encoder.layer[0].register_forward_hook(on_encoder)
    learn.model.head.register_forward_hook(on_head)
    return failures


def train(arch, place=None, n_acc=None, world=1, split_docs=False, times=1):
    df = make_df(16, 2).assign(text=[words(60 + 5 * i, i) for i in range(18)])
    learn = make_learner(arch, df, {"bs": 4 if split_docs else 4 // world}, **PLAIN)
    failures = inject(learn, place if rank_distrib() == world - 1 else None, times=times)
    with learn.distrib_ctx(split_docs=split_docs), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert world_size() == world
        learn.fit(1, cbs=n_acc and GradientAccumulation(n_acc))
    n_warnings = sum("Out of memory" in str(warning.message) for warning in caught)
    result = {"weights": weights(learn.model), "losses": torch.tensor(learn.recorder.losses)}
    return result, (len(failures), n_warnings, learn.token_budget)


@pytest.mark.parametrize("n_acc", [None, 8])
@pytest.mark.parametrize("place", ["first pass", "replay", "kept graph", "head", "head backward"])
def test_a_failure_ends_with_the_weights_of_an_undisturbed_run(arch, place, n_acc):
    (expected, _), (found, report) = train(arch, None, n_acc), train(arch, place, n_acc)
    assert report == (1, 1, 32)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_two_failures_halve_twice_and_warn_once(arch):
    assert train(arch, "replay", times=2)[1] == (2, 1, 16)


@pytest.mark.sweep
@pytest.mark.parametrize("split_docs", [False, True])
@pytest.mark.parametrize("place", ["first pass", "replay", "kept graph"])
def test_a_failure_on_one_rank_of_two(arch, place, split_docs):
    expected, _ = train(arch, None, 8)
    (first, first_report), (second, second_report) = run_ranks(2, train, arch, place, 8, 2, split_docs)
    assert (first_report, second_report) == ((0, 0, 32), (1, 1, 32))
    assert torch.equal(first["weights"], second["weights"])
    torch.testing.assert_close(first, expected, atol=1e-6, rtol=1e-6)


def test_with_dropout_the_gradient_is_that_of_the_reported_loss(arch):
    df = make_df(8, 0).assign(text=[words(80, i) for i in range(8)])
    learn = make_learner(arch, df, dropout=True, **PLAIN)
    failures, seen = inject(learn, "replay"), {}

    def note_state(self):
        seen["state"] = torch.get_rng_state()

    def compare(self):
        if self.iter == 1:
            seen["found"] = flat(parameter.grad for parameter in self.model.parameters())
            torch.set_rng_state(seen["state"])  # that of the second attempt
            seen["loss"], seen["reported"] = F.cross_entropy(self.model(self.x), self.y), self.loss.item()
            seen["expected"] = flat(torch.autograd.grad(seen["loss"], list(self.model.parameters())))

    learn.fit(1, cbs=Callback(before_batch=note_state, before_step=compare))
    assert failures == ["replay"] and seen["reported"] == pytest.approx(seen["loss"].item(), abs=1e-7)
    assert relative_error(seen["found"], seen["expected"]) < 1e-5


def test_recovery_under_a_loss_scale(arch):
    df = make_df(8, 0).assign(text=[words(80, i) for i in range(8)])
    moves = []
    for place in (None, "replay"):
        learn = make_learner(arch, df, **PLAIN)
        failures, before = inject(learn, place), weights(learn.model)
        learn.fit(1, cbs=CpuMixedPrecision(init_scale=256.0))
        moves.append(weights(learn.model) - before)
    assert failures and relative_error(*moves) < 0.01 and not torch.is_autocast_enabled("cpu")


def test_prediction_recovers(arch):
    learn = make_learner(arch, token_budget=256)
    expected = learn.predict_df(words(500)).p_red[0]
    learn.model.encoder.embeddings.register_forward_hook(lambda _, __, out: fail_allocation() if len(out) > 3 else None)
    with pytest.warns(UserWarning, match="Out of memory"):
        assert learn.predict_df(words(500)).p_red[0] == pytest.approx(expected, abs=1e-6)
    assert learn.token_budget == 32


@pytest.mark.parametrize("place", ["first pass", "replay"])
def test_when_one_chunk_does_not_fit(arch, place):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(arch, place, times=99)
    message = str(caught.value)
    assert "one chunk of 16 tokens" in message and "MB are free" in message and "tried to allocate" in message
    remedies = [message.index(remedy) for remedy in ("chunk_len", "to_fp16", "checkpoint_layers", "freeze_to", "arch")]
    assert remedies == sorted(remedies)


def test_when_the_optimizer_does_not_fit(arch):
    learn = make_learner(
        arch, opt_func=lambda groups, lr: Optimizer(groups, [lambda *_, **__: fail_allocation()], lr=lr)
    )
    with pytest.raises(torch.OutOfMemoryError, match="(?s)optimizer's step doesn't fit.*MB are free.*1. learn.freeze"):
        learn.fit(1)


@pytest.mark.parametrize("error", [RuntimeError("illegal memory access"), ValueError("out of memory")])
@pytest.mark.parametrize("place", ["first pass", "replay", "head backward"])
def test_another_error_is_not_mistaken_for_lack_of_memory(arch, place, error):
    def fail():
        raise error

    learn = make_learner(arch, make_df(8, 0).assign(text=[words(80, i) for i in range(8)]), **PLAIN)
    inject(learn, place, fail)
    with pytest.raises(type(error), match=str(error)):
        learn.fit(1)
    assert learn.token_budget == 64


def test_outside_a_fit_a_failed_replay_is_an_error_and_not_a_zero_gradient(arch):
    learn = make_learner(arch)
    scores = learn.model(learn.dls.test_dl([words(200)]).one_batch()[0])
    learn.model.encoder.register_forward_hook(fail_allocation)
    with pytest.raises(RuntimeError, match="can't allocate"):
        scores.sum().backward()


def train_under_a_cap(arch, headroom):
    df = make_df(2, 0).assign(text=[words(12_000, i) for i in range(2)])
    learn = make_learner(arch, df, {"bs": 1, "chunk_len": 128}, **PLAIN | {"token_budget": 16_384})
    if headroom:
        cap = psutil.Process().memory_info().vms + headroom
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    learn.fit(1)
    return weights(learn.model), learn.token_budget


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_real_failed_allocation_is_survived(tmp_path):
    arch = save_small_encoder(tmp_path, "bert", intermediate_size=8192)  # 1.5 GB of activations in one pass
    [(found, budget)], (expected, _) = run_ranks(0, train_under_a_cap, arch, 600 * 2**20), train_under_a_cap(arch, 0)
    assert budget <= 4096
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
