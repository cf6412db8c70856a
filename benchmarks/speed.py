"""Speed and memory beside BELT, a plain HuggingFace loop and the bare encoder. `make bench` runs this."""

import argparse
import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from common import MINILM, in_fresh_process, peak_mb, read_set
from torch import nn
from transformers import AutoModel, AutoTokenizer

from longdoc_fastai import ChunkedTextDataLoaders, Predictor, longdoc_learner
from longdoc_fastai.model import kernels

BATCH, RATE = 4, 5e-5


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, owner: Any, name: str) -> None:
        function = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            result = function(*args, **kwargs)
            self.seconds += perf_counter() - start
            return result

        setattr(owner, name, timed)


def belt_model(bs: int = BATCH, arch: str = MINILM) -> Any:
    from belt_nlp.bert_classifier_with_pooling import BertClassifierWithPooling

    model = BertClassifierWithPooling(
        2, bs, RATE, 1, 510, 510, minimal_chunk_length=1, pretrained_model_name_or_path=arch, device="cpu"
    )
    model.neural_network.linear = nn.Linear(model.neural_network.model.config.hidden_size, 2)
    return model


def belt(reviews: pd.DataFrame, train: bool, bs: int = BATCH) -> dict[str, float]:
    model = belt_model(bs)
    if train:
        model.fit(reviews.text.tolist(), (reviews.label == "pos").tolist())
    else:
        model.predict(reviews.text.tolist())
    return {}


def plain_loop(reviews: pd.DataFrame, train: bool, checkpoint: bool = False) -> dict[str, float]:
    tokenizer, encoder = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM).train(train)
    if checkpoint:
        encoder.activation_checkpointing_enable()
    head = nn.Linear(encoder.config.hidden_size, 2)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], RATE)
    for start in range(0, len(reviews), BATCH):
        batch = reviews.iloc[start : start + BATCH]
        documents = tokenizer(batch.text.tolist(), add_special_tokens=False, verbose=False).input_ids
        pieces = [[ids[i : i + 510] for i in range(0, len(ids), 510)] for ids in documents]
        rows = [[tokenizer.cls_token_id, *ids, tokenizer.sep_token_id] for document in pieces for ids in document]
        with torch.set_grad_enabled(train):
            vectors = encoder(**tokenizer.pad({"input_ids": rows}, return_tensors="pt"))[0][:, 0]
            scores = head(torch.stack([part.mean(dim=0) for part in vectors.split(list(map(len, pieces)))]))
        if train:
            nn.functional.cross_entropy(scores, torch.tensor((batch.label == "pos").tolist()).long()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {}


def make_learner(reviews: pd.DataFrame, chunk_len: int | None = None, **options: Any) -> Any:
    dls = ChunkedTextDataLoaders.from_df(reviews, valid_pct=0, arch=MINILM, bs=BATCH, chunk_len=chunk_len)
    return longdoc_learner(dls, **options)


def ours(reviews: pd.DataFrame, train: bool, with_loading: bool = True, **options: Any) -> dict[str, float]:
    learn, masks, inside = make_learner(reviews, **options), [], Stopwatch()
    learn.create_opt()
    encoder = learn.model.encoder
    encoder.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True)
    for owner, name in ((encoder, "forward"), (torch.autograd, "grad"), (learn.opt, "step")):
        inside.wrap(owner, name)  # `autograd.grad` is the encoder's backward pass
    start = perf_counter()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, RATE) if train else learn.predict_df(reviews.text)
    padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
    return {"padding": padding, "inside": inside.seconds} | (
        {} if with_loading else {"seconds": perf_counter() - start}
    )


def exported(reviews: pd.DataFrame, int8: bool) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        make_learner(reviews).export_onnx(folder, int8, texts=reviews.text[:1])
        start = perf_counter()
        Predictor(folder, threads=torch.get_num_threads()).predict_df(reviews.text)
        return {"seconds": perf_counter() - start, "peak": float("nan")}  # the export took the peak


def without_onednn(reviews: pd.DataFrame, case: Callable[[pd.DataFrame], dict[str, float]]) -> dict[str, float]:
    with patch.object(kernels, "onednn_is_faster", return_value=False):
        return case(reviews)


def frozen_epoch(reviews: pd.DataFrame, cache_vectors: bool) -> dict[str, float]:
    learn = make_learner(reviews, cache_vectors=cache_vectors)
    learn.freeze()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        start = perf_counter()
        learn.fit(1)
    return {"seconds": perf_counter() - start}


def ceiling(reviews: pd.DataFrame, train: bool) -> dict[str, float]:
    encoder = AutoModel.from_pretrained(MINILM, attention_probs_dropout_prob=0.0).train(train)
    encoder.get_input_embeddings().sparse = True
    kernels.use_quick_dropout(encoder)
    batches = torch.randint(1000, 20_000, (round(count_tokens(reviews) / 1024), 8, 128))
    start = perf_counter()
    for ids in batches:
        with torch.set_grad_enabled(train), kernels.fast_linear_layers(ids.device):
            states = encoder(ids)[0]
        if train:
            states[..., 0].mean().backward()
            encoder.zero_grad()
    return {"seconds": (perf_counter() - start) * count_tokens(reviews) / batches.numel()}


def count_tokens(reviews: pd.DataFrame) -> int:
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    return sum(map(len, tokenizer(reviews.text.tolist(), add_special_tokens=False, verbose=False).input_ids))


@torch.no_grad()
def gflops() -> float:
    states, layer, start = torch.randn(1024, 1536), nn.Linear(1536, 384), perf_counter()
    for _ in range(200):
        layer(states)
    return 200 * 2 * 1024 * 384 * 1536 / (perf_counter() - start) / 1e9


like_belt = partial(ours, train=True, chunk_len=512, config={"attention_probs_dropout_prob": 0.1})
# The first case of each kind of work is the one that the others are compared with.
CASES: dict[str, dict[str, Callable[[pd.DataFrame], dict[str, float]]]] = {
    "Training": {
        "BELT": partial(belt, train=True),
        "Plain loop": partial(plain_loop, train=True),
        "Plain loop, layer checkpointing": partial(plain_loop, train=True, checkpoint=True),
        "Ours, like for like": like_belt,
        "Ours, like for like, without oneDNN": partial(without_onednn, case=like_belt),
        "Ours, like for like, token_budget=8192": partial(like_belt, token_budget=8192),
        "Ours": partial(ours, train=True),
        "Ours, without oneDNN": partial(without_onednn, case=partial(ours, train=True)),
        "Ours, backprop_frac=0.5": partial(ours, train=True, backprop_frac=0.5),
        "Ours, backprop_frac=0.125": partial(ours, train=True, backprop_frac=0.125),
        "Bare encoder": partial(ceiling, train=True),
    },
    "Prediction": {
        "BELT": partial(belt, train=False),
        "Plain loop": partial(plain_loop, train=False),
        "Ours": partial(ours, train=False),
        "Ours, once the model is loaded": partial(ours, train=False, with_loading=False),
        "Ours, without oneDNN": partial(without_onednn, case=partial(ours, train=False)),
        "Bare encoder": partial(ceiling, train=False),
        "ONNX": partial(exported, int8=False),
        "ONNX, int8": partial(exported, int8=True),
    },
    "A later frozen epoch": {
        "Ours": partial(frozen_epoch, cache_vectors=False),
        "Ours, cache_vectors": partial(frozen_epoch, cache_vectors=True),
    },
}


def read_reviews(data: str) -> pd.DataFrame:
    return read_set(Path(data), "polarity").query("split == 'train'").sample(48, random_state=0)


def measure(data: str, work: str, name: str, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for the tokenizer
    torch.manual_seed(0)
    reviews = read_reviews(data)
    AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)  # nobody pays for transformers' imports
    start = perf_counter()
    found = CASES[work][name](reviews)
    return {"seconds": perf_counter() - start, "peak": peak_mb()} | found


def report(data: str, threads: int, rounds: int, only: list[str]) -> None:
    cases = [(work, name) for work in CASES for name in CASES[work] if re.search("|".join(only), f"{work} {name}")]
    cases = [case for case in cases if "oneDNN" not in case[1] or kernels.onednn_is_faster()]
    runs: dict[tuple[str, str], list[dict[str, float]]] = {case: [] for case in cases}
    for work, name in cases * rounds:
        runs[work, name].append(in_fresh_process(__file__, data=data, work=work, name=name, threads=threads))
    torch.set_num_threads(threads)
    n_tokens, first = count_tokens(read_reviews(data)), {}
    print(f"{n_tokens:,} tokens, {threads} thread(s); oneDNN is {'on' if kernels.onednn_is_faster() else 'off'}")
    with kernels.fast_linear_layers(torch.device("cpu")):
        our_rate = gflops()
    print(f"fp32 products: {gflops():.0f} GFLOPS in plain PyTorch, and {our_rate:.0f} in our passes\n")
    print("| Work | Method | Tokens a second | Ratio | Peak MB | Padding | Time outside |\n" + "|---" * 7 + "|")
    for (work, name), results in runs.items():
        found = {key: median(result[key] for result in results) for key in results[0]}
        seconds = found["seconds"]
        ratio = first.setdefault(work, seconds) / seconds
        shares = f"{found['padding']:.1%} | {1 - found['inside'] / seconds:.1%}" if "inside" in found else "|"
        print(f"| {work} | {name} | {n_tokens / seconds:,.0f} | {ratio:.2f} | {found['peak']:,.0f} | {shares} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder that holds polarity.jsonl.gz")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1, help="the table has the median of each case's rounds")
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose name matches one of these")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(**args.case)))
    elif args.data:
        report(args.data, args.threads, args.rounds, args.only)
    else:
        parser.error("name the data folder: make bench DATA=folder")
