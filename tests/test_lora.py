"""`lora=`: exact gradients, frozen pretrained weights, ranks, resuming, and a saved model that needs no peft."""

import subprocess
import sys

import pytest
import torch
from helpers import flat, gradient, make_learner, make_quick_learner, one_pass_scores, relative_error, weights, words
from pandas.testing import assert_frame_equal
from processes import assert_same_as_one_process
from torch.nn import functional as F

from longdoc_fastai import Callback, ResumeCallback, load_learner, load_longdoc

peft = pytest.importorskip("peft")
TEXTS = ["red", words(50)]


def pretrained(learn):
    return flat(value for name, value in learn.model.encoder.named_parameters() if "lora_" not in name)


@pytest.mark.parametrize("family", ["bert", "modernbert", "albert", "gpt2", "t5"])
def test_only_the_adapter_trains_with_exact_gradients(small_encoder, family):
    learn = make_learner(small_encoder(family), lora=4, checkpoint_layers=family == "bert", words=False)
    before, model, (x, y) = pretrained(learn), learn.model, learn.dls.valid.one_batch()
    learn.unfreeze()
    learn.fit(1)
    assert torch.equal(pretrained(learn), before)
    assert all(value.any() for name, value in model.named_parameters() if "lora_B" in name)
    assert {name for name, value in model.encoder.named_parameters() if value.requires_grad} == model.adapter.trained
    model.train()
    found, expected = (
        gradient(model, F.cross_entropy(run(x), y)) for run in (model, lambda x: one_pass_scores(model, x))
    )
    assert relative_error(found, expected) < 1e-4

    answers = learn.predict_df(TEXTS)
    learn.save_pretrained("saved")
    learn.export()
    for again in (learn, load_longdoc("saved"), load_learner("export.pkl")):
        assert_frame_equal(again.predict_df(TEXTS), answers, atol=1e-5)


@pytest.mark.slow
def test_a_peft_configuration_is_saved_for_a_machine_without_peft(arch):
    config = peft.LoraConfig(r=2, target_modules=["query"], use_dora=True, task_type="SEQ_CLS")
    learn = make_quick_learner(arch, lora=config)
    learn.fine_tune(2, 1e-2, keep_better=False)
    assert all(".query." in name for name in learn.model.adapter.trained) and config.task_type == "SEQ_CLS"
    learn.save_pretrained("saved")
    script = """if True:
        import sys; sys.modules["peft"] = None
        from longdoc_fastai import *
        learn = load_longdoc("saved")
        print(learn.predict_df("w1 w2").p_red[0])
        load_longdoc("saved", lora=8)"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert float(run.stdout) == pytest.approx(learn.predict_df("w1 w2").p_red[0], abs=1e-5), run.stderr
    assert 'pip install "longdoc_fastai[lora]"' in run.stderr


def on_ranks(world, arch):
    learn = make_learner(arch, data={"bs": 4 // world}, lora=4)
    with learn.distrib_ctx():
        learn.fit(2, 1e-3)
    return {"weights": weights(learn.model)}


def test_two_ranks_equal_one(arch):
    assert_same_as_one_process(2, on_ranks, arch)


def stop_in_second_epoch(self):
    if self.training and (self.epoch, self.iter) == (1, 1):
        raise KeyboardInterrupt


def test_a_stopped_run_goes_on(arch):
    def run(*cbs, lora=4):
        learn = make_quick_learner(arch, lora=lora, dropout=True)
        learn.fit_one_cycle(2, cbs=cbs)
        return weights(learn.model)

    with pytest.raises(KeyboardInterrupt):
        run(ResumeCallback(every_batches=1), Callback(before_batch=stop_in_second_epoch))
    with pytest.raises(ValueError, match="lora's lora_alpha"):
        run(ResumeCallback(), lora=peft.LoraConfig(r=4, lora_alpha=4, target_modules="all-linear"))
    assert torch.equal(run(ResumeCallback()), run())


@pytest.mark.parametrize("lora", [0, True, "8", 0.5, peft.PromptTuningConfig(num_virtual_tokens=2)])
def test_what_is_no_adapter_is_refused(arch, lora):
    with pytest.raises(ValueError, match="lora|LoraConfig"):
        make_learner(arch, lora=lora)
