"""The encoder alone on a dev split, by its rate and its chunk length; and what a collapse looks like."""

import argparse
import json
from pathlib import Path
from time import process_time

import torch
from accuracy import Recipe, learner_for, read
from common import TINY_BERT
from fastai.callback.core import Callback

from longdoc_fastai import set_seed


class Trace(Callback):
    """Prints the loss, the gradient's norm before clipping, and the spread of eight documents' vectors."""

    order, run_valid = -10, False

    def __init__(self, texts: list[str]) -> None:
        self.texts, self.seen = texts, []

    def before_step(self) -> None:
        if self.model.has_fixed_vectors:
            return
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
        self.seen.append((self.loss.item(), norm.item()))
        if len(self.seen) % 10 == 1:
            vectors = torch.from_numpy(self.learn.embed(self.texts))
            spread = (vectors - vectors.mean(dim=0)).norm(dim=1).mean()
            loss, norm = torch.tensor(self.seen[-10:]).mean(dim=0)
            rate = self.opt.hypers[0]["lr"]
            print(f"  step {len(self.seen)}: rate {rate:.1e}, loss {loss:.2f}, norm {norm:.1f}, spread {spread:.3f}")


def run(options: argparse.Namespace, case: dict[str, float], seed: int) -> None:
    data = {"bs": 4, "chunk_len": case.get("chunk_len", 128)} | options.data
    recipe = Recipe(options.name, options.arch, options.epochs, data=data, learner={"words": False})
    df = read(options.folder, recipe, seed)
    train = df[df.split == "train"].sample(frac=1, random_state=seed)[: options.n_train]
    set_seed(seed)
    learn = learner_for(options.folder, df.drop(df[df.split == "train"].index.difference(train.index)), recipe)
    learn.lr *= case.get("rate", 1)
    learn.initial_weights = None  # no held-out heads are needed
    fit = {"pct_start": case.get("pct_start", 0.3), "cbs": [Trace(list(train.text[:8]))] if options.trace else []}
    start = process_time()
    with learn.no_bar(), learn.no_logging():
        if case.get("new_head"):
            learn.fit_one_cycle(recipe.epochs, **fit)
        else:
            learn.fine_tune(recipe.epochs, keep_better=False, **fit)
        loss, score = learn.recorder.values[-1][1:3]
    print(f"{options.name} {case} seed {seed}: {100 * score:.1f}, loss {loss:.3f}, {process_time() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", help="of the set")
    parser.add_argument(
        "cases", type=json.loads, nargs="+", help='such as {"rate": 2, "pct_start": 0.1, "chunk_len": 64}'
    )
    parser.add_argument("--arch", default=TINY_BERT)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--n-train", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--data", type=json.loads, default={}, help="options for from_df, as JSON")
    parser.add_argument("--trace", action="store_true", help="follow the training of the encoder")
    options = parser.parse_args()
    for seed in options.seeds:
        for case in options.cases:
            run(options, case, seed)
