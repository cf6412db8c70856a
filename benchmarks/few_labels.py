"""The test score, and how well the passages are found, with few labelled documents. It gives the README's curve."""

import argparse
import json
import warnings
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
from accuracy import remember_vectors, stored_vectors
from common import TINY_BERT
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import log_loss
from true_figures import table_of

from longdoc_fastai import ChunkedTextDataLoaders, find_passages, longdoc_learner, set_seed
from longdoc_fastai.reports.evaluation import Scores
from longdoc_fastai.scoring.blend import SentenceScorer


def drawn(df: pd.DataFrame, n_train: int, seed: int) -> pd.DataFrame:
    """Out of a fixed hundred training documents."""
    train = df[df.split == "train"]
    pool = train.iloc[np.random.RandomState(0).permutation(len(train))[:100]]
    return pool.iloc[np.random.RandomState(seed).permutation(len(pool))[:n_train]]


def with_truth(passages: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """`passages`, with whether their question has evidence in their document, and whether they overlap it."""
    spans = [test.evidence[row.document].get(row.label, []) for row in passages.itertuples()]
    hits = [
        any(a < row.end and row.start < b for a, b in own)
        for row, own in zip(passages.itertuples(), spans, strict=True)
    ]
    return passages.assign(has_evidence=list(map(bool, spans)), is_true=hits)


def passage_figures(passages: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    passages = with_truth(passages, test)
    n_marked = sum(bool(spans) for row in test.evidence for spans in row.values())
    by_answer = passages[passages.has_evidence].groupby(["document", "label"], sort=False).is_true
    found = {"top three": by_answer.any().sum() / n_marked, "top one": by_answer.first().sum() / n_marked}
    likely = passages[passages.p_evidence >= 0.2]
    found |= {"said true": likely.p_evidence.mean(), "are true": likely.is_true.mean()}
    return {name: 100 * value for name, value in found.items()}


def evidence_inputs(learn: Any, test: pd.DataFrame) -> pd.DataFrame:
    """For the three best passages of each answer, what `p_evidence` is made of. Each is found with a unit weight."""
    calibration, found = learn.model.blend.finder.calibration, []
    earlier = calibration.copy()
    for weights in ([50, 0, 0], [0, 1, 0], [0, 0, 1]):
        calibration[:] = weights
        found.append(learn.evidence_df(test.text, top=3, nearest=True))
    calibration[:] = earlier
    present, score, behind = (one.p_evidence for one in found)
    clues = {"one": 1.0, "score": logit(score / present), "behind": logit(behind / present)}
    return pd.DataFrame(clues | {"present": present, "is_true": with_truth(found[0], test).is_true}).dropna()


def fitted_constants(tables: list[pd.DataFrame]) -> np.ndarray:
    """The `WITHOUT_MARKS` with the lowest mean log loss over the `tables` of `evidence_inputs`."""

    def loss(weights: np.ndarray) -> float:
        said = [expit(one.iloc[:, :3] @ weights) * one.present for one in tables]
        return np.mean([log_loss(one.is_true, p.clip(0, 1)) for one, p in zip(tables, said, strict=True)])

    return minimize(loss, np.ones(3), method="Nelder-Mead").x


def one_draw(table: Any, n_train: int, seed: int, known: dict[bytes, Any], arguments: Any) -> dict[str, float]:
    df, data, options = table
    test, data = df[df.split == arguments.split], data | arguments.data
    if arguments.marks:
        data["evidence_col"] = "evidence"
    set_seed(seed)
    dls = ChunkedTextDataLoaders.from_df(drawn(df, n_train, seed), valid_pct=0, arch=arguments.arch, **data)
    learn = longdoc_learner(dls, **options)
    remember_vectors(learn, known)
    learn.remove_cb(learn.progress)
    with learn.no_logging():
        learn.fine_tune(0)

    def score() -> float:
        _, true, given = learn.get_preds(dl=learn.dls.test_dl(test, with_labels=True), with_decoded=True)
        return 100 * Scores(learn.target, given.numpy(), true.numpy()).summary()[learn.target.metric]

    found = {"score": score()}
    if arguments.passages:
        found |= passage_figures(learn.evidence_df(test.text, top=3, nearest=True), test)
    if arguments.clues:
        evidence_inputs(learn, test).to_csv(arguments.clues / f"{arguments.name}-{n_train}-{seed}.csv", index=False)
    if arguments.parts:
        corpus, start = learn.corpus, process_time()
        SentenceScorer.fit(corpus, learn._likelihood(corpus), False)
        found["seconds for the sentences"] = process_time() - start
        learn.model.blend = None
        found["encoder alone"] = score()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", choices=["contractnli", "opp115"])
    parser.add_argument("--n-train", type=int, nargs="*", default=[10, 20, 50], help="0 is find_passages")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--arch", default=TINY_BERT)
    parser.add_argument("--no-marks", dest="marks", action="store_false")
    parser.add_argument("--passages", action="store_true", help="also check the three best passages")
    parser.add_argument(
        "--parts", action="store_true", help="also score the encoder alone, and time the sentence scorer"
    )
    parser.add_argument("--clues", type=Path, help="a folder that gathers passages, to fit the constants of p_evidence")
    parser.add_argument("--data", type=json.loads, default={}, help="other options of from_df, as JSON")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps the frozen encoder's vectors between runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = df, data, options = table_of(arguments.folder, arguments.name)
    with stored_vectors(arguments.vectors, arguments.arch) as known:
        for n_train in arguments.n_train:
            if n_train:
                draws = pd.DataFrame(
                    one_draw(table, n_train, seed, known, arguments) for seed in range(arguments.draws)
                )
            else:
                test, questions = df[df.split == arguments.split], options.get("descriptions") or data["vocab"]
                draws = pd.DataFrame([passage_figures(find_passages(test.text, questions), test)])
            print(arguments.name, n_train, draws.mean().round(1).to_dict(), flush=True)
    if arguments.clues:
        print(
            "Constants for all that it holds:", fitted_constants(list(map(pd.read_csv, arguments.clues.glob("*.csv"))))
        )
