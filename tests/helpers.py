"""Small random encoders, made-up documents, and plain-PyTorch references."""

import random
from pathlib import Path

import pandas as pd
import torch
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.torch_core import set_seed
from fastcore.imports import noop
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
SAVED = Path(__file__).with_name("saved")
FILLER = [f"w{i}" for i in range(40)]
CUES = ["red", "green", "blue"]
WIDTH = 32

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
# The configuration of each family, with the quirks of its published models.
FAMILIES = {
    "bert": _SIZES,
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
    "roberta": _SIZES | {"pad_token_id": 1, "max_position_embeddings": 514},
    "xlm-roberta": _SIZES | {"pad_token_id": 1, "max_position_embeddings": 514},
    "deberta-v2": _SIZES
    | {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
    | {"norm_rel_ebd": "layer_norm", "position_buckets": 32, "share_att_key": True},
    "albert": _SIZES | {"embedding_size": 16},
    "mpnet": _SIZES | {"pad_token_id": 1, "max_position_embeddings": 514},
    "modernbert": _SIZES | {"pad_token_id": 3, "local_attention": 8, "cls_token_id": 2, "sep_token_id": 0},
    "longformer": _SIZES | {"pad_token_id": 1, "attention_window": 8, "max_position_embeddings": 4098},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 512, "pad_token_id": None},
    "llama": _SIZES | {"num_key_value_heads": 1, "max_position_embeddings": 512, "pad_token_id": None},
    "t5": {"d_model": WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2},
}


def save_small_encoder(folder, family, **overrides):
    settings = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None} | FAMILIES[family] | overrides
    specials = ["[UNK]", "[CLS]", "[SEP]"]
    if settings["pad_token_id"] is not None:
        specials.insert(settings["pad_token_id"], "[PAD]")
    vocab = {word: i for i, word in enumerate([*specials, *FILLER, *CUES, ".", "[", "]", "<", ">"])}
    backend = Tokenizer(models.WordLevel(vocab, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    template = {"gpt2": "$A", "llama": "[CLS] $A", "t5": "$A [SEP]"}.get(family, "[CLS] $A [SEP]")
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[(token, vocab[token]) for token in ("[CLS]", "[SEP]")]
    )
    roles = {f"{token[1:-1].lower()}_token": token for token in specials} | (
        {"padding_side": "left"} if family == "llama" else {}
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(family, vocab_size=len(vocab), **settings)).save_pretrained(folder)
    return str(folder)


def words(n, seed=0):
    return " ".join(random.Random(seed).choices(FILLER, k=n))


def make_df(n_train=12, n_valid=6, longest=70, n_classes=2):
    """Documents of uneven length, in which every third word is the label."""
    rng, rows = random.Random(0), []
    for i in range(n_train + n_valid):
        label = CUES[i % n_classes]
        text = [label if j % 3 == 0 else rng.choice(FILLER) for j in range(rng.randint(1, longest))]
        rows.append({"text": " ".join(text), "label": label, "is_valid": i >= n_train})
    return pd.DataFrame(rows)


def no_dropout(arch):
    return {name: 0.0 for name in AutoConfig.from_pretrained(arch).to_dict() if "dropout" in name or "pdrop" in name}


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def make_dls(arch, df=None, **options):
    options = {"valid_col": "is_valid", "bs": 4, "chunk_len": 16} | options
    return ChunkedTextDataLoaders.from_df(make_df() if df is None else df, arch=arch, **options)


def make_learner(arch, df=None, data=None, dropout=False, **options):
    """A seeded learner whose budget is two chunks, so that most batches need a replay."""
    set_seed(0)
    options = {"token_budget": 32, "config": None if dropout else no_dropout(arch)} | options
    return quiet(longdoc_learner(make_dls(arch, df, **(data or {})), **options))


def make_quick_learner(arch, df=None, data=None, **options):
    """`make_learner` for tests that are not about the replay. A batch fits its budget, which is much faster."""
    return make_learner(arch, df, data, **{"token_budget": 1024} | options)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).as_subclass(torch.Tensor)


def weights(model):
    return flat(model.parameters())


def gradient(model, loss):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return flat(torch.autograd.grad(loss, trainable, materialize_grads=True))


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())


def one_pass_scores(model, x):
    """The scores of batch `x` by plain autograd: each chunk alone and unpadded, each document alone."""
    scores = []
    for document in x.as_subclass(torch.Tensor):
        vectors = []
        for row in document[document[:, 0] >= 0]:
            ids = row[row >= 0].long()[None]
            first = {"global_attention_mask": torch.eye(1, ids.shape[1], dtype=torch.long)}
            states = model.encoder(ids, **first if model.encoder.config.model_type == "longformer" else {})[0]
            vectors.append(model.chunk_pool(states, torch.ones_like(ids, dtype=torch.bool)))
        scores.append(model.head(torch.cat(vectors)[None], torch.ones(1, len(vectors), dtype=torch.bool)))
    return torch.cat(scores)


def record_encoder_calls(model):
    """A list that gets `(input_ids, attention_mask, with_graph)` for each call of the encoder."""
    calls = []
    model.encoder.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((kwargs["input_ids"], kwargs["attention_mask"], torch.is_grad_enabled())),
        with_kwargs=True,
    )
    return calls


class CpuMixedPrecision(MixedPrecision):
    """fastai's callback with autocast and the loss scale on the data's device. The stock one knows CUDA alone."""

    name = "mixed_precision"

    def before_fit(self):
        dtype = torch.float16 if self.amp_mode == AMPMode.FP16 else torch.bfloat16
        self.autocast, self.scales = torch.autocast(self.dls.device.type, dtype), []
        self.learn.scaler = torch.amp.GradScaler(self.dls.device.type, **self.kwargs)


def all_rows(dls):
    return pd.concat([dls.train_ds.items, dls.valid_ds.items])
