"""What a reviewer meets: the promise of `review`, the passages, and the original files. `accuracy.py` calls these."""

import numpy as np
import pandas as pd

from longdoc_fastai import LongDocLearner


def review_figures(learn: LongDocLearner, test: pd.DataFrame, share: float) -> dict[str, float]:
    """How many answers and rows `review=share` marks, and how many of the other answers are right, in percent."""
    table, target = learn.predict_df(test.text, review=share), learn.target
    if target.choices:
        truths = pd.DataFrame(test.label.tolist(), test.index)
        right = [table[f"prediction_{name}"] == truths[name] for name in target.columns]
        marked = [table[f"needs_review_{name}"] for name in target.columns]
    elif target.has_threshold:

        def holding(column: pd.Series) -> np.ndarray:
            return np.array([[label in row for label in target.labels] for row in column])

        right, marked = holding(table.prediction) == holding(test.label), holding(table.labels_to_review)
    else:
        right, marked = table.prediction == test.label, table.needs_review
    right, marked = np.array(right), np.array(marked)
    found = {"answers marked": marked.mean(), "rows marked": table.needs_review.mean()}
    found["others right"] = np.nan if marked.all() else right[~marked].mean()
    return {f"{name} at {share}": 100 * value for name, value in found.items()}


def evidence_found(learn: LongDocLearner, test: pd.DataFrame) -> dict[str, float]:
    """How often the top chunk for a true answer, and the top passage of a right one, overlap a marked passage."""

    def overlaps(top: pd.Series, spans: list[tuple[int, int]]) -> bool:
        return any(start < top.end and top.start < end for start, end in spans)

    chunks, passages, lengths = [], [], []
    for row in test.itertuples():
        answers, found = learn.predict_df([row.text]).iloc[0], learn.evidence_df([row.text]).set_index("label")
        lengths += (found.end - found.start).tolist()
        for question, spans in row.evidence.items():
            if spans and (question, row.label[question]) in learn.target.pairs:
                chunks.append(overlaps(learn.explain(row.text, (question, row.label[question])).chunks.iloc[0], spans))
                if answers[f"prediction_{question}"] == row.label[question]:
                    passages.append(overlaps(found.loc[question], spans))
    shares = {"top chunk": 100 * np.mean(chunks), "top passage": 100 * np.mean(passages)}
    return shares | {"median passage": np.median(lengths)}
