"""Does a model that goes on without its earlier rows learn the new ones, and keep what it knew?"""

import argparse
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from accuracy import remember_vectors
from common import TINY_BERT
from true_figures import table_of

from longdoc_fastai import ChunkedTextDataLoaders, LongDocLearner, continue_longdoc, longdoc_learner, set_seed
from longdoc_fastai.reports.evaluation import Scores

VECTORS: dict[bytes, Any] = {}


def fitted(learn: LongDocLearner) -> LongDocLearner:
    remember_vectors(learn, VECTORS)
    learn.remove_cb(learn.progress)
    with learn.no_logging():
        learn.fine_tune(0)
    return learn


def answers(learn: LongDocLearner, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    _, true, given = learn.get_preds(dl=learn.dls.test_dl(rows, with_labels=True), with_decoded=True)
    return given.numpy().reshape(len(rows), -1), true.numpy().reshape(len(rows), -1)


def one_draw(table: Any, n_first: int, n_new: int, seed: int) -> dict[str, float]:
    df, data, options = table
    train, dev = df[df.split == "train"].sample(frac=1, random_state=seed), df[df.split == "dev"]
    marks = {"evidence_col": "evidence"} if "evidence" in df else {}

    def anew(rows: pd.DataFrame) -> LongDocLearner:
        set_seed(seed)
        dls = ChunkedTextDataLoaders.from_df(rows, valid_pct=0, arch=TINY_BERT, **data | marks)
        return fitted(longdoc_learner(dls, **options))

    def score(learn: LongDocLearner) -> float:
        return 100 * Scores(learn.target, *answers(learn, dev)).summary()[learn.target.metric]

    first, rest = anew(train[:n_first]), train[n_first : n_first + 100]
    wrong = rest[np.not_equal(*answers(first, rest)).any(axis=1)][:5]
    was_wrong = np.not_equal(*answers(first, wrong))
    with TemporaryDirectory() as folder:
        first.save_pretrained(folder)
        corrected, grown = (fitted(continue_longdoc(folder, rows, **marks)) for rows in (wrong, rest[:n_new]))
    return {
        "first": score(first),
        "after five corrected documents": score(corrected),
        "corrections learnt": 100 * np.equal(*answers(corrected, wrong))[was_wrong].mean(),
        "going on": score(grown),
        "new rows alone": score(anew(rest[:n_new])),
        "all rows": score(anew(train[: n_first + n_new])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", choices=["contractnli", "opp115", "polarity"])
    parser.add_argument("--n-first", type=int, default=30)
    parser.add_argument("--n-new", type=int, default=15)
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = table_of(arguments.folder, arguments.name)
    draws = pd.DataFrame(one_draw(table, arguments.n_first, arguments.n_new, seed) for seed in range(arguments.draws))
    print(arguments.name, draws.mean().round(1).to_dict())
