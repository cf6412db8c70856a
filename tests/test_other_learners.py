"""`equalize_batches` on learners that are not ours, and above all on a language model."""

import random
import time
from functools import partial

import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from helpers import CpuMixedPrecision, quiet, weights, words
from processes import assert_same_as_one_process, run_ranks, world_size
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from longdoc_fastai import (
    AWD_LSTM,
    SGD,
    BaseTokenizer,
    ColReader,
    ColSplitter,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    DistributedDL,
    F1Score,
    GradientAccumulation,
    Learner,
    LMLearner,
    MixUp,
    Perplexity,
    RandomSplitter,
    TextBlock,
    TfmdDL,
    accuracy,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    rank_distrib,
    set_seed,
)


def lm_dls(bs, n_steps, splitter=None):
    """`n_steps` batches of 72 tokens, of which the last has only 3."""
    n_tokens = bs * (72 * (n_steps - 1) + 3) + 1
    lengths = [n_tokens // 5] * 4 + [n_tokens - n_tokens // 5 * 4] + [bs * 40, bs * 45]
    df = pd.DataFrame({"text": [words(n, seed) for seed, n in enumerate(lengths)], "is_valid": [0] * 5 + [1] * 2})
    block = TextBlock.from_df("text", is_lm=True, tok=BaseTokenizer(), rules=[], n_workers=0, min_freq=1)
    return DataBlock(block, get_x=ColReader("text"), splitter=splitter or ColSplitter()).dataloaders(df, bs=bs)


def lm_learner(dls, **options):
    config = awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 12, "n_layers": 2}
    metrics = [accuracy, Perplexity(), F1Score(average="macro")]
    # A `drop_mult` of 0 crashes AWD_LSTM.
    learn = language_model_learner(dls, AWD_LSTM, config, 1e-12, pretrained=False, metrics=metrics, **options)
    return quiet(learn)


def stock_loader():
    torch.distributed.init_process_group("gloo")
    assert world_size() == 2

    class OnCpu(DistributedDL):
        def _broadcast(self, indices, rank):  # fastai's own assumes CUDA; the indices are the same on all ranks
            return indices

    try:
        return len(list(OnCpu(lm_dls(bs=4, n_steps=3).train)))
    except RuntimeError as error:
        return str(error)


@pytest.mark.slow
def test_stock_fastai_crashes_on_the_last_batch():
    message = run_ranks(2, stock_loader)[1]
    assert "Mismatch found on axis 0" in message and "[72]" in message and "[3]" in message


def train_lm(world, bs, n_steps, option):
    set_seed(0)
    dls = lm_dls(bs, n_steps)
    assert len(dls.train) == n_steps and dls.train.last_len == 3
    learn = lm_learner(dls, opt_func=partial(SGD, mom=0.9), alpha=20.0, beta=100.0).to_fp16().equalize_batches()
    if option == "weights":
        learn.loss_func = CrossEntropyLossFlat(weight=torch.arange(len(dls.vocab)) % 5 + 1.0, ignore_index=12)
    before = weights(learn.model)
    with learn.distrib_ctx():
        assert world_size() == world
        learn.fit_one_cycle(3, 0.1, cbs=GradientAccumulation(2 * bs) if option == "accumulation" else None)
        history = {"losses": torch.tensor(learn.recorder.losses), "values": torch.tensor(learn.recorder.values)}
        learn.dls.valid.n_batches, learn.dls.valid.n = 1, bs  # `get_preds` joins batches along the sequence
        predictions = [part.as_subclass(torch.Tensor) for part in learn.get_preds(with_input=True, reorder=False)]
    assert (weights(learn.model) - before).abs().max() > 1e-3
    return history | {"weights": weights(learn.model), "predictions": predictions}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "world, bs, n_steps, option",
    [
        (2, 4, 3, None),
        (2, 4, 4, None),
        (2, 3, 3, "accumulation"),
        (3, 5, 5, "weights"),
        (3, 2, 3, None),
        (2, 1, 2, None),
    ],
)
def test_a_language_model_matches_one_process(world, bs, n_steps, option):
    assert_same_as_one_process(world, train_lm, bs, n_steps, option)


def unseeded_lm():
    set_seed(rank_distrib())
    learn = lm_learner(lm_dls(3, 3, RandomSplitter(0.3))).equalize_batches()
    with learn.distrib_ctx():
        assert world_size() == 2
        learn.lr_find(end_lr=0.01, num_it=8, show_plot=False, suggest_funcs=None)
        learn.fit(2)
        learn.save("lm")
        learn.load("lm").export()
    time.sleep(0.5 if rank_distrib() == 0 else 0)
    learn.save_encoder("encoder")
    learn.load_encoder("encoder")
    exported = load_learner("export.pkl")
    assert isinstance(exported, LMLearner) and len(exported.predict("w1 w2", 3, no_bar=True).split()) >= 3
    return weights(learn.model)


def test_a_language_model_with_an_unseeded_split_saves_and_exports():
    assert torch.equal(*run_ranks(2, unseeded_lm))


def classifier(world, loader, n):
    set_seed(0)
    sets = [TensorDataset(torch.randn(size, 5), torch.arange(size) % 3) for size in (n, 7)]
    if loader == "fastai":
        loaders = [TfmdDL(list(items), bs=6 // world, shuffle=items is sets[0], num_workers=0) for items in sets]
    else:
        loaders = [DataLoader(items, batch_size=6 // world) for items in sets]
    loss = CrossEntropyLossFlat(weight=torch.tensor([1.0, 2.0, 5.0]))
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    metrics = [accuracy, F1Score(average="macro")]
    return quiet(Learner(DataLoaders(*loaders), model, loss, SGD, metrics=metrics)).equalize_batches()


def train_classifier(world, loader, n):
    learn = classifier(world, loader, n)
    with learn.distrib_ctx():
        assert world_size() == world
        learn.fit(3, 0.1)
        values = torch.tensor(learn.recorder.values)
        return {"values": values, "preds": learn.get_preds(dl=learn.dls.valid), "weights": weights(learn.model)}


@pytest.mark.parametrize("world, loader, n", [(2, "fastai", 13), (3, "fastai", 2), (3, "pytorch", 13)])
def test_any_learner_matches_one_process(world, loader, n):
    assert_same_as_one_process(world, train_classifier, loader, n)


def train_tabular(world):
    set_seed(0)
    df = pd.DataFrame({"kind": random.choices("abc", k=30), "size": torch.randn(30).tolist(), "y": ["u", "v"] * 15})
    dls = TabularDataLoaders.from_df(df, ".", [Categorify], ["kind"], ["size"], "y", valid_idx=range(7), bs=4 // world)
    config = {"use_bn": False, "bn_cont": False}
    learn = quiet(tabular_learner(dls, layers=[6], config=config, opt_func=SGD, metrics=accuracy)).equalize_batches()
    with learn.distrib_ctx():
        assert world_size() == world
        learn.fit(2, 0.1)
        return {
            "values": torch.tensor(learn.recorder.values),
            "preds": learn.get_preds(),
            "weights": weights(learn.model),
        }


def test_a_tabular_learner_matches_one_process():
    assert_same_as_one_process(2, train_tabular)


def mixed(precision):
    learn = classifier(2, "fastai", 13)
    learn.model.insert(1, nn.BatchNorm1d(8))
    learn.dls.train.drop_last = True
    with learn.distrib_ctx():
        assert world_size() == 2
        learn.fit(2, 0.1, cbs=[MixUp(), CpuMixedPrecision(precision, init_scale=8.0)])
    return learn.model.state_dict()


def test_ranks_stay_equal_with_mixup_batchnorm_and_autocast():
    torch.testing.assert_close(*run_ranks(2, mixed, "bf16"), atol=0, rtol=0)


def test_equalize_batches_changes_one_learner_only():
    learn, other = (lm_learner(lm_dls(2, 2)) for _ in range(2))
    assert learn.equalize_batches().equalize_batches() is learn and isinstance(learn, LMLearner)
    assert type(other) is LMLearner and len(learn.dls.train.after_batch.fs) == len(other.dls.train.after_batch.fs) + 1
    with pytest.raises(ValueError, match="split_docs=True needs"), learn.distrib_ctx(split_docs=True):
        pass
