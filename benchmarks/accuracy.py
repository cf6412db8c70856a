"""Test scores of the library beside TF-IDF. Each recipe was chosen without the test split."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from time import process_time
from typing import Any

import pandas as pd
from common import MINILM, TINY_BERT, read_set
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

from longdoc_fastai import ChunkedTextDataLoaders, LongDocLearner, longdoc_learner, set_seed
from longdoc_fastai.cli.sotu_demo import load_addresses
from longdoc_fastai.data.target_blocks import target_of
from longdoc_fastai.evaluate.metrics import usual_metrics


@dataclass(frozen=True)
class Recipe:
    """A data set, and how to train on it."""

    data_set: str
    arch: str
    epochs: int
    lr: float | None = None  # For `fit_one_cycle`; without one, `fine_tune` runs with its defaults
    data: dict[str, Any] = field(default_factory=dict)
    learner: dict[str, Any] = field(default_factory=dict)
    n_train: int | None = None


E5 = "intfloat/e5-small-v2"
RECIPES = {
    "tiny": Recipe("polarity", TINY_BERT, 3, 2e-4),
    "tiny-half": Recipe("polarity", TINY_BERT, 3, 2e-4, learner={"backprop_frac": 0.5}),
    "tiny-quarter": Recipe("polarity", TINY_BERT, 3, 2e-4, learner={"backprop_frac": 0.25}),
    "tiny-random": Recipe("polarity", TINY_BERT, 3, 2e-4, data={"max_chunks": 4, "keep": "random"}),
    "polarity": Recipe("polarity", E5, 1, 5e-5, {"bs": 4}, {"backprop_frac": 0.25}),
    "polarity-300": Recipe("polarity", MINILM, 3, n_train=300),
    "cuad": Recipe("cuad", E5, 0),
    "cuad-minilm": Recipe("cuad", MINILM, 0),
    "sotu": Recipe("sotu", MINILM, 0),
}


def read(folder: Path, recipe: Recipe) -> pd.DataFrame:
    if recipe.data_set == "sotu":
        addresses = load_addresses()
        return addresses.assign(split=addresses.is_valid.map({False: "train", True: "test"}))
    df = read_set(folder, recipe.data_set).rename(columns={"labels": "label"})
    if recipe.n_train:  # a user with so few documents has few to validate on, too
        kept = (("train", recipe.n_train), ("dev", recipe.n_train // 5), ("test", (df.split == "test").sum()))
        df = pd.concat(df[df.split == split].sample(n, random_state=0) for split, n in kept)
    return df


def score(wanted: pd.Series, found: Any) -> float:
    """Accuracy, or micro-F1 for lists of labels."""
    if not isinstance(wanted.iloc[0], list):
        return 100 * accuracy_score(wanted, found)
    flags = MultiLabelBinarizer().fit([*wanted, *found])
    return 100 * f1_score(flags.transform(wanted), flags.transform(found), average="micro")


def tf_idf(df: pd.DataFrame) -> float:
    """Logistic regression on words. For several labels, the threshold is chosen on the dev split."""
    train, dev, test = (df[df.split == split] for split in ("train", "dev", "test"))
    words, model = TfidfVectorizer(sublinear_tf=True, min_df=2).fit(train.text), LogisticRegression(C=10, max_iter=1000)
    if not isinstance(train.label.iloc[0], list):
        return score(
            test.label, model.fit(words.transform(train.text), train.label).predict(words.transform(test.text))
        )
    flags = MultiLabelBinarizer().fit(train.label)
    model = OneVsRestClassifier(model).fit(words.transform(train.text), flags.transform(train.label))
    on_dev, on_test = (model.predict_proba(words.transform(part.text)) for part in (dev, test))
    threshold = max(range(5, 100, 5), key=lambda t: score(dev.label, flags.inverse_transform(on_dev > t / 100)))
    return score(test.label, flags.inverse_transform(on_test > threshold / 100))


def trained(df: pd.DataFrame, recipe: Recipe, seed: int, **data: Any) -> LongDocLearner:
    set_seed(seed)
    known = df[df.split != "test"]
    dls = ChunkedTextDataLoaders.from_df(known, valid_col="split", arch=recipe.arch, **recipe.data | data)
    learn = longdoc_learner(dls, metrics=usual_metrics(target_of(dls.train_ds).kind), **recipe.learner)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(recipe.epochs, recipe.lr) if recipe.lr else learn.fine_tune(recipe.epochs)
    return learn


def report(folder: Path, name: str, seeds: list[int], start_only: bool, save: Path | None) -> None:
    df, scores = read(folder, RECIPES[name]), []
    test = df[df.split == "test"]
    for seed in seeds:
        start = process_time()
        learn = trained(df, RECIPES[name], seed, **{"max_chunks": 4} if start_only else {})
        seconds = process_time() - start
        if save:
            learn.save_pretrained(save / f"{name}-{seed}")
        with learn.no_bar():
            scores.append(score(test.label, learn.predict_df(test).prediction))
        dev = f", dev {100 * learn.final_record[-1]:.2f}" if len(learn.dls.valid_ds) else ""
        print(f"{name}, seed {seed}: test {scores[-1]:.2f}{dev}, {seconds:.0f} CPU seconds of training", flush=True)
    print(f"{name}, mean: {mean(scores):.2f}; TF-IDF: {tf_idf(df):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds polarity.jsonl.gz and cuad.jsonl.gz")
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--start-only", action="store_true", help="read the first four chunks, which are 504 tokens")
    parser.add_argument("--save", type=Path, help="a folder for the trained models")
    report(**vars(parser.parse_args()))
