"""The scorers alone against TF-IDF on allsides, over five folds by outlet of all its rows."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import TINY_BERT, read_set
from rivals import whole_document
from sklearn.model_selection import StratifiedGroupKFold

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner
from longdoc_fastai.learner.blend_fit import fit_blend, fit_scorers


def by_scorers(train: pd.DataFrame, texts: pd.Series) -> pd.Series:
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(train, valid_pct=0, arch=TINY_BERT, group_col="source"))
    corpus = learn.corpus.with_folds(learn.corpus.fewest_folds)
    likelihood = learn._likelihood(corpus)
    learn.model.blend = fit_blend(corpus, likelihood, fit_scorers(corpus, likelihood), encoder=None).blend
    return learn.predict_df(texts).prediction


def by_tf_idf(train: pd.DataFrame, texts: pd.Series) -> np.ndarray:
    y = pd.get_dummies(train.label)
    (probabilities,) = next(whole_document(train.text, y.to_numpy(), [texts]))
    return y.columns[probabilities.argmax(axis=1)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    df = read_set(parser.parse_args().folder, "allsides")
    warnings.simplefilter("ignore")
    folds = []
    for sides in StratifiedGroupKFold(5, shuffle=True, random_state=0).split(df, df.label, df.source):
        train, test = (df.iloc[rows] for rows in sides)
        found = {"scorers": by_scorers(train, test.text), "TF-IDF": by_tf_idf(train, test.text)}
        folds.append({name: 100 * np.mean(np.array(one) == test.label) for name, one in found.items()})
    print(pd.DataFrame(folds).agg(["mean", "sem"]).round(1), pd.DataFrame(folds).round(1), sep="\n")
