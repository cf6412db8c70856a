"""What each step of `fine_tune` earns, on training and dev rows that the fit has not seen."""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from accuracy import RECIPES, learner_for, parts_alone, read, remember_vectors, stored_vectors

from longdoc_fastai import set_seed
from longdoc_fastai.learner import core as longdoc
from longdoc_fastai.learner.phases import warm_up

WITHOUT = {
    "nothing": nullcontext(),
    "held-out-heads": patch.object(longdoc, "warm_up", lambda *given: warm_up(*given[:3], None, False)),
    "lr-fraction": patch.object(longdoc, "lr_fraction", return_value=1.0),
    "scaling-down": patch.object(longdoc, "scale_down_head", return_value=False),
    "recentring": patch.object(longdoc, "recentre", lambda *given: given[-1]),
}


def drawn(df: pd.DataFrame, n_train: int, seed: int) -> pd.DataFrame:
    """`n_train` rows to train on, a fifth as many to validate on, and up to 400 others to score."""
    rows = df[df.split != "test"].sample(frac=1, random_state=seed)
    splits = ["train"] * n_train + ["dev"] * (n_train // 5) + ["test"] * 400
    return rows[: len(splits)].assign(split=splits[: len(rows)])


def scores(folder: Path, recipe, n_train: int, seed: int, vectors: dict) -> dict[str, float]:
    df = drawn(read(folder, recipe, seed), n_train, seed)
    set_seed(seed)
    learn = learner_for(folder, df, recipe)
    if not recipe.epochs:
        remember_vectors(learn, vectors)
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(recipe.epochs)
        if recipe.epochs:
            remember_vectors(learn, {})
        return parts_alone(learn, df[df.split == "test"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    parser.add_argument("--n-train", type=int, default=100)
    parser.add_argument("--epochs", type=int, help="in place of the recipe's")
    parser.add_argument("--max-chunks", type=int, help="read only so many chunks, spread over each document")
    parser.add_argument("--arch", help="in place of the recipe's")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps a frozen encoder's vectors between runs")
    options = parser.parse_args()
    recipe = RECIPES[options.name]
    recipe = replace(recipe, arch=options.arch or recipe.arch, epochs=options.epochs or recipe.epochs)
    if options.max_chunks:
        recipe = replace(recipe, data=recipe.data | {"max_chunks": options.max_chunks, "keep": "spread"})
    with stored_vectors(options.vectors, recipe.arch) as vectors:
        for step in options.without:
            with WITHOUT[step]:
                runs = pd.DataFrame(scores(options.folder, recipe, options.n_train, seed, vectors) for seed in range(3))
            seeds = runs.whole.round(1).tolist()
            print(f"{options.name} without {step}:", runs.mean().round(2).to_dict(), "by seed:", seeds, flush=True)
