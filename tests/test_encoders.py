"""Every encoder family and every head, on small random models."""

import json
from itertools import cycle, product
from pathlib import Path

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
from pandas.testing import assert_frame_equal
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoTokenizer

from longdoc_fastai import ChunkedTextBlock, load_learner, load_longdoc, longdoc_learner
from longdoc_fastai.model.encoders import length_limit, load_config, load_encoder
from longdoc_fastai.model.heads import HEADS


# A head sees only vectors, so each meets BERT and one other family.
@pytest.mark.parametrize("family, pool", sorted({*zip(FAMILIES, cycle(HEADS)), *product(["bert"], HEADS)}))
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


FINAL_NORMS = {
    "modernbert": ["final_norm.weight"],
    "gpt2": ["ln_f.weight", "ln_f.bias"],
    "llama": ["norm.weight"],
    "t5": ["encoder.final_layer_norm.weight"],
}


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
    assert outside == set(FINAL_NORMS.get(family, [])) and trainable - outside


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "t5"])  # which has none
def test_the_limit_is_real(small_encoder, family):
    arch = small_encoder(family)
    limit = {"modernbert": 8192, "longformer": 4096}.get(family, 512)
    assert length_limit(load_config(arch)) == limit
    with pytest.raises(ValueError, match=f"beyond the {limit} tokens"):
        ChunkedTextBlock(arch, chunk_len=limit + 1)
    df = make_df(2, 1).assign(text=[words(limit + 100), "green", "red"])
    learn = make_learner(arch, df, {"chunk_len": limit}, token_budget=limit)
    calls = record_encoder_calls(learn.model)
    learn.fit(1)
    assert max(ids.shape[1] for ids, _, _ in calls) == limit
    assert learn.predict_df(df.text[0]).n_chunks[0] == 2
    pad_id = learn.model.encoder.config.pad_token_id
    assert all(
        (ids[mask == 0] == (pad_id or 0)).all() and pad_id not in ids[mask == 1].tolist() for ids, mask, _ in calls
    )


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
    with pytest.raises(ValueError, match="lacks 16 weights"):
        load_encoder(arch, {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    "kind, message",
    [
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


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_decoders_and_t5_equal_the_stock_model_and_are_saved(small_encoder, family):
    arch, texts = small_encoder(family), ["red", words(9), "."]
    learn = make_learner(arch, chunk_pool="auto")
    tokenizer, stock = AutoTokenizer.from_pretrained(arch), AutoModel.from_pretrained(arch)
    found = learn.model.eval().chunk_vectors(learn.dls.test_dl(texts).one_batch()[0])[0][:, 0]
    for text, vector in zip(texts[:2], found, strict=False):
        states = (stock.encoder if family == "t5" else stock)(tokenizer(text, return_tensors="pt").input_ids)[0][0]
        torch.testing.assert_close(vector, states.mean(dim=0) if family == "t5" else states[-1])
    learn.fine_tune(1)
    learn.save_pretrained("saved")
    assert_frame_equal(load_longdoc("saved").predict_df(texts), learn.predict_df(texts), atol=1e-6)
    given = make_learner(arch, config=None).model.encoder.state_dict()
    passed = longdoc_learner(learn.dls, arch=stock).model.encoder.state_dict()
    torch.testing.assert_close(passed, given)


def as_sentence_transformer(folder, pooling, **settings):
    arch = Path(save_small_encoder(folder, "bert"))
    (arch / "1_Pooling").mkdir()
    steps = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    steps.append({"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"})
    files = {"modules.json": steps, "1_Pooling/config.json": pooling, "config_sentence_transformers.json": settings}
    for name, content in files.items():
        (arch / name).write_text(json.dumps(content))
    return str(arch)


@pytest.mark.parametrize(
    "pooling, of_states",
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(dim=0)),
        ({"pooling_mode_mean_tokens": True, "include_prompt": False}, lambda states: states[3:].mean(dim=0)),
    ],
)
def test_auto_takes_the_named_pooling_and_prompt(tmp_path, pooling, of_states):
    arch = as_sentence_transformer(tmp_path / "arch", pooling, prompts={"query": "w9 ", "document": "w1 w2 "})
    tokenizer, stock = AutoTokenizer.from_pretrained(arch), AutoModel.from_pretrained(arch)
    learn, plain = make_learner(arch, chunk_pool="auto"), make_learner(arch)
    learn.save_pretrained("saved")
    x = learn.dls.test_dl(["red w5", words(40)]).one_batch()[0]
    prompted, bare = (
        stock(tokenizer(text, return_tensors="pt").input_ids)[0][0] for text in ("w1 w2 red w5", "red w5")
    )
    for one, expected in (
        (learn, of_states(prompted)),
        (load_longdoc("saved"), of_states(prompted)),
        (plain, bare.mean(0)),
    ):
        torch.testing.assert_close(one.model.eval().chunk_vectors(x)[0][0, 0], expected)
    with pytest.raises(ValueError, match="Use chunk_len=510 or less"):
        make_learner(arch, data={"chunk_len": 512}, chunk_pool="auto", token_budget=512)


def test_a_pooling_that_we_lack_is_named(tmp_path):
    with pytest.raises(ValueError, match="pools by weightedmean"):
        make_learner(as_sentence_transformer(tmp_path, {"pooling_mode": "weightedmean"}), chunk_pool="auto")


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_with_dropout_is_the_encoders_own(small_encoder, family):
    """At a rate that drops nothing, training takes the path with dropout and must equal the one without."""
    arch = small_encoder(family)
    rare = {name: 1e-12 if "attention" in name or "attn" in name else 0.0 for name in no_dropout(arch)}
    plain, learn = make_learner(arch), make_learner(arch, config=rare)
    x = learn.dls.one_batch()[0]
    found, expected = (gradient(model, model.train()(x).square().sum()) for model in (learn.model, plain.model))
    assert relative_error(found, expected) < 1e-4
    learn.export()
    assert load_learner("export.pkl").predict("red")[2] == pytest.approx(plain.predict("red")[2], abs=1e-6)
