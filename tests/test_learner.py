"""Rates, saving and exporting."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import flat, make_df, make_quick_learner, record_encoder_calls, save_small_encoder, weights, words

from longdoc_fastai import (
    SGD,
    Callback,
    CSVLogger,
    F1Score,
    GradientAccumulation,
    RegressionBlock,
    SaveModelCallback,
    accuracy,
    load_learner,
    set_seed,
)


def step_sizes(learn, lr):
    """How far one step of plain SGD moves each group, for each unit of its gradient."""
    groups, gradients = learn.model.parameter_groups(), []
    before = list(map(flat, groups))
    note = Callback(before_step=lambda _: gradients.extend(flat(p.grad for p in group) for group in groups))
    learn.fit(1, lr, cbs=note)
    return [float((flat(g) - old).norm() / grad.norm()) for g, old, grad in zip(groups, before, gradients, strict=True)]


@pytest.mark.parametrize(
    "lr, expected", [(0.01, [0.01, 0.01, 0.01, 0.3]), (slice(0.001, 1.0), [0.001, 0.01, 0.1, 1.0])]
)
def test_rates(arch, lr, expected):
    learn = make_quick_learner(arch, make_df(4, 1), opt_func=SGD, max_grad_norm=None)
    assert step_sizes(learn, lr) == pytest.approx(expected, rel=0.02)
    assert learn.recorder.lrs == pytest.approx([1.0 if isinstance(lr, slice) else lr])


def test_gradients_are_clipped(arch):
    learn = make_quick_learner(arch, make_df(4, 1), opt_func=SGD, head_lr_mult=1)
    learn.loss_func = lambda scores, targets: 1000 * torch.nn.functional.cross_entropy(scores, targets)
    before = weights(learn.model)
    learn.fit(1, 0.5)
    assert float((weights(learn.model) - before).norm()) == pytest.approx(0.5, rel=1e-3)


def test_weight_decay_is_decoupled(arch):
    learn = make_quick_learner(arch, make_df(4, 1))
    unused = learn.model.encoder.embeddings.position_embeddings.weight[100:]
    before = unused.detach().clone()
    learn.fit(1, 0.1)
    torch.testing.assert_close(unused.detach(), before * (1 - 0.1 * 0.01), atol=1e-8, rtol=0)


@pytest.mark.parametrize("options", [{}, {"lr_mult": 10, "freeze_epochs": 0}])
def test_fine_tune_needs_no_rate(arch, options):
    learn = make_quick_learner(arch, make_df(32, 10), dropout=True, metrics=accuracy)
    learn.fine_tune(8, **options)
    assert learn.validate()[1] == 1 and all(parameter.requires_grad for parameter in learn.model.parameters())


@pytest.mark.parametrize("chunk_pool, n_epochs", [("mean", 0), ("lstm", 1)])
def test_the_head_settles_on_one_pass_of_the_encoder(arch, chunk_pool, n_epochs):
    learn, epochs = make_quick_learner(arch, dropout=True, chunk_pool=chunk_pool), []
    before, calls = weights(learn.model.encoder), record_encoder_calls(learn.model)
    learn.fine_tune(0, cbs=Callback(after_epoch=lambda callback: epochs.append(callback.epoch)))
    n_encoded = sum(len(ids) for ids, _, with_graph in calls if chunk_pool == "mean" or not with_graph)
    assert len(epochs) == n_epochs and 0 < n_encoded <= learn.predict_df(make_df()).n_chunks.sum() + 32
    assert torch.equal(weights(learn.model.encoder), before) and learn.model.vector_cache is None


def test_trackers_and_accumulation_sit_the_settling_out(arch):
    plain, learn = make_quick_learner(arch), make_quick_learner(arch, cbs=GradientAccumulation(64))
    plain.fine_tune(0)
    learn.fine_tune(0, cbs=SaveModelCallback(every_epoch=True))
    assert torch.equal(weights(learn.model), weights(plain.model))
    assert hasattr(learn, "gradient_accumulation") and not Path("models").exists()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "pool, epochs, base_lr, share, head_scale, head_factor",
    [
        ("mean", 5, None, 0.2, 1, 30),
        ("mean", 5, 1e-3, 1, 0.2, 30),
        ("mean", 20, None, 0.6, 1 / 3, 30),
        ("max", 20, None, 0.6, 1, 1),
    ],
)
def test_how_the_second_phase_starts(arch, pool, epochs, base_lr, share, head_scale, head_factor):
    settled, learn, steps = make_quick_learner(arch, pool=pool), make_quick_learner(arch, pool=pool, lr=1e-3), []
    set_seed(0)
    settled.fine_tune(0, base_lr)

    def note(self):
        if not self.opt.frozen_idx:
            steps.append((self.opt.hypers[0]["lr"], self.opt.hypers[-1]["lr"], weights(learn.model.head)))

    set_seed(0)
    learn.fine_tune(epochs, base_lr, cbs=Callback(before_step=note))
    encoder_rates, head_rates, heads = zip(*steps, strict=True)
    assert (max(encoder_rates), max(head_rates)) == pytest.approx((share / 1000, share * head_factor / 1000), rel=0.01)
    torch.testing.assert_close(heads[0], head_scale * weights(settled.model.head))
    assert learn.faster_head.factor == settled.faster_head.factor


def test_a_settled_regression_keeps_its_scale(arch):
    learn = make_quick_learner(arch, make_df().assign(label=[1.0, 5.0] * 9), {"y_block": RegressionBlock})
    learn.fine_tune(1, 0.0)
    assert learn.validate()[0] < 0.5


def test_the_heads_own_rate_never_reaches_the_encoder(arch):
    learn = make_quick_learner(arch, splitter=lambda model: [list(model.parameters())])
    learn.fine_tune(0)
    assert learn.n_epoch == 1 and max(learn.recorder.lrs) <= learn.lr


def test_the_soft_maximum_starts_undecided_and_its_decay_stays_in_the_first_phase(arch):
    learn = make_quick_learner(
        arch, make_df(4, 2).assign(text=[words(700, i) for i in range(6)], label=["a;b", "b"] * 3), {"label_delim": ";"}
    )
    assert 0.3 < learn.predict_df(words(700)).p_a.item() < 0.7
    learn.fine_tune(0)
    assert [hypers["wd"] for hypers in learn.opt.hypers] == [0.01] * 4


def test_the_default_head_follows_the_target(arch):
    several = make_quick_learner(arch, make_df().assign(label=["a;b", "b"] * 9), {"label_delim": ";"})
    assert [type(learn.model.head).__name__ for learn in (make_quick_learner(arch), several)] == [
        "MeanHead",
        "LabelMatchHead",
    ]


def test_fine_tune_takes_a_slice_or_lr_mult(arch):
    with pytest.raises(ValueError, match="lr_mult spreads a single rate"):
        make_quick_learner(arch).fine_tune(1, slice(1e-4, 1e-3), lr_mult=10)


def test_save_and_load(arch):
    learn, other = make_quick_learner(arch), make_quick_learner(arch)
    learn.fit(1)
    assert learn.save("first") == Path("models/first.pth")
    other.load("first")
    assert torch.equal(weights(other.model), weights(learn.model))
    assert [state["step"] for state in other.opt.state_dict()["state"]] == [3] * len(list(learn.model.parameters()))
    buffer = learn.save(io.BytesIO())
    buffer.seek(0)
    assert torch.equal(weights(make_quick_learner(arch).load(buffer).model), weights(learn.model))


def test_an_export_holds_no_text_and_grows_only_by_its_validation_record(arch):
    sizes = []
    for n in (8, 600):
        df = make_df(n, n, longest=5)
        learn = make_quick_learner(
            arch, df.assign(text=df.text + f" {words(9)} confidential"), {"bs": 8}, metrics=F1Score(), cbs=CSVLogger()
        )
        learn.fit_one_cycle(1)
        learn.export()
        assert len(learn.dls.train_ds) == n and learn.opt is not None
        with zipfile.ZipFile("export.pkl") as archive:
            assert not any(b"confidential" in archive.read(name) for name in archive.namelist())
        sizes.append(Path("export.pkl").stat().st_size)
    assert sizes[1] - sizes[0] < 600 * 64


def test_a_failed_export_loses_nothing(arch):
    learn = make_quick_learner(arch)
    learn.export()
    earlier = Path("export.pkl").read_bytes()
    learn.unpicklable = (i for i in range(3))
    with pytest.raises(TypeError, match="pickle"):
        learn.export()
    assert Path("export.pkl").read_bytes() == earlier and [path.name for path in Path().iterdir()] == ["export.pkl"]
    learn.fit(1)
    assert len(learn.recorder.losses) == 3


def test_export_after_asking_for_hidden_states(arch):
    learn = make_quick_learner(arch)
    learn.model.encoder(torch.tensor([[2, 3]]), output_hidden_states=True)
    learn.export()
    assert torch.equal(load_learner("export.pkl").predict("red")[2], learn.predict("red")[2])


@pytest.mark.slow
def test_an_export_opens_in_a_fresh_process_without_its_encoder_folder(tmp_path):
    folder = tmp_path / "encoder"
    learn = make_quick_learner(save_small_encoder(folder, "bert")).to_fp16()
    learn.export(tmp_path / "model.pkl")
    folder.rename(elsewhere := tmp_path / "elsewhere")
    code = "import sys; from fastai.learner import load_learner; learn = load_learner(sys.argv[1])\n"
    code += "print(learn.predict_df('red [SEP] w1').p_red[0])"
    run = subprocess.run([sys.executable, "-c", code, tmp_path / "model.pkl"], cwd=elsewhere, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert float(run.stdout) == pytest.approx(learn.predict_df("red [SEP] w1").p_red[0], abs=1e-6)


def test_a_callback_that_only_looks_on_may_predict_during_a_fit(arch):
    class Sampling(Callback):
        def after_validate(self):
            answers.append(self.learn.predict("red")[0])

    learn, answers = make_quick_learner(arch, cbs=Sampling()), []
    learn.fit_one_cycle(2)
    assert len(answers) == len(learn.recorder.values) == 2
