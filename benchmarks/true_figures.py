"""Is what a model says of itself true? It learns from a few documents, reports by folds, and answers the others."""

import argparse
import json
import warnings
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
from accuracy import remember_vectors, stored_vectors
from common import TINY_BERT, read_set
from rivals import ABSENT

from longdoc_fastai import ChunkedTextDataLoaders, LongDocLearner, longdoc_learner, set_seed
from longdoc_fastai.reports.evaluation import Scores


def table_of(folder: Path, name: str) -> tuple[pd.DataFrame, dict[str, Any], dict[str, Any]]:
    """All rows of a set, and the options of its data and its learner."""
    df = read_set(folder, name).rename(columns={"labels": "label"})
    if name == "contractnli":
        answers = pd.DataFrame(df.answers.tolist(), df.index)
        data = {"label_col": list(answers), "absent": ABSENT, "vocab": {q: sorted(set(answers[q])) for q in answers}}
        return (
            df.join(answers),
            data,
            {"descriptions": json.loads((folder / "contractnli_questions.json").read_bytes())},
        )
    return df, {"vocab": sorted(set(df.label.explode().dropna()))}, {}


def fitted(df: pd.DataFrame, data: dict[str, Any], options: dict[str, Any], known: dict[bytes, Any]) -> LongDocLearner:
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, valid_pct=0, arch=TINY_BERT, **data), **options)
    remember_vectors(learn, known)
    learn.remove_cb(learn.progress)
    with learn.no_logging():
        learn.fine_tune(0)
    return learn


def review_by_kind(
    learn: LongDocLearner, outputs: np.ndarray, given: np.ndarray, true: np.ndarray, share: float
) -> dict[str, float]:
    """Of the answers that `review=share` doesn't flag: their share, and how many are right, for each kind."""
    target, review = learn.target, learn.predictor.reviewer(share)
    withheld = target.are_withheld(given, review.outlook.usual)
    unflagged = ~review.outlook.cuts.flags(target.confidences(outputs, given), withheld)
    right = target.are_right(given, true)[0]
    found = {"unflagged": unflagged.mean(), "said missed": review.outlook.missed or 0}
    found["missed"] = (withheld & unflagged & ~right).sum() / (~target.are_withheld(true, review.outlook.usual)).sum()
    for name, kind in {"given": unflagged & ~withheld, "withheld": unflagged & withheld}.items():
        found[f"{name} right"] = right[kind].mean() if kind.any() else np.nan
    return {f"{name} at {share}": value for name, value in found.items()}


def one_draw(table: Any, n_train: int, draw: int, known: dict[bytes, Any]) -> dict[str, float]:
    df, data, options = table
    df = df.sample(frac=1, random_state=draw)
    set_seed(draw)
    start = process_time()
    learn = fitted(df[:n_train], data, options, known)
    seconds, target = process_time() - start, learn.target
    said = learn.evaluate().comparison.loc[target.metric]

    # Every other row counts, near copies of the training rows too, as they would in use.
    rest = learn.dls.test_dl(df[n_train : n_train + 600], with_labels=True)
    outputs, true, given = (part.numpy() for part in learn.get_preds(dl=rest, with_decoded=True))
    true = true.reshape(len(true), -1)
    truth = Scores(target, given, true).summary()[target.metric]
    found = {"said": said.model, "true": truth, "low": said.low, "high": said.high, "seconds": seconds}
    for share in (0.9, 0.95):
        found |= review_by_kind(learn, outputs, given, true, share)
    return found


def summary_of(draws: pd.DataFrame) -> dict[str, float]:
    gap = 100 * (draws.said - draws.true)
    found = {"draws": len(draws), "true": 100 * draws.true.mean(), "said - true": gap.mean(), "its error": gap.sem()}
    found["interval holds"] = 100 * draws.true.between(draws.low, draws.high).mean()
    for share in (0.9, 0.95):
        for kind in ("given", "withheld"):
            found[f"{kind} met at {share}"] = 100 * (draws[f"{kind} right at {share}"].fillna(1) >= share).mean()
        found[f"unflagged at {share}"] = 100 * draws[f"unflagged at {share}"].mean()
    return {name: round(float(value), 1) for name, value in found.items()}


def planted(table: Any, draw: int, known: dict[bytes, Any]) -> float:
    """The share of 5% wrong labels that are among as many most doubtful rows."""
    df, data, options = table
    df = df.sample(frac=1, random_state=draw)
    wrong = df.index[: len(df) // 20]
    df.loc[wrong, "label"] = df.label[wrong].map(dict(zip(data["vocab"], data["vocab"][::-1], strict=True)))
    return float(np.isin(fitted(df, data, options, known).doubtful_labels().index[: len(wrong)], wrong).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", choices=["contractnli", "opp115", "polarity", "cuad"])
    parser.add_argument("--n-train", type=int, nargs="*", default=[20, 50, 200])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--planted", action="store_true", help="also look for wrong labels, on polarity")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps the frozen encoder's vectors between runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = table_of(arguments.folder, arguments.name)
    with stored_vectors(arguments.vectors, TINY_BERT) as known:
        for n_train in arguments.n_train:
            draws = []
            for draw in range(arguments.draws):
                draws.append(one_draw(table, n_train, draw, known))
                print(
                    f"  {n_train}:", json.dumps({name: round(float(x), 4) for name, x in draws[-1].items()}), flush=True
                )
            print(arguments.name, n_train, summary_of(pd.DataFrame(draws)), flush=True)
        if arguments.planted:
            print("planted:", [round(planted(table, draw, known), 2) for draw in range(3)])
