"""The language-model step, against HuggingFace's own loss and against one process."""

import math
from pathlib import Path

import pytest
import torch
from helpers import CpuMixedPrecision, make_df, make_dls, make_quick_learner, no_dropout, quiet, weights
from processes import assert_same_as_one_process
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from longdoc_fastai import (
    Callback,
    CancelFitException,
    ChunkedTextDataLoaders,
    Perplexity,
    ResumeCallback,
    accuracy,
    longdoc_learner,
    longdoc_lm_learner,
    set_seed,
)
from longdoc_fastai.model.encoders import load_pretrained


@pytest.fixture(scope="module")
def archs(small_encoder, tmp_path_factory):
    """A masked and a next-token model, with their heads."""
    found = {}
    for family, auto_class in {"bert": AutoModelForMaskedLM, "gpt2": AutoModelForCausalLM}.items():
        found[family], tokenizer = (
            str(tmp_path_factory.mktemp("lm")),
            AutoTokenizer.from_pretrained(small_encoder(family)),
        )
        tokenizer.mask_token = "<" if family == "bert" else None
        tokenizer.save_pretrained(found[family])
        auto_class.from_pretrained(small_encoder(family)).save_pretrained(found[family])
    return found


def make_lm(arch, **options):
    set_seed(0)
    df = make_df(7, 4).drop(columns="label")
    df.loc[0, "text"] = ""
    dls = make_dls(arch, df, is_lm=True, bs=5)
    return quiet(longdoc_lm_learner(dls, **{"config": no_dropout(arch), "metrics": [accuracy, Perplexity()]} | options))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_the_loss_and_metrics_are_those_of_the_stock_model(archs, family):
    lm = make_lm(archs[family])
    x, y = map(torch.cat, zip(*lm.dls.valid, strict=True))
    stock = (AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM).from_pretrained(archs[family])
    labels = y if family == "bert" else x.masked_fill(x < 0, -100)
    output = stock(input_ids=x.clamp(min=0), attention_mask=(x >= 0).long(), labels=labels)
    right = (output.logits.argmax(dim=-1) == y)[y >= 0].float().mean()
    assert list(lm.validate()) == pytest.approx(
        [output.loss.item(), right.item(), math.exp(output.loss.item())], rel=1e-5
    )
    original = torch.where(y >= 0, y, x) if family == "bert" else x
    assert [lm.chunker.join(original.numpy()).tolist()] == [
        sum((one.ids.tolist() for one in lm.dls.valid.documents), [])
    ]
    lm.fine_tune(3, 1e-2)
    assert lm.validate()[0] < output.loss


MASKED_FAMILIES = ["bert", "distilbert", "roberta", "deberta-v2", "albert", "modernbert", "longformer"]


@pytest.mark.parametrize("family", MASKED_FAMILIES)
def test_a_new_head_holds_nothing_that_was_left_in_memory(small_encoder, request, family):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    network, missing = load_pretrained(small_encoder(family), None, None, AutoModelForMaskedLM)
    assert missing and all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("family", MASKED_FAMILIES)
def test_a_step_scores_only_the_masked_places_and_has_the_stock_gradient(small_encoder, tmp_path, family):
    tokenizer = AutoTokenizer.from_pretrained(small_encoder(family), mask_token="<")
    tokenizer.save_pretrained(tmp_path)
    load_pretrained(small_encoder(family), None, None, AutoModelForMaskedLM)[0].save_pretrained(tmp_path)
    stock, lm, seen = AutoModelForMaskedLM.from_pretrained(tmp_path), make_lm(str(tmp_path), max_grad_norm=None), {}

    class Look(Callback):
        def before_step(self):
            found = first_layer(self.model.network).grad.clone()
            seen.update(x=self.x, shape=self.pred.shape, loss=self.loss.item(), gradient=found)
            raise CancelFitException

    def keep_targets(batch):
        seen["y"] = batch[1]
        return batch

    def first_layer(network):
        return next(one for one in network.base_model.modules() if isinstance(one, torch.nn.Linear)).weight

    lm.dls.train.after_batch = keep_targets
    lm.fit(1, cbs=Look())
    x, y = seen["x"], seen["y"]
    loss = stock(input_ids=x.masked_fill(x < 0, tokenizer.pad_token_id), attention_mask=(x >= 0).long(), labels=y).loss
    assert seen["shape"][:2] == (5, 2) and seen["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(seen["gradient"], torch.autograd.grad(loss, first_layer(stock))[0], atol=1e-5, rtol=1e-3)


def test_training_masks_change_and_validation_masks_stay(archs):
    dls = make_lm(archs["bert"]).dls
    dls.train.shuffle = False
    assert [torch.equal(*(next(iter(dl))[1] for _ in range(2))) for dl in dls.loaders] == [False, True]


def on_ranks(world, arch):
    lm = make_lm(arch)
    with lm.distrib_ctx():
        lm.fit_one_cycle(2, 1e-3)
        lm.save_encoder("adapted")
        lm.load_encoder("adapted")
    return {"weights": weights(lm.model), "history": torch.tensor([list(row) for row in lm.recorder.values]).log1p()}


@pytest.mark.parametrize("family, world", [("bert", 3), ("gpt2", 2)])
def test_several_ranks_equal_one(archs, family, world):
    assert_same_as_one_process(world, on_ranks, archs[family])


def test_half_precision(archs):
    lm, seen = make_lm(archs["bert"]), set()
    lm.model.encoder.encoder.layer[0].intermediate.dense.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    before = weights(lm.model)
    lm.fit(1, cbs=CpuMixedPrecision(init_scale=256.0))
    assert seen == {torch.float16} and 0 < (weights(lm.model) - before).norm() < math.inf


@pytest.mark.parametrize("family, lora", [("bert", None), ("gpt2", None), ("bert", 4)])
def test_the_classifier_gets_the_adapted_encoder(archs, family, lora):
    if lora:
        pytest.importorskip("peft")
    lm, learn = make_lm(archs[family], lora=lora), make_quick_learner(archs[family], lora=lora)
    ids = torch.tensor([[5, 6, 7]])
    before = learn.model.eval().encoder(ids)[0]
    lm.fine_tune(1, 1e-2)
    assert lm.save_encoder("adapted") == Path("models/adapted.pth") and learn.load_encoder("adapted") is learn
    torch.testing.assert_close(found := learn.model.encoder(ids)[0], lm.model.eval().encoder(ids)[0], atol=1e-4, rtol=0)
    assert not torch.allclose(found, before, atol=0.01) and learn.model.has_fixed_vectors
    assert learn.initial_weights.hold_for(learn.model), "it has seen no label, so held-out scores are honest"
    learn.fit(1)
    learn.unfreeze()
    learn.fit(1)
    learn.save_encoder("taught")
    other = make_quick_learner(archs[family]).load_encoder("taught")
    assert not other.initial_weights.hold_for(other.model)


def test_a_model_without_its_head_trains_that_first(archs, small_encoder, tmp_path):
    AutoTokenizer.from_pretrained(archs["bert"]).save_pretrained(tmp_path / "bare")
    AutoModelForMaskedLM.from_pretrained(archs["bert"]).base_model.save_pretrained(tmp_path / "bare")
    lm = make_lm(str(tmp_path / "bare"))
    encoder, whole = weights(lm.model.encoder), weights(lm.model)
    lm.fine_tune(0)
    assert torch.equal(weights(lm.model.encoder), encoder) and not torch.equal(weights(lm.model), whole)


def stop_in_second_epoch(self):
    if self.training and (self.epoch, self.iter) == (1, 1):
        raise KeyboardInterrupt


def test_a_stopped_run_goes_on(archs):
    def run(*cbs):
        (lm := make_lm(archs["bert"], config=None)).fit_one_cycle(2, cbs=cbs)
        return weights(lm.model)

    with pytest.raises(KeyboardInterrupt):
        run(ResumeCallback(every_batches=1), Callback(before_batch=stop_in_second_epoch))
    assert torch.equal(run(ResumeCallback()), run())


def test_mistakes_are_named(archs, small_encoder):
    make_df()[["text"]].to_csv("texts.csv")
    dls = ChunkedTextDataLoaders.from_csv("texts.csv", is_lm=True, arch=archs["gpt2"])
    with pytest.raises(TypeError, match="Use longdoc_lm_learner"):
        longdoc_learner(dls)
    with pytest.raises(TypeError, match="is_lm=True"):
        longdoc_lm_learner(make_dls(archs["bert"]))
    with pytest.raises(ValueError, match="is neither"):
        make_dls(small_encoder("t5"), is_lm=True)
    longdoc_lm_learner(dls).save_encoder("other")
    with pytest.raises(ValueError, match="not this learner's encoder"):
        make_quick_learner(archs["bert"]).load_encoder("other")
