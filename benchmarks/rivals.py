"""Models with no encoder, to compare with. Settings and thresholds are chosen on the dev split, if there is one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from torch.nn import functional as F

ABSENT = "not mentioned"


def score(wanted: Any, found: Any) -> float:
    """Accuracy, also over dicts of answers; or micro-F1 for lists of labels."""
    wanted, found = list(wanted), list(found)
    if isinstance(wanted[0], list):
        flags = MultiLabelBinarizer().fit([*wanted, *found])
        return 100 * f1_score(flags.transform(wanted), flags.transform(found), average="micro")
    if isinstance(wanted[0], dict):
        return 100 * np.mean(
            [row[name] == given[name] for row, given in zip(wanted, found, strict=True) for name in row]
        )
    return 100 * np.mean(np.array(wanted) == np.array(found))


def _flags(label: Any) -> list[Any]:
    if isinstance(label, dict):
        return [f"{question}\t{answer}" for question, answer in label.items() if answer != ABSENT]
    return label if isinstance(label, list) else [label]


def _decoded(probabilities: np.ndarray, names: list[str], like: Any, cut: float) -> Iterator[Any]:
    for row in probabilities:
        given = [names[i] for i in row.argsort() if row[i] > cut]
        if isinstance(like, dict):
            yield dict.fromkeys(like, ABSENT) | dict(name.split("\t") for name in given)
        else:
            yield given if isinstance(like, list) else names[row.argmax()]


def whole_document(train: pd.Series, y: np.ndarray, others: list[pd.Series]) -> Iterator[list[np.ndarray]]:
    """Logistic regression on the TF-IDF of words and word pairs."""
    words = TfidfVectorizer(sublinear_tf=True, min_df=2, ngram_range=(1, 2))
    x, rest = words.fit_transform(train), [words.transform(texts) for texts in others]
    for c in (100, 10):
        model = OneVsRestClassifier(LogisticRegression(C=c, solver="liblinear", dual=True)).fit(x, y)
        yield [model.predict_proba(part) for part in rest]


def per_chunk(train: pd.Series, y: np.ndarray, others: list[pd.Series]) -> Iterator[list[np.ndarray]]:
    """A linear score for each run of 96 words, and the soft maximum over a document's."""
    words, parts = TfidfVectorizer(binary=True, min_df=5, ngram_range=(1, 2), dtype=np.float32), []
    for texts in [train, *others]:
        chunks = [[" ".join(one[i : i + 96]) for i in range(0, len(one) or 1, 96)] for one in texts.str.split()]
        read = words.transform if parts else words.fit_transform
        parts.append((read([chunk for some in chunks for chunk in some]), list(map(len, chunks))))

    def fitted(penalty: float) -> list[np.ndarray]:
        weights = torch.zeros(parts[0][0].shape[1], y.shape[1])
        bias = torch.full((y.shape[1],), -float(np.log(np.mean(parts[0][1]))))

        def pooled(x: Any, sizes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            scores = (torch.from_numpy(x @ weights.numpy()) + bias).requires_grad_()
            return scores, torch.stack([some.logsumexp(dim=0) for some in scores.split(sizes)])

        def find_gradient() -> torch.Tensor:
            scores, documents = pooled(*parts[0])
            loss = F.binary_cross_entropy_with_logits(documents, torch.tensor(y).float(), reduction="sum")
            (gradient,) = torch.autograd.grad(loss, scores)
            weights.grad = torch.from_numpy(parts[0][0].T @ gradient.numpy()) + penalty * weights
            bias.grad = gradient.sum(dim=0)
            return loss.detach() + penalty / 2 * weights.square().sum()

        torch.optim.LBFGS([weights, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe").step(
            find_gradient
        )
        return [pooled(*part)[1].sigmoid().detach().numpy() for part in parts[1:]]

    return map(fitted, (0.03, 0.1))


def rival_score(rival: Any, df: pd.DataFrame) -> float:
    """The test score of `rival`."""
    train, dev, test = (df[df.split == split] for split in ("train", "dev", "test"))
    flags, like = MultiLabelBinarizer(), train.label.iloc[0]
    y, dev = flags.fit_transform(map(_flags, train.label)), dev if len(dev) else train
    names, fits = list(flags.classes_), list(rival(train.text, y, [dev.text, test.text]))
    tried = [(fit, cut / 100) for fit in fits for cut in range(5, 100, 5)]
    fit, cut = max(tried, key=lambda one: score(dev.label, _decoded(one[0][0], names, like, one[1])))
    return score(test.label, _decoded(fit[1], names, like, cut))
