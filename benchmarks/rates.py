"""The encoder alone on a dev split, by its rate and its chunk length."""

import argparse
import json
from pathlib import Path
from time import process_time

from accuracy import Recipe, learner_for, read
from common import TINY_BERT

from longdoc_fastai import set_seed


def run(options: argparse.Namespace, case: dict[str, float], seed: int) -> None:
    data = {"bs": 4, "chunk_len": case.get("chunk_len", 128)} | options.data
    recipe = Recipe(options.name, options.arch, options.epochs, data=data, learner={"words": False})
    df = read(options.folder, recipe, seed)
    train = df[df.split == "train"].sample(frac=1, random_state=seed)[: options.n_train]
    set_seed(seed)
    learn = learner_for(options.folder, df.drop(df[df.split == "train"].index.difference(train.index)), recipe)
    learn.lr *= case.get("rate", 1)
    learn.initial_weights = None  # no held-out heads are needed
    start = process_time()
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(recipe.epochs, keep_better=False, pct_start=case.get("pct_start", 0.3))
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
    options = parser.parse_args()
    for seed in options.seeds:
        for case in options.cases:
            run(options, case, seed)
