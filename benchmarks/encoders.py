"""Each encoder family with its published weights: exact gradients, batch-mates, training and export."""

import argparse
import tempfile

import pandas as pd
import torch
from common import MINILM

from longdoc_fastai import ChunkedTextDataLoaders, load_learner, longdoc_learner, set_seed

ARCHS = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "microsoft/deberta-v3-xsmall",
    "albert/albert-base-v2",
    "sentence-transformers/all-mpnet-base-v2",
    MINILM,
    "answerdotai/ModernBERT-base",
    "allenai/longformer-base-4096",
]
SENTENCES = {"lease": "The tenant pays the rent. ", "note": "The patient has a fever. "}


def check(arch: str) -> str:
    set_seed(0)
    df = pd.DataFrame({"text": text * n, "label": label} for n in (1, 3, 6) for label, text in SENTENCES.items())
    dls = ChunkedTextDataLoaders.from_df(df, arch=arch, chunk_len=24, valid_pct=0, bs=6, shuffle=False)
    learn = longdoc_learner(dls, token_budget=72)
    model, x = learn.model.to(dls.device).eval(), dls.one_batch()[0].as_subclass(torch.Tensor)
    real, parameters = x[..., 0] >= 0, list(model.encoder.parameters())
    direction = torch.randn(model.width, device=x.device)
    found = torch.autograd.grad((model.chunk_vectors(x)[0] @ direction).sum(), parameters)
    expected = torch.autograd.grad((model.embed(x[real]) @ direction).sum(), parameters, materialize_grads=True)
    norm = torch.nn.utils.get_total_norm
    gradient_error = norm([a - b for a, b in zip(found, expected, strict=True)]) / norm(expected)
    del found, expected
    with torch.no_grad():
        batch_error = (torch.cat([model(document[None]) for document in x]) - model(x)).abs().max()
    with learn.no_bar(), learn.no_logging(), tempfile.TemporaryDirectory() as folder:
        before = learn.validate(0)[0]
        learn.fit(3, learn.lr / 3)
        after, table = learn.validate(0)[0], learn.predict_df(df)
        learn.export(f"{folder}/export.pkl")
        export_error = (load_learner(f"{folder}/export.pkl").predict_df(df).p_note - table.p_note).abs().max()
    return f"{gradient_error:.0e} | {batch_error:.0e} | {before:.2f} to {after:.2f} | {export_error:.0e}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("archs", nargs="*", default=ARCHS)
print("| Encoder | Gradient error | Alone against batch | Loss in 3 steps | Export |\n|---|---|---|---|---|")
for arch in parser.parse_args().archs:
    try:
        print(f"| {arch} | {check(arch)} |", flush=True)
    except ValueError as error:
        print(f"| {arch} | not run: {str(error).split('. ')[0]} | | | |", flush=True)
