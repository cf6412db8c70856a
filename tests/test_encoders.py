"""Every encoder family with every head, on small random models."""

import pytest
import torch
from helpers import (
    FAMILIES,
    gradient,
    make_df,
    make_learner,
    no_dropout,
    one_pass_scores,
    record_encoder_calls,
    relative_error,
    save_small_encoder,
    words,
)
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

from longdoc_fastai import ChunkedTextBlock, load_learner
from longdoc_fastai.model.encoders import length_limit, load_config, load_encoder
from longdoc_fastai.model.heads import HEADS


@pytest.mark.parametrize("pool", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family_and_head(small_encoder, family, pool):
    learn = make_learner(small_encoder(family), make_df(8, 4, longest=40), pool=pool)
    model, (x, y) = learn.model, learn.dls.valid.one_batch()
    y = y.as_subclass(torch.Tensor)
    expected = gradient(model, F.cross_entropy(one_pass_scores(model, x), y))
    assert relative_error(gradient(model, F.cross_entropy(model(x), y)), expected) < 1e-4

    untrained_loss, before = learn.validate(0)[0], [group[0].clone() for group in model.parameter_groups()]
    learn.token_budget = 1024  # the replay has been shown above, and a step without it takes a third of the time
    learn.fit_one_cycle(8, 1e-3)
    assert learn.validate(0)[0] < 0.8 * untrained_loss
    assert not any(map(torch.equal, before, (group[0] for group in model.parameter_groups())))

    texts, together = learn.dls.valid_ds.items.text, learn.get_preds()[0]
    learn.export()
    for predictor in (learn, load_learner("export.pkl")):
        alone = torch.stack([predictor.predict(text)[2] for text in texts])
        torch.testing.assert_close(alone, together, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_groups(small_encoder, family):
    learn = make_learner(small_encoder(family))
    groups = learn.model.parameter_groups()
    assert sorted(id(p) for group in groups for p in group) == sorted(map(id, learn.model.parameters()))
    assert len(groups) == (3 if family == "albert" else 4)
    assert not any("pooler" in name for name, _ in learn.model.named_parameters())
    learn.freeze_to(-2)
    trainable = {name for name, parameter in learn.model.encoder.named_parameters() if parameter.requires_grad}
    top_layer = "albert_layer_groups.0." if family == "albert" else ".1."
    outside = {name for name in trainable if top_layer not in name}
    assert outside == ({"final_norm.weight"} if family == "modernbert" else set()) and trainable - outside


@pytest.mark.parametrize("family", FAMILIES)
def test_the_limit_is_real(small_encoder, family):
    arch = small_encoder(family)
    limit = {"modernbert": 8192, "longformer": 4096}.get(family, 512)
    assert length_limit(load_config(arch)) == limit
    with pytest.raises(ValueError, match=f"beyond the {limit} tokens"):
        ChunkedTextBlock(arch, chunk_len=limit + 1)
    df = make_df(2, 1).assign(text=[words(limit + 100), "red", "red"])
    learn = make_learner(arch, df, {"chunk_len": limit}, token_budget=limit)
    calls = record_encoder_calls(learn.model)
    learn.fit(1)
    assert max(ids.shape[1] for ids, _, _ in calls) == limit
    assert learn.predict_df(df.text[0]).n_chunks[0] == 2
    pad_id = learn.model.encoder.config.pad_token_id
    assert all((ids[mask == 0] == pad_id).all() and (ids[mask == 1] != pad_id).all() for ids, mask, _ in calls)


def test_longformers_first_token_sees_the_whole_chunk(small_encoder):
    learn = make_learner(small_encoder("longformer"), data={"chunk_len": 256}, chunk_pool="cls", token_budget=256)
    first, second = (
        learn.model.chunk_vectors(learn.dls.test_dl([words(200) + end]).one_batch()[0])[0] for end in (" red", " blue")
    )
    assert not torch.equal(first, second)


def test_a_half_precision_checkpoint_trains_in_fp32(arch, tmp_path):
    AutoModel.from_pretrained(arch).half().save_pretrained(tmp_path)
    encoder = load_encoder(tmp_path)
    assert encoder.training and {parameter.dtype for parameter in encoder.parameters()} == {torch.float32}


def test_missing_weights_are_reported(arch):
    with pytest.warns(UserWarning, match="lacks 16 weights"):
        load_encoder(arch, {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    "kind, message",
    [
        ("gpt2", "decoder-only"),
        ("llama", "decoder-only"),
        ("t5", "encoder-decoder"),
        ("bart", "encoder-decoder"),
        ("vit", "not a model of text"),
        ("clip", "not a model of text"),
        ("wav2vec2", "not a model of text"),
    ],
)
def test_an_unfit_arch_is_refused(tmp_path, kind, message):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{message}.*Choose a text encoder"):
        ChunkedTextBlock(tmp_path)


def test_a_bert_set_up_as_a_decoder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="decoder-only"):
        ChunkedTextBlock(save_small_encoder(tmp_path, "bert", is_decoder=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_with_dropout_is_the_encoders_own(small_encoder, family):
    """At a rate that drops nothing, training takes the path with dropout and must equal the one without."""
    arch = small_encoder(family)
    rare = {name: 1e-12 if "attention" in name else 0.0 for name in no_dropout(arch)}
    plain, learn = make_learner(arch), make_learner(arch, config=rare)
    x = learn.dls.one_batch()[0]
    found, expected = (gradient(model, model.train()(x).square().sum()) for model in (learn.model, plain.model))
    assert relative_error(found, expected) < 1e-4
    learn.export()
    assert load_learner("export.pkl").predict("red")[2] == pytest.approx(plain.predict("red")[2], abs=1e-6)
