"""Where PyTorch, fastai, peft and sentence-transformers have settings or forms of their own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.losses import L1LossFlat
from fastai.metrics import F1ScoreMulti
from fastai.optimizer import SGD
from fastai.torch_core import rank_distrib
from helpers import (
    WIDTH,
    CpuMixedPrecision,
    gradient,
    make_df,
    make_dls,
    make_learner,
    make_quick_learner,
    quiet,
    relative_error,
    weights,
    words,
)
from processes import run_ranks
from safetensors.torch import save_file
from tokenizers import Tokenizer, normalizers
from torch.nn import functional as F
from transformers import AutoModel

from longdoc_fastai import Callback, Predictor, RegressionBlock, load_longdoc, longdoc_learner
from longdoc_fastai.jobs.checking import SMALL, _outcome, save_random_bert
from longdoc_fastai.model import kernels
from longdoc_fastai.model.backend import model_settings
from longdoc_fastai.model.two_passes import plan_micro_batches
from longdoc_fastai.text.tokens import DocumentTokenizer


@pytest.mark.parametrize("mean, spread", [(400_000, 150_000), (1900, 60), (0, 1e-4)])
@pytest.mark.parametrize("loss_func", [None, L1LossFlat()])
def test_fp16_skips_no_step_of_a_regression(arch, mean, spread, loss_func):
    df = make_df(32, 4).assign(label=lambda df: mean + spread * np.where(df.label == "red", 1.0, -1.0))
    changes, steps = [], []
    for precision in ([], [CpuMixedPrecision()]):
        learn = make_quick_learner(arch, df, {"y_block": RegressionBlock()}, loss_func=loss_func, opt_func=SGD)
        before = weights(learn.model.encoder).clone()
        learn.fit(1, 1e-3 / min(spread, 1), cbs=[*precision, Callback(after_cancel_step=lambda _: steps.append(1))])
        changes.append(weights(learn.model.encoder) - before)
        assert not steps
    assert relative_error(*changes[::-1]) < 0.05


def test_a_fit_that_loses_its_steps_says_so(arch):
    with pytest.warns(UserWarning, match="overflowed in 6 of 6 steps"):
        make_quick_learner(arch).fit(2, cbs=CpuMixedPrecision(init_scale=2.0**60))


@pytest.mark.parametrize("budget", [8192, 65_536, 200_000])
def test_a_gpu_sees_few_shapes(budget):
    rng, shapes, n_new, n_real, n_padded = np.random.default_rng(0), set(), 0, 0, 0
    for _ in range(125):
        sizes = rng.lognormal(7.5, 1, 8).astype(int)
        lengths = [length for size in sizes for length in [128] * (size // 126) + [int(size % 126) + 2]]
        batches = [batch for some in plan_micro_batches(lengths, budget, chunk_len=128) for batch in some]
        assert sorted(row for batch in batches for row in batch.rows) == list(range(len(lengths)))
        assert all(batch.n_tokens <= budget for batch in batches)
        found = {(batch.n_tokens // batch.length, batch.length) for batch in batches}
        n_new, shapes = n_new + bool(found - shapes), shapes | found
        n_real, n_padded = n_real + sum(lengths), n_padded + sum(batch.n_tokens for batch in batches)
    assert n_new <= 20 and n_padded < 1.15 * n_real


def with_tf32(arch, interface):
    if interface == "older":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.backends.fp32_precision = "tf32"
    learn, seen = make_quick_learner(arch, pool="lstm"), set()
    assert len(learn.explain(words(14 * 400)).chunks) == 400

    def note():
        seen.add(
            (
                torch.get_float32_matmul_precision(),
                torch.backends.cuda.matmul.allow_tf32,
                torch.backends.cudnn.allow_tf32,
            )
        )
        return ""

    assert _outcome(note).startswith("PASS") and learn.export_onnx("export").largest_difference < 1e-5
    return seen, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["older", "newer"])
def test_with_tf32_on_the_checks_run_in_fp32_and_explain_works(arch, interface):
    pytest.importorskip("onnxscript")
    assert run_ranks(0, with_tf32, arch, interface) == [({("highest", False, False)}, "tf32")]


@pytest.mark.parametrize("family, config", [("t5", {}), ("llama", {"attention_dropout": 0.1})])
def test_attention_dropout_works_where_the_fused_kernel_has_none(small_encoder, monkeypatch, family, config):
    fused = F.scaled_dot_product_attention

    class AsOnApple(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is fused and kwargs.get("dropout_p"):
                raise NotImplementedError("no dropout")
            return func(*args, **kwargs or {})

    learn = make_learner(small_encoder(family), config=config)
    x = learn.dls.one_batch()[0]
    with AsOnApple(), pytest.raises(NotImplementedError):
        learn.model(x)
    monkeypatch.setattr(kernels, "_NO_FUSED_DROPOUT", {"cpu"})
    with AsOnApple():
        assert gradient(learn.model, learn.model(x).sum()).norm() > 0


def with_steps(arch, *steps):
    """A copy of `arch` in the layout of sentence-transformers."""
    shutil.copytree(arch, "embedder")
    modules = [
        {"path": f"{i}_{name}", "type": f"sentence_transformers.models.{name}"} for i, name in enumerate(steps, 1)
    ]
    Path("embedder/modules.json").write_text(json.dumps(modules))
    dense = {"linear.weight": torch.randn(12, WIDTH), "linear.bias": torch.randn(12)}
    for module in modules:
        (folder := Path("embedder", module["path"])).mkdir()
        settings = {"pooling_mode_cls_token": True, "activation_function": "torch.nn.modules.activation.Tanh"}
        (folder / "config.json").write_text(json.dumps(settings))
        save_file(dense, folder / "model.safetensors")
    return dense


def test_a_dense_step_is_applied_saved_and_exported(arch):
    pytest.importorskip("onnxscript")
    dense = with_steps(arch, "Pooling", "Dense", "Normalize")
    learn = make_quick_learner("embedder", chunk_pool="auto")
    first_token = learn.model.encoder(torch.tensor([[2, *learn.chunker.cut("red w1").ids.tolist(), 3]]))[0][:, 0]
    expected = F.linear(first_token, *dense.values()).tanh().detach()
    np.testing.assert_allclose(learn.embed(["red w1"]), expected, atol=1e-4)
    learn.fine_tune(1, freeze_epochs=1)
    learn.save_pretrained("model"), learn.export_onnx("export")
    for other in (load_longdoc("model"), Predictor("export")):
        pd.testing.assert_frame_equal(other.predict_df(words(40)), learn.predict_df(words(40)), atol=1e-4)


def test_a_step_that_we_lack_is_refused(arch):
    with_steps(arch, "Pooling", "LayerNorm")
    with pytest.raises(ValueError, match="step 2_LayerNorm"):
        make_quick_learner("embedder", chunk_pool="auto")


@pytest.fixture
def offline_model(arch, tmp_path, monkeypatch):
    """The files of a model named owner/model in the hub's cache, with no network."""
    cached = tmp_path / "hub/models--owner--model"
    shutil.copytree(arch, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return cached / "snapshots" / ("0" * 40)


def test_offline_a_file_that_was_never_fetched_is_not_taken_to_be_missing(offline_model):
    dls = make_dls("owner/model")
    with pytest.raises(ValueError, match="cannot be reached.*modules.json"):
        longdoc_learner(dls, chunk_pool="auto")
    (noted := offline_model.parents[1] / ".no_exist" / offline_model.name).mkdir(parents=True)
    (noted / "modules.json").touch()
    assert model_settings(longdoc_learner(dls, chunk_pool="auto").model)["chunk_pool"] == "mean"


def test_a_tokenizer_has_the_same_steps_by_name_and_by_path(offline_model):
    save_random_bert(offline_model, **SMALL)
    backend = Tokenizer.from_file(str(offline_model / "tokenizer.json"))
    backend.normalizer = normalizers.Replace("x", "w")
    backend.save(str(offline_model / "tokenizer.json"))
    for arch in ("owner/model", offline_model):
        assert (tokenizer := DocumentTokenizer(arch)).decode(tokenizer.encode("x1")[0]) == "w1"


def test_every_way_of_giving_an_adapter_says_what_to_do_and_that_works(arch):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(AutoModel.from_pretrained(arch), peft.LoraConfig(target_modules=["query"]))
    wrapped.save_pretrained("adapter")
    shutil.copytree(arch, "both"), wrapped.save_pretrained("both")
    dls = make_dls(arch)
    for given in ("adapter", "both", wrapped, wrapped.base_model.model, AutoModel.from_pretrained("adapter")):
        with pytest.raises(TypeError, match="peft adapter.*merge_and_unload"):
            make_dls(given) if isinstance(given, str) else longdoc_learner(dls, arch=given)
    merged = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(arch), "adapter").merge_and_unload()
    (learn := quiet(longdoc_learner(dls, arch=merged))).fit(1)
    learn.save_pretrained("model")
    assert load_longdoc("model").predict_df("red").equals(learn.predict_df("red"))


def multi_label_learner(arch):
    df = make_df().assign(label=["a;b", "a", "b"] * 6)
    return make_quick_learner(arch, df, {"label_delim": ";"}, metrics=F1ScoreMulti())


def validate_inside_and_after(arch):
    learn, gathered, gather = multi_label_learner(arch), [], torch.distributed.all_gather
    torch.distributed.all_gather = lambda parts, own: gathered.append(own.dtype) or gather(parts, own)
    with learn.distrib_ctx():
        inside = learn.validate()
    assert torch.bool not in gathered  # decoded answers are on the CPU, which NCCL would refuse
    return inside, learn.validate()


def test_fastais_multi_label_metrics_gather_nothing_themselves(arch):
    expected = multi_label_learner(arch).validate()
    for inside, after in run_ranks(2, validate_inside_and_after, arch):
        assert [*inside, *after] == pytest.approx([*expected] * 2, abs=1e-5)


CHANGES = {
    "threshold": lambda learn: setattr(learn, "threshold", 0.1),
    "loss": lambda learn: setattr(learn, "loss_func", torch.nn.BCEWithLogitsLoss(pos_weight=torch.ones(2))),
    "metrics": lambda learn: setattr(learn, "metrics", F1ScoreMulti(thresh=0.3)),
    "precision": lambda learn: learn.to_bf16(),
    "dropout": lambda learn: setattr(learn.model.encoder.embeddings.dropout, "p", 0.3),
    "backprop_frac": lambda learn: setattr(learn.model, "backprop_frac", 0.5),
    "words": lambda learn: setattr(learn, "words", False),
    "weights": lambda learn: learn.model.head.score[0].bias.data.add_(1),
}


def change_on_one_rank(arch):
    errors = {}
    for name, change in CHANGES.items():
        learn = multi_label_learner(arch)
        with learn.distrib_ctx():
            if rank_distrib() == 0:
                change(learn)
            try:
                learn.fine_tune(0) if name == "words" else learn.validate()
            except (ValueError, RuntimeError) as error:
                errors[name] = str(error)
    learn = multi_label_learner(arch)
    if rank_distrib() == 0:
        learn.threshold = [0.1, 0.9]
    with learn.distrib_ctx():
        learn.fit(1)
    return errors, learn.threshold.tolist()


def test_a_setting_of_one_rank_alone_is_refused_and_a_threshold_comes_with_the_weights(arch):
    for errors, threshold in run_ranks(2, change_on_one_rank, arch):
        assert {name: name in error for name, error in errors.items()} == dict.fromkeys(CHANGES, True), errors
        assert threshold == pytest.approx([0.1, 0.9])
