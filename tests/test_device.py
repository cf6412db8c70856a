"""The core on a device that is not the CPU: `pytest --device standin`, or `--device cuda` on a GPU."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
import standin
import torch
from helpers import (
    FAMILIES,
    CpuMixedPrecision,
    flat,
    gradient,
    make_df,
    make_learner,
    one_pass_scores,
    record_encoder_calls,
    relative_error,
    save_small_encoder,
    words,
)
from torch.nn import functional as F

from longdoc_fastai import (
    SGD,
    Callback,
    GradientAccumulation,
    MicroF1,
    ProgressCallback,
    RegressionBlock,
    ResumeCallback,
    load_learner,
    load_longdoc,
)
from longdoc_fastai.jobs.checking import SMALL, NotRun, SelfTest, save_random_bert
from longdoc_fastai.model.devices import MB
from longdoc_fastai.model.heads import CHUNK_POOLS, HEADS

TEXTS = [words(90), "red w1", "."]
TARGETS = {
    "single": ({}, {}),
    "multi": ({"label": ["b;a", "a", "c;b"] * 6}, {"label_delim": ";"}),
    "flags": ({"b": [0, 1] * 9, "a": [1, 1, 0] * 6}, {"label_col": ["b", "a"]}),
    "numbers": ({"x": [0.5, 2] * 9, "y": [1, 2, 3] * 6}, {"label_col": ["x", "y"], "y_block": RegressionBlock}),
    "questions": (
        {"law": ["a", None, "no"] * 6, "marks": [{"label": (0, 3)}, None] * 9},
        {"label_col": ["label", "law"], "absent": "no", "evidence_col": "marks"},
    ),
}


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("device")
    if name == standin.NAME:
        standin.install()
    return torch.device(name, 0)


@pytest.fixture
def card(device):
    """The stand-in's own module, which counts launches and waits, and has a size that can be set."""
    if device.type != standin.NAME:
        pytest.skip("only the stand-in device counts")
    capacity = standin.module.capacity
    yield standin.module
    standin.module.capacity = capacity


@pytest.fixture
def moving_in_place(device):
    """A parameter that moves to CUDA stays the same object, on which an optimizer relies. The stand-in needs this."""
    torch.__future__.set_swap_module_params_on_conversion(device.type == standin.NAME)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def learner_on(device, arch, kind="single", df=None, data=None, moves=True, **options):
    columns, target = TARGETS[kind]
    df = make_df(longest=40).assign(**columns).drop_duplicates("text") if df is None else df
    learn = make_learner(arch, df, target | {"device": torch.device(device)} | (data or {}), **options)
    if moves:  # a user leaves that to the first fit, which has made its optimizer by then
        learn.model.to(device)
    return learn


def weights(learn):
    return flat(learn.model.parameters()).cpu()


def test_the_device_refuses_a_tensor_that_was_left_behind(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)


def assert_gradient_of_the_cpu(device, arch, **options):
    learn, reference = (learner_on(place, arch, **options) for place in (device, "cpu"))
    x, y = reference.dls.valid.one_batch()
    expected = gradient(reference.model, F.cross_entropy(one_pass_scores(reference.model, x), y))
    x, y = learn.dls.valid.one_batch()
    assert x.device == y.device == device
    for learn.token_budget in (32, 10_000):
        assert relative_error(gradient(learn.model, F.cross_entropy(learn.model(x), y)).cpu(), expected) < 1e-4


@pytest.mark.parametrize("option, name", [*(("pool", p) for p in HEADS), *(("chunk_pool", p) for p in CHUNK_POOLS)])
def test_every_head_has_the_gradient_of_plain_pytorch_on_the_cpu(device, arch, option, name):
    assert_gradient_of_the_cpu(device, arch, **{option: name})


@pytest.mark.parametrize("family", FAMILIES)
def test_so_has_every_family(device, small_encoder, family):
    if family == "t5" and device.type not in ("cuda", "mps"):
        pytest.skip("cannot apply: PyTorch unties shared weights on their way to the stand-in, and not to a GPU")
    assert_gradient_of_the_cpu(device, small_encoder(family), checkpoint_layers=family == "roberta")


@pytest.mark.parametrize(
    "name", ["exact gradients", "dropout replays", "fp16", "bf16", "out of memory", "checksums", "a whole job"]
)
def test_the_self_test(device, name, request):
    if name == "a whole job":
        request.getfixturevalue("moving_in_place")
    try:
        said = SelfTest(save_random_bert(Path("bert"), **SMALL), device).checks()[name]()
        assert "off by" in said or said.startswith("equal")
    except NotRun as reason:
        pytest.skip(str(reason))


def test_a_replay_that_forgets_the_devices_random_state_fails_the_self_test(device, monkeypatch):
    monkeypatch.setattr(
        "longdoc_fastai.model.two_passes.set_random_state", lambda _, state: torch.set_rng_state(state[0])
    )
    with pytest.raises(ValueError, match="off by"):
        SelfTest(save_random_bert(Path("bert"), **SMALL), device).checks()["dropout replays"]()


def test_a_batch_that_was_changed_on_the_device_is_read_as_it_is_now(device, arch):
    learn = learner_on(device, arch)
    for change in (lambda x: x, lambda x: x.data, lambda x: x.as_subclass(torch.Tensor)):
        x = learn.dls.valid.one_batch()[0]
        before = learn.model(x)
        change(x)[:, 1:] = -1
        torch.testing.assert_close(learn.model(x), learn.model(x[:, :1]))
        assert not torch.allclose(learn.model(x), before)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "kind, pool", [*((kind, None) for kind in TARGETS), ("single", "transformer"), ("multi", "lstm")]
)
def test_the_whole_job_gives_the_answers_of_the_cpu(device, arch, kind, pool, monkeypatch, request):
    if not (moves := pool == "lstm"):  # whose weights the stand-in cannot move in place
        request.getfixturevalue("moving_in_place")
    monkeypatch.setattr("longdoc_fastai.learner.phases.warm_up_epochs", lambda *_: 2)
    learn, reference = (
        learner_on(place, arch, kind, moves=moves, pool=pool, opt_func=SGD) for place in (device, "cpu")
    )
    for one in (learn, reference):
        one.fine_tune(1)
    table = learn.predict_df(TEXTS)
    numbers = [one.predict(TEXTS[0])[2] for one in (learn, reference)]
    torch.testing.assert_close(*numbers, atol=1e-4, rtol=0)
    pd.testing.assert_frame_equal(*(one.explain(TEXTS[0]).chunks.sort_index() for one in (learn, reference)), atol=1e-3)
    pd.testing.assert_frame_equal(*(one.length_report().by_reading for one in (learn, reference)), atol=1e-3)
    learn.show_results()
    learn.save_pretrained("model")
    learn.export()
    learn.save("weights")
    loaded = [load_longdoc("model", device=place) for place in (device, "cpu")] + [load_learner("export.pkl")]
    for other in loaded:
        torch.testing.assert_close(other.predict(TEXTS[0])[2], numbers[0], atol=1e-5, rtol=0)
        assert other.predict_df(TEXTS).columns.equals(table.columns)
    fresh = learner_on(device, arch, kind, pool=pool, opt_func=SGD).load("weights")
    assert torch.equal(weights(fresh), weights(learn))
    fresh.fit(1)


def test_a_threshold_for_each_label(device, arch):
    learn = learner_on(device, arch, "flags", metrics=MicroF1())
    learn.threshold, decoded = torch.tensor([0.0, 1.0], device=device), []
    learn.fit(1, cbs=Callback(after_pred=lambda self: decoded.append(self.loss_func.decodes(self.pred.sigmoid()))))
    assert {tuple(row) for batch in decoded for row in batch.tolist()} == {(True, False)}
    assert learn.predict("red")[0] == learn.predict_df("red").prediction[0] == ["b"]
    assert learn.length_report().by_reading.micro_f1["all"] == pytest.approx(learn.validate()[1])


def test_adam_equals_pytorchs_on_the_cpu(device, arch):
    learn = learner_on(device, arch, data={"shuffle": False}, head_lr_mult=1, max_grad_norm=None, wd_bn_bias=True)
    reference = learner_on("cpu", arch, data={"shuffle": False})
    learn.fit(1, 1e-3, wd=0.1)
    optimizer = torch.optim.AdamW(reference.model.parameters(), 1e-3, (0.9, 0.99), 1e-6, 0.1)
    for x, y in reference.dls.train:
        F.cross_entropy(one_pass_scores(reference.model, x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(learn), weights(reference), atol=2e-5, rtol=0)


def test_a_stopped_run_with_dropout_and_a_loss_scale_resumes(device, arch):
    def run(*callbacks):
        learn = learner_on(device, arch, dropout=True, backprop_frac=0.5)
        learn.fit_one_cycle(2, 1e-3, cbs=[CpuMixedPrecision(init_scale=64.0), GradientAccumulation(8), *callbacks])
        return weights(learn)

    def stop(self):
        if self.train_iter == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(ResumeCallback(every_batches=3), Callback(before_batch=stop))
    torch.testing.assert_close(run(ResumeCallback()), run(), atol=1e-6, rtol=0)


def test_plan_changes_no_random_state(device, arch):
    learn = learner_on(device, arch, dropout=True)
    before = torch.get_device_module(device).get_rng_state(device)
    assert learn.plan().epoch_seconds > 0 and torch.equal(torch.get_device_module(device).get_rng_state(device), before)


def logs_of_steps(card, learn, *callbacks):
    """What the device did from the end of each training step to the end of the next, loading included."""
    marks = []

    class Mark(Callback):
        order, run_valid = 200, False

        def after_batch(self):
            marks.append(list(log.waits))
            log.waits.clear()

    with card.logging() as log:
        learn.add_cb(ProgressCallback()).fit(1, cbs=[Mark(), *callbacks])
    return marks[1:]


@pytest.mark.parametrize(
    "family, options",
    [("bert", {"pool": pool}) for pool in HEADS]
    + [("bert", {"backprop_frac": 0.5, "chunk_pool": "lstm"}), ("bert", {"checkpoint_layers": True})]
    + [(family, {}) for family in ("distilbert", "roberta", "albert", "modernbert")],
)
def test_a_step_waits_once_however_long_the_documents(device, card, small_encoder, family, options):
    df = make_df(4, 0).assign(text=[words(n) for n in (5, 20, 100, 31)])
    learn = learner_on(device, small_encoder(family), df=df, data={"bs": 2, "shuffle": False}, dropout=True, **options)
    n_waits = 1 + ("backprop_frac" in options)  # the recorder's, for the loss; and the draw's, for the gradients' sizes
    assert logs_of_steps(card, learn) == [["a copy to the host"] * n_waits]


def test_a_loss_scale_adds_two_waits(device, card, arch):
    learn = learner_on(device, arch, dropout=True)
    assert list(map(len, logs_of_steps(card, learn, CpuMixedPrecision(init_scale=8.0)))) == [3, 3]


def test_the_optimizers_launches_do_not_grow_with_the_tensors(device, card):
    def launches(n_layers):
        arch = save_small_encoder(Path(str(n_layers)), "bert", num_hidden_layers=n_layers)
        learn, counts = learner_on(device, arch), []
        start = Callback(after_backward=lambda _: log.launches.clear())
        with card.logging() as log:  # clipping, the step, and dropping the gradients
            learn.fit(1, cbs=[start, Callback(after_batch=lambda self: counts.append(len(log.launches)))])
        return counts[1:3]

    assert launches(1) == launches(6) and 0 < max(launches(1)) <= 25


def test_the_automatic_budget_fills_the_card_and_a_batch_that_fits_is_encoded_once(device, card):
    card.capacity = card.used + 900 * MB
    arch = save_small_encoder(Path("wide"), "bert", intermediate_size=1024)
    df = make_df(2, 0).assign(text=[words(20_000), words(60_000)])
    data = {"bs": 1, "chunk_len": 128, "shuffle": False, "device": device}
    learn = make_learner(arch, df, data, token_budget="auto")
    budget, calls, n_chunks = learn.token_budget, record_encoder_calls(learn.model), []
    card.reset_peak_memory_stats()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Out of memory")
        learn.fit(1, cbs=Callback(after_step=lambda _: n_chunks.append(sum(len(ids) for ids, _, _ in calls))))
    assert n_chunks[0] == 160, "its 159 chunks, padded to one of the few shapes that a GPU sees"
    assert learn.token_budget == budget and card.peak > 0.6 * card.capacity


def test_the_length_report_of_a_model_that_was_never_fitted_here(device, arch):
    reports = [
        learner_on(where, arch, loss_func=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))).length_report()
        for where in (device, "cpu")
    ]
    pd.testing.assert_frame_equal(*(report.by_length for report in reports), atol=1e-4)
