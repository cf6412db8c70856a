"""What a reviewer meets: the promise of `review`, the passages, and the original files. `accuracy.py` calls these."""

import numpy as np
import pandas as pd

from longdoc_fastai import LongDocLearner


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


def review_figures(learn: LongDocLearner, test: pd.DataFrame, share: float) -> dict[str, float]:
    """`review_by_kind` for the rows of `test`, in percent."""
    if learn.target.choices:
        test = test.join(pd.DataFrame(test.label.tolist(), test.index))
    dl = learn.dls.test_dl(test, with_labels=True)
    outputs, true, given = (part.numpy() for part in learn.get_preds(dl=dl, with_decoded=True))
    found = review_by_kind(learn, outputs, given, true.reshape(len(true), -1), share)
    return {name: 100 * value for name, value in found.items()}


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
