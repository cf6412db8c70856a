"""Our learner on several real ranks, against one process at the same global batch."""

import os
import signal
from pathlib import Path

import accelerate
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from fastai.data.transforms import RandomSplitter
from helpers import (
    CpuMixedPrecision,
    make_df,
    make_dls,
    make_learner,
    no_dropout,
    quiet,
    record_encoder_calls,
    weights,
    words,
)
from packaging.version import Version
from processes import assert_same_as_one_process, run_ranks, start_ranks, world_size
from torch.nn import functional as F

from longdoc_fastai import (
    SGD,
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelFitException,
    CancelStepException,
    ClassificationInterpretation,
    CrossEntropyLossFlat,
    CSVLogger,
    EarlyStoppingCallback,
    EqualizeBatches,
    F1Score,
    GradientAccumulation,
    ProgressCallback,
    RegressionBlock,
    RocAucBinary,
    SaveModelCallback,
    accuracy,
    load_learner,
    longdoc_learner,
    rank_distrib,
    set_seed,
)
from longdoc_fastai.model.heads import HEADS

CLASS_WEIGHTS = torch.tensor([1.0, 4.0])


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def train(world, arch, n_train, n_valid, global_bs, options):
    data, split_docs = dict(options.get("data", {})), options.get("split_docs", False)
    data["bs"] = global_bs if split_docs else global_bs // world
    df = make_df(n_train, n_valid, options.get("longest", 70))
    df = df.assign(tags=(["a;b", "", "b"] * len(df))[: len(df)], number=np.sin(np.arange(len(df))))
    learner = {"lr": 3e-4} | options.get("learner", {})
    if "label_col" not in data:
        ranking = [RocAucBinary()] if n_valid > 1 else []
        learner |= {"metrics": [accuracy, F1Score(), *ranking], "loss_func": CrossEntropyLossFlat(weight=CLASS_WEIGHTS)}
    learn = make_learner(arch, df, data, **learner)
    before = weights(learn.model)
    with learn.distrib_ctx(split_docs=split_docs):
        assert world_size() == world
        accumulate = GradientAccumulation(options["n_acc"]) if "n_acc" in options else None
        learn.fit_one_cycle(options.get("epochs", 3), cbs=accumulate)
        history = {"losses": list(map(plain, learn.recorder.losses)), "lrs": learn.recorder.lrs}
        history["values"] = [list(row) for row in learn.recorder.values]
        predictions = [list(map(plain, learn.get_preds(i, with_input=True, with_loss=True))) for i in (0, 1)]
        unlabelled = learn.get_preds(dl=learn.dls.test_dl(df.text[:5]))[0]
    assert (weights(learn.model) - before).abs().max() > 1e-3
    return history | {"weights": weights(learn.model), "predictions": predictions, "unlabelled": plain(unlabelled)}


@pytest.mark.parametrize(
    "world, n_train, n_valid, split_docs",
    [(3, 2, 1, False), (3, 2, 1, True), (2, 7, 7, False), (2, 7, 7, True), (3, 19, 2, False), (2, 19, 2, True)],
)
def test_same_answer(arch, world, n_train, n_valid, split_docs):
    assert_same_as_one_process(world, train, arch, n_train, n_valid, world * 2, {"split_docs": split_docs})


@pytest.mark.parametrize("world, split_docs", [(2, False), (3, False), (2, True)])
@pytest.mark.slow
def test_1210_items(arch, world, split_docs):
    options = {"longest": 20, "epochs": 2, "learner": {"token_budget": 2048}, "split_docs": split_docs}
    assert_same_as_one_process(world, train, arch, 1210, 1210, 200 * world, options)


CASES = {
    "accumulation": {"n_acc": 7},
    "accumulation, split": {"n_acc": 7, "split_docs": True},
    "drop_last": {"data": {"drop_last": True}},
    "workers": {"data": {"num_workers": 2}},
    "random chunks": {"data": {"max_chunks": 2, "keep": "random"}},
    "multi-label": {"data": {"label_col": "tags", "label_delim": ";"}},
    "regression": {"data": {"label_col": "number", "y_block": RegressionBlock}},
    "chunk lstm": {"learner": {"chunk_pool": "lstm"}},
    # Adam would hide a gradient that is off by a factor, and so would clipping.
    "sgd": {"learner": {"opt_func": SGD, "max_grad_norm": None, "lr": 0.01}},
    "sgd, split": {"learner": {"opt_func": SGD, "max_grad_norm": None, "lr": 0.01}, "split_docs": True},
} | {pool: {"learner": {"pool": pool, "opt_func": SGD, "lr": 0.01}} for pool in HEADS}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:max_chunks")
@pytest.mark.parametrize("case", CASES)
def test_options_on_two_ranks(arch, case):
    assert_same_as_one_process(2, train, arch, 13, 5, 4, CASES[case])


def test_a_rank_with_no_chunk(arch):
    options = {"split_docs": True, "longest": 20, "learner": {"opt_func": SGD, "lr": 0.01}}
    assert_same_as_one_process(3, train, arch, 5, 2, 1, options)


def one_step(arch):
    learn = make_learner(arch, make_df(7, 1), {"bs": 3}, opt_func=SGD, max_grad_norm=None, head_lr_mult=1)
    with learn.distrib_ctx():
        assert world_size() == 3
        learn.fit(1, 0.5)
    return weights(learn.model)


def test_a_step_with_filler_equals_plain_pytorch(arch):
    learn = make_learner(arch, make_df(7, 1), {"bs": 7}, token_budget=10_000)
    x, y = learn.dls.one_batch()
    F.cross_entropy(learn.model(x), plain(y)).backward()
    torch.optim.SGD(learn.model.parameters(), 0.5).step()
    for found in run_ranks(3, one_step, arch):
        torch.testing.assert_close(found, weights(learn.model), atol=1e-5, rtol=0)


def work_done(arch, chunks, bs, split_docs):
    df = make_df(len(chunks), 0).assign(text=[words(14 * n, seed) for seed, n in enumerate(chunks)])
    learn = make_learner(arch, df, {"bs": bs, "shuffle": False}, token_budget=10_000)
    assert any(isinstance(transform, EqualizeBatches) for transform in learn.dls.train.after_batch.fs)
    calls, sizes = record_encoder_calls(learn.model), []
    with learn.distrib_ctx(split_docs=split_docs):
        assert world_size() == 2
        learn.fit(1, cbs=Callback(before_batch=lambda self: sizes.append(len(self.x))))
    return sizes, sum(len(ids) for ids, _, _ in calls)


def test_batches_are_equal_and_balanced_and_filler_is_free(arch):
    # Dealt blindly, the first batch would give 18 and 2 chunks. In the second, rank 1 has only a stand-in.
    assert run_ranks(2, work_done, arch, [9, 1, 9, 1, 5], 2, False) == [([2, 1], 15), ([2, 1], 10)]


def test_split_docs_shares_the_chunks_of_a_document(arch):
    assert run_ranks(2, work_done, arch, [40, 2], 1, True) == [([1, 1], 21), ([1, 1], 21)]


def settle(world, arch):
    learn = make_learner(arch, make_df(100, 4, longest=9), {"bs": 2 // world}, token_budget=1024, words=False)
    with learn.distrib_ctx():
        learn.fine_tune(0)
    return {"weights": weights(learn.model)}


@pytest.mark.slow
def test_the_head_settles_for_as_many_global_batches(arch):
    assert_same_as_one_process(2, settle, arch)


def course(world, arch):
    os.chdir(Path(str(world)).resolve())
    df = make_df(11, 5)
    df.loc[df.is_valid, "label"] = df.label.map({"red": "green", "green": "red"})  # validation must get worse
    learn = make_learner(arch, df, {"bs": 4 // world}).to_fp16().add_cb(ProgressCallback())
    with learn.distrib_ctx():
        assert world_size() == world
        learn.lr_find(end_lr=1e-3, num_it=20, show_plot=False)
        results = {"lr_find": list(map(plain, learn.recorder.losses))}
        learn.fine_tune(1)
        learn.freeze_to(-2)
        learn.fit(1, cbs=Callback(after_step=lambda self: self.learn.unfreeze()))
        learn.fit(20, 5e-4, cbs=[EarlyStoppingCallback(patience=2), SaveModelCallback(), CSVLogger(append=True)])
        results["epochs"] = len(learn.recorder.values)
        learn.show_results()
        learn.summary()
        interpretation = ClassificationInterpretation.from_learner(learn)
        interpretation.plot_top_losses(5)
        results["confusion"], results["tta"] = interpretation.confusion_matrix(), plain(learn.tta(n=2)[0])
        results["shuffled"] = list(map(plain, learn.get_preds(dl=learn.dls.train)))
        if rank_distrib() == 0:
            learn.predict("red"), learn.predict_df("red")
        learn.export()
        exported = load_learner("export.pkl")
        results["exported"] = plain(exported.predict("red")[2])
    assert len(Path("history.csv").read_text().splitlines()) == 1 + results["epochs"] < 20
    assert sorted(path.name for path in Path("models").iterdir()) == ["model.pth"]
    assert "share_work" not in [callback.name for callback in exported.cbs]
    os.chdir("..")
    return results | {"weights": weights(learn.model)}


@pytest.mark.slow
def test_the_course_workflow(arch):
    for world in "12":
        Path(world).mkdir()
    assert len(assert_same_as_one_process(2, course, arch)["lr_find"]) == 20


def after_the_context(arch, fail):
    learn = make_learner(arch, dropout=True)
    model, callbacks, loaders = learn.model, list(learn.cbs), list(learn.dls.loaders)

    def stop(_, __, ___):
        raise ZeroDivisionError("in the middle of a forward pass")

    try:
        with learn.distrib_ctx(), learn.model.head.register_forward_hook(stop if fail else lambda *_: None):
            assert world_size() == 2
            learn.fit(1)
    except ZeroDivisionError:
        assert fail
    assert learn.model is model and list(learn.cbs) == callbacks and learn.dls.loaders == loaders
    if rank_distrib() == 0:
        learn.fit(1)
        assert len(learn.recorder.losses) == 3 and len(learn.get_preds()[0]) == 6
        learn.save("alone")
        learn.load("alone").export()
        load_learner("export.pkl").predict("red")
    with learn.distrib_ctx():  # by now the ranks have other weights and optimizer states
        assert world_size() == 2
        learn.fit(1)
    learn.export("everyone.pkl")
    return weights(load_learner("everyone.pkl").model), weights(learn.model)


@pytest.mark.parametrize("fail", [False, True])
def test_after_the_context_the_learner_is_alone(arch, fail):
    (exported, first), (_, second) = run_ranks(2, after_the_context, arch, fail)
    assert torch.equal(first, second) and torch.equal(first, exported)


def in_a_group_of_the_scripts_own(arch):
    torch.distributed.init_process_group("gloo")
    learn = make_learner(arch)
    with learn.distrib_ctx():
        learn.fit(1)
    if rank_distrib() == 0:
        learn.save("alone")
        learn.load("alone").fit(1)
    torch.distributed.barrier()
    return world_size()


def test_a_group_that_the_script_started_is_left_alone(arch):
    assert run_ranks(2, in_a_group_of_the_scripts_own, arch) == [2, 2]


def with_other_uses_of_accelerate(arch):
    is_recent = Version(accelerate.__version__) >= Version("1.15")  # on a CPU it takes no notice of the launcher
    assert Accelerator().num_processes == 1 or not is_recent
    head = DropoutHead(32, 2)
    head.unused = torch.nn.Linear(1, 1)
    learn = make_learner(arch, pool=head)
    with learn.distrib_ctx():
        learn.fit(1)
    Accelerator(cpu=True).wait_for_everyone()
    return world_size(), weights(learn.model).tolist()


def test_accelerate_before_and_after_the_context_and_a_head_with_an_unused_part(arch):
    first, second = run_ranks(2, with_other_uses_of_accelerate, arch)
    assert first == second and first[0] == 2


def test_a_world_of_one_is_one_process(arch):
    [found] = run_ranks(1, train, 1, arch, 7, 2, 4, {})
    torch.testing.assert_close(found, train(1, arch, 7, 2, 4, {}))


def unseeded(arch):
    set_seed(rank_distrib())
    dls = make_dls(arch, make_df(30, 0), valid_col=None, splitter=RandomSplitter(0.3))
    own = dls.valid_ds.items.index.tolist()
    learn = quiet(longdoc_learner(dls, config=no_dropout(arch)))
    with learn.distrib_ctx():
        assert world_size() == 2
        learn.fit(1)
        predictions = learn.get_preds()[0]
    torch.testing.assert_close(predictions, learn.get_preds()[0])
    return own, dls.train_ds.items.index.tolist(), dls.valid_ds.items.index.tolist(), weights(learn.model).tolist()


def test_an_unseeded_split_becomes_rank_0s(arch):
    first, second = run_ranks(2, unseeded, arch)
    assert first[0] != second[0] and first[1:] == second[1:] and first[2] == first[0]


class DropoutHead(torch.nn.Linear):
    def forward(self, vectors, mask):
        return super().forward(F.dropout(vectors[:, 0], 0.5, self.training))


def dropout_masks(arch, split_docs):
    df = make_df(2, 0).assign(text=[words(28), words(28, 1)])
    set_seed(0)
    learn = make_learner(arch, df, {"bs": 1}, dropout=True, pool=DropoutHead(32, 2))
    masks = []
    learn.model.encoder.embeddings.dropout.register_forward_hook(lambda _, __, out: masks.append(out == 0))
    with learn.distrib_ctx(split_docs=split_docs):
        assert world_size() == 2
        learn.fit(2)
    return masks[0].tolist(), list(map(float, learn.recorder.losses))


@pytest.mark.parametrize("split_docs", [False, True])
def test_ranks_draw_their_own_dropout_masks_and_have_one_loss(arch, split_docs):
    (first_mask, first_losses), (second_mask, second_losses) = run_ranks(2, dropout_masks, arch, split_docs)
    assert first_mask != second_mask and first_losses == second_losses


def overflow_on_rank_1(arch):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"  # as a launcher's configuration may; it must not count
    learn, moved, dtypes = make_learner(arch, data={"bs": 2}), [], set()

    def blow_up(_, __, out):
        dtypes.add(out.dtype)
        if out.requires_grad and learn.iter == 1 and rank_distrib() == 1:
            out.register_hook(lambda gradient: gradient * 1e30)

    learn.model.encoder.encoder.layer[0].intermediate.dense.register_forward_hook(blow_up)
    note = Callback(after_step=lambda self: moved.append(weights(self.model)))
    with learn.distrib_ctx():
        assert world_size() == 2
        learn.fit(1, cbs=[CpuMixedPrecision(init_scale=8.0), note])
    assert dtypes == {torch.float16}
    return torch.stack(moved)


def test_an_overflow_on_one_rank_skips_the_step_on_all(arch):
    first, second = run_ranks(2, overflow_on_rank_1, arch)
    assert torch.equal(first, second) and first.isfinite().all()
    assert torch.equal(first[1], first[0]) and not torch.equal(first[2], first[1])


CANCELS = {
    "step": ("before_step", CancelStepException),
    "loss": ("after_loss", CancelBatchException),
    "batch": ("before_batch", CancelBatchException),
    "backward": ("before_backward", CancelBackwardException),
}


def goes_wrong(arch, fault):
    odd, df = rank_distrib() == 1, make_df()
    if odd and fault == "text":
        df.loc[3, "text"] += " w1"
    df = df[1:] if odd and fault == "rows" else df.assign(other=df.text + " w1")
    changes = {"bs": {"bs": 3}, "chunk_len": {"chunk_len": 20}, "text_col": {"text_col": "other"}}
    learn = make_learner(arch, df, {"bs": 2} | (changes.get(fault, {}) if odd else {}))
    if odd and fault in CANCELS:
        event, exception = CANCELS[fault]

        def cancel(self):
            if self.iter == 1:
                raise exception

        learn.add_cb(type("Cancel", (Callback,), {"order": 50, event: cancel}))

    def trouble(self):
        if odd and self.iter == 1 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if odd and self.iter == 1 and fault in ("raise", "stop"):
            raise ValueError("the first cause") if fault == "raise" else CancelFitException

    with learn.distrib_ctx():
        assert world_size() == 2
        learn.fit(2, cbs=Callback(after_step=trouble))
        if odd:
            learn.get_preds()


@pytest.mark.parametrize(
    "fault, message",
    [
        ("raise", "the first cause"),
        ("kill", ""),
        ("stop", "out of step"),
        ("a call on one rank", "out of step: rank 0 came to leave `distrib_ctx`"),
        ("text", "differ in their items, so they were given different data"),
        ("rows", "differ in their number of items (12 and 11), so they were given different data"),
        ("chunk_len", "differ in their chunk_len (16 and 20), so they were given different data"),
        ("text_col", "differ in their texts, so they were given different data"),
        ("step", "weights of rank 1 have drifted"),
        ("loss", "out of step"),
        ("batch", "out of step"),
        ("backward", "out of step"),
        ("bs", "differ in their batch size (2 and 3), so they were given different data"),
    ],
)
def test_trouble_on_one_rank_ends_them_all(arch, fault, message):
    first, second = start_ranks(2, goes_wrong, arch, fault)
    assert first.exit_code == 1 and second.exit_code == (-signal.SIGKILL if fault == "kill" else 1)
    assert message in second.output and "AssertionError" not in first.output + second.output
    if fault in ("raise", "kill"):
        assert "Rank 0 failed" not in first.output and "only because another rank has ended" in first.output
