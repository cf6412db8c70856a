"""The two passes against plain PyTorch."""

from itertools import cycle

import pytest
import torch
from helpers import (
    TINY_BERT,
    CpuMixedPrecision,
    flat,
    gradient,
    make_df,
    make_learner,
    one_pass_scores,
    record_encoder_calls,
    relative_error,
    weights,
    words,
)
from torch.nn import functional as F

from longdoc_fastai import Callback, CancelBatchException
from longdoc_fastai.model.heads import CHUNK_POOLS, HEADS


def first_batch(learn):
    x, y = learn.dls.valid.one_batch()
    return x, y.as_subclass(torch.Tensor)


@pytest.mark.parametrize("pool, chunk_pool", list(zip(HEADS, cycle(CHUNK_POOLS))))
def test_two_passes_equal_one(arch, pool, chunk_pool):
    learn = make_learner(arch, pool=pool, chunk_pool=chunk_pool)
    model, (x, y) = learn.model, first_batch(learn)
    for frozen in (0, 2, -1):
        learn.freeze_to(frozen)
        expected = gradient(model, F.cross_entropy(one_pass_scores(model, x), y))
        for learn.token_budget in (16, 50, 10_000):
            assert relative_error(gradient(model, F.cross_entropy(model(x), y)), expected) < 1e-4


def test_the_simple_pools_are_what_their_names_say(arch):
    for chunk_pool, of_tokens in {"cls": lambda s: s[0], "mean": lambda s: s.mean(0)}.items():
        for pool, of_chunks in {"max": lambda v: v.max(0).values, "mean": lambda v: v.mean(0)}.items():
            learn = make_learner(arch, pool=pool, chunk_pool=chunk_pool)
            model, (x, _) = learn.model, first_batch(learn)
            rows = [row[row >= 0].long() for row in x[0].as_subclass(torch.Tensor) if row[0] >= 0]
            vectors = torch.stack([of_tokens(model.encoder(row[None])[0][0]) for row in rows])
            torch.testing.assert_close(model(x)[0], model.head.out(of_chunks(vectors)))


def test_the_chunk_lstm_equals_a_packed_bidirectional_one():
    pool, reference = CHUNK_POOLS["lstm"](8), torch.nn.LSTM(8, 4, batch_first=True, bidirectional=True)
    reverse = {f"{name}_reverse": value for name, value in pool.lstm.backwards.state_dict().items()}
    reference.load_state_dict(pool.lstm.forwards.state_dict() | reverse)
    states, lengths = torch.randn(3, 7, 8), torch.tensor([7, 4, 1])
    _, (last, _) = reference(torch.nn.utils.rnn.pack_padded_sequence(states, lengths, batch_first=True))
    torch.testing.assert_close(pool(states, torch.arange(7) < lengths[:, None]), torch.cat(list(last), dim=1))


@pytest.mark.parametrize("budget", [16, 50, 10_000])
@pytest.mark.parametrize("pool", HEADS)
def test_with_dropout_two_passes_equal_one_with_the_same_masks(arch, pool, budget):
    config = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    learn = make_learner(arch, pool=pool, token_budget=budget, config=config)
    model, (x, y) = learn.model, first_batch(learn)
    calls = record_encoder_calls(model)
    torch.manual_seed(1)
    loss = F.cross_entropy(model(x), y)
    first_pass, state = list(calls), torch.get_rng_state()
    found = gradient(model, loss)
    assert torch.equal(torch.get_rng_state(), state), "the replay must not disturb later draws"

    torch.manual_seed(1)  # the same calls from the same seed draw the same masks, and here all keep their graph
    vector_of = {}
    for ids, mask, _ in first_pass:
        for row, real, states in zip(
            ids, mask.bool(), model.encoder(input_ids=ids, attention_mask=mask)[0], strict=True
        ):
            vector_of[tuple(row[real].tolist())] = states[real].mean(0)
    documents = [[vector_of[tuple(row[row >= 0].tolist())] for row in document if row[0] >= 0] for document in x]
    scores = [model.head(torch.stack(vectors)[None], torch.ones(1, len(vectors), dtype=bool)) for vectors in documents]
    assert relative_error(found, gradient(model, F.cross_entropy(torch.cat(scores), y))) < 1e-4
    assert relative_error(found, gradient(model, F.cross_entropy(model(x), y))) > 0.01, "dropout must be on"


def test_a_second_backward_pass_gives_the_same_gradient(arch):
    learn = make_learner(arch, dropout=True)
    loss, parameters = learn.model(first_batch(learn)[0]).square().sum(), list(learn.model.parameters())
    first, second = (flat(torch.autograd.grad(loss, parameters, retain_graph=True)) for _ in range(2))
    assert relative_error(second, first) < 1e-5


def test_the_encoder_sees_trimmed_plain_tensors_within_the_budget(arch):
    learn = make_learner(arch, token_budget=40)
    calls = record_encoder_calls(learn.model)
    learn.fit(1)
    assert all(type(ids) is torch.Tensor and ids.numel() <= 40 for ids, _, _ in calls)
    assert all(mask[:, 0].all() and mask[:, -1].any() for _, mask, _ in calls)


def test_a_batch_within_the_budget_is_encoded_once(arch):
    learn = make_learner(arch, token_budget=1000)
    calls, (x, _) = record_encoder_calls(learn.model), first_batch(learn)
    learn.model(x).sum().backward()
    assert sum(len(ids) for ids, _, _ in calls) == int((x[..., 0] >= 0).sum())
    assert all(parameter.grad is not None for parameter in learn.model.parameters())


def test_padding_chunks_are_not_encoded(arch):
    learn = make_learner(arch, data={"bs": 8})
    calls = record_encoder_calls(learn.model)
    dl = learn.dls.test_dl([words(1400), *(words(5, seed) for seed in range(7))])
    assert dl.one_batch()[0].shape[:2] == (8, 100)
    learn.get_preds(dl=dl)
    assert sum(len(ids) for ids, _, _ in calls) == 107


def test_predictions_keep_their_order_whatever_the_batch_and_budget(arch):
    learn = make_learner(arch)
    learn.fit(2, 1e-3)
    texts = make_df(20, 0, longest=200).text.tolist()
    alone = torch.stack([learn.predict(text)[2] for text in texts])
    assert len(alone[:, 0].unique()) == len(set(texts))
    for bs, learn.token_budget in [(3, 16), (20, 100), (7, 10_000)]:
        torch.testing.assert_close(learn.get_preds(dl=learn.dls.test_dl(texts, bs=bs))[0], alone, atol=1e-5, rtol=0)


def test_the_last_words_of_a_long_document_count():
    learn = make_learner(TINY_BERT, data={"chunk_len": 512}, token_budget=1024)
    start = "the court will now hear the case . " * 375
    table = learn.predict_df([start + "he is guilty", start + "she goes free"])
    assert table.n_tokens.tolist() == [3003, 3003] and abs(table.p_red[0] - table.p_red[1]) > 1e-4


def test_a_frozen_part_stores_nothing_and_gets_no_backward_pass(arch):
    learn = make_learner(arch)
    model, (x, _) = learn.model, first_batch(learn)
    needs_backward = {}
    for i, layer in enumerate(model.encoder.encoder.layer):
        layer.register_forward_hook(lambda _, __, out, i=i: needs_backward.update({i: out.requires_grad}))
    learn.freeze_to(2)
    model(x).sum().backward()
    assert needs_backward == {0: False, 1: True}

    learn.freeze()
    calls = record_encoder_calls(model)
    model(x).sum().backward()
    assert sum(len(ids) for ids, _, _ in calls) == int((x[..., 0] >= 0).sum())
    assert not any(with_graph for _, _, with_graph in calls)


def test_weights_frozen_after_training_stay_put(arch):
    learn = make_learner(arch, wd=0.1)
    learn.fit(1, 1e-3)
    learn.freeze_to(-2)
    before = [flat(group) for group in learn.model.parameter_groups()]
    learn.fit(1, 1e-3)
    after = [flat(group) for group in learn.model.parameter_groups()]
    assert list(map(torch.equal, before, after)) == [True, True, False, False]


class KeepGradient(Callback):
    order = 10.5  # unscaled, and not yet clipped

    def before_step(self):
        self.found = flat(parameter.grad for parameter in self.model.parameters())


@pytest.mark.parametrize("mode, dtype, error", [("fp16", torch.float16, 0.01), ("bf16", torch.bfloat16, 0.05)])
def test_both_passes_run_in_half_precision(arch, mode, dtype, error):
    df = make_df(4, 1)
    learn, reference = (make_learner(arch, df, {"shuffle": False}) for _ in range(2))
    x, y = reference.dls.one_batch()
    expected = gradient(
        reference.model, F.cross_entropy(one_pass_scores(reference.model, x), y.as_subclass(torch.Tensor))
    )
    seen = []
    learn.model.encoder.encoder.layer[0].intermediate.dense.register_forward_hook(
        lambda _, __, out: seen.append((out.dtype, out.requires_grad))
    )
    learn.fit(1, cbs=[CpuMixedPrecision(mode, init_scale=1024.0), keep := KeepGradient()])
    assert set(seen) == {(dtype, False), (dtype, True)} and seen.count((dtype, True)) > 2
    assert 0 < relative_error(keep.found, expected) < error


def test_an_overflow_skips_the_step(arch):
    learn = make_learner(arch, make_df(4, 1))
    before, scales = weights(learn.model), []
    note_scale = Callback(after_train=lambda self: scales.append(self.scaler.get_scale()))
    learn.fit(1, cbs=[CpuMixedPrecision(init_scale=2.0**40), note_scale])
    assert torch.equal(weights(learn.model), before) and scales == [2.0**39]
    learn.fit(1, cbs=CpuMixedPrecision(init_scale=8.0))
    assert weights(learn.model).isfinite().all() and not torch.equal(weights(learn.model), before)


def test_a_cancelled_batch_does_not_leave_autocast_on(arch):
    class Cancel(Callback):
        order = 20

        def before_batch(self):
            if self.iter == 0:
                raise CancelBatchException

    make_learner(arch).fit(1, cbs=[CpuMixedPrecision("bf16"), Cancel()])
    assert not torch.is_autocast_enabled("cpu")
