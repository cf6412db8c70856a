"""`backprop_frac`: the mean of the gradient is exact, and its variance is lower than that of an even draw."""

import numpy as np
import pytest
import torch
from helpers import flat, gradient, make_df, make_learner, one_pass_scores, record_encoder_calls, relative_error, words
from hypothesis import given
from hypothesis import strategies as st
from processes import run_ranks
from torch.nn import functional as F

from longdoc_fastai import Callback, CancelStepException
from longdoc_fastai.model import two_passes
from longdoc_fastai.model.two_passes import chances_of, draw_by_size


def peaked_learner(arch, **options):
    """Its soft maximum gives a few chunks most of the gradient."""
    df = make_df(4, 4).assign(text=[words(n, n) for n in (1, 90, 30, 60, 2, 100, 40, 70)])
    learn = make_learner(arch, df, pool="logsumexp", **{"backprop_frac": 0.25} | options)
    learn.model.head.score[2].weight.data *= 10
    return learn


def exact_gradient(learn, dl):
    x, y = dl.one_batch()
    return gradient(learn.model, F.cross_entropy(one_pass_scores(learn.model.eval(), x), y.as_subclass(torch.Tensor)))


def every_draw(learn, monkeypatch, n_starts, sizes_of=lambda sizes: sizes):
    """The gradients for evenly spaced values of the one random number that a draw takes."""
    starts, (x, y) = iter((np.arange(n_starts) + 0.5) / n_starts), learn.dls.valid.one_batch()
    monkeypatch.setattr(two_passes, "draw_by_size", lambda sizes, n, _: draw_by_size(sizes_of(sizes), n, next(starts)))
    loss = F.cross_entropy(learn.model.train()(x), y.as_subclass(torch.Tensor))
    parameters = list(learn.model.parameters())
    return torch.stack([flat(torch.autograd.grad(loss, parameters, retain_graph=True)) for _ in range(n_starts)])


@pytest.mark.parametrize("options", [{}, {"dropout": True, "checkpoint_layers": True}])
def test_the_mean_is_exact_and_the_variance_lower(arch, monkeypatch, options):
    learn = peaked_learner(arch, **options | {"token_budget": 256})
    exact, by_size = exact_gradient(learn, learn.dls.valid), every_draw(learn, monkeypatch, 60)
    evenly = every_draw(learn, monkeypatch, 17, np.ones_like)  # there are 17 chunks
    assert relative_error(evenly.mean(dim=0), exact) < 1e-4
    assert relative_error(by_size.mean(dim=0), exact) < relative_error(by_size[0], exact) / 10
    assert (by_size - exact).square().mean() < 0.5 * (evenly - exact).square().mean()


def test_every_chunk_is_read_and_a_share_replayed_within_the_budget(arch):
    learn = peaked_learner(arch, checkpoint_layers=True)
    model, (x, _) = learn.model.train(), learn.dls.valid.one_batch()
    calls, layer_calls = record_encoder_calls(model), []
    model.encoder.encoder.layer[0].attention.register_forward_pre_hook(lambda *_: layer_calls.append(1))
    model(x).square().sum().backward()
    read, replayed = ([ids for ids, _, graph in calls if graph == wanted] for wanted in (False, True))
    assert (sum(map(len, read)), sum(map(len, replayed))) == (17, 5) and all(ids.numel() <= 32 for ids, *_ in calls)
    assert len(layer_calls) == len(read) + 2 * len(replayed), "layer checkpointing must stay on"
    assert all(module.training for module in model.modules())


class MeanGradient(Callback):
    order, total = -100, 0

    def before_step(self):
        self.total = self.total + flat(parameter.grad for parameter in self.model.parameters()) / self.n_epoch
        raise CancelStepException


def mean_on_ranks(arch, split_docs):
    learn = peaked_learner(arch, data={"bs": 4 if split_docs else 2}, token_budget=256)
    starts = iter((np.arange(40) + 0.5) / 40)
    two_passes.draw_by_size = lambda sizes, n, _: draw_by_size(sizes, n, next(starts))
    learn.dls.train.shuffle = False
    with learn.distrib_ctx(split_docs=split_docs):
        learn.fit(40, cbs=(mean := MeanGradient()))
    return mean.total


@pytest.mark.slow
@pytest.mark.parametrize("split_docs", [False, True])
def test_the_mean_is_exact_on_two_ranks(arch, split_docs):
    learn = peaked_learner(arch)
    exact = exact_gradient(learn, learn.dls.train)
    for found in run_ranks(2, mean_on_ranks, arch, split_docs):
        assert 0 < relative_error(found, exact) < 0.02


def test_draws_are_random_and_follow_the_seed(arch):
    learn = peaked_learner(arch)
    x, found = learn.dls.valid.one_batch()[0], []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(gradient(learn.model, learn.model.train()(x).square().sum()))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


@given(st.lists(st.sampled_from([0, 1e-30, 1e-3, 1, 2, 1e20]), min_size=1), st.integers(1, 20))
def test_chances_add_up_to_the_count(sizes, n_drawn):
    chances = chances_of(np.array(sizes), n_drawn)
    assert chances.sum() == pytest.approx(min(n_drawn, np.count_nonzero(sizes))) and chances.max() <= 1
    assert np.array_equal(chances > 0, np.array(sizes) > 0)


def test_an_overflow_is_always_drawn():
    assert 2 in draw_by_size(np.array([1, 5, np.inf, 1]), 1, 0.3)[0]
