"""Accuracy of tiny BERT on whole film reviews, with the library's defaults."""

import argparse
from pathlib import Path
from statistics import mean

from common import TINY_BERT, read_set

from longdoc_fastai import ChunkedTextDataLoaders, accuracy, longdoc_learner, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds polarity.jsonl.gz")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
args = parser.parse_args()

reviews = read_set(args.data, "polarity")
known, test = reviews[reviews.split != "test"], reviews[reviews.split == "test"]
scores = []
for seed in args.seeds:
    set_seed(seed)
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(known, valid_col="split", arch=TINY_BERT), metrics=accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(3, 2e-4)
        scores.append((learn.predict_df(test).prediction == test.label).mean())
    print(f"seed {seed}: dev {learn.final_record[-1]:.2%}, test {scores[-1]:.2%}", flush=True)
print(f"mean on test: {mean(scores):.2%}")
