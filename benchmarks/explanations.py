"""Whether an explanation's top chunks carry the prediction, on polarity's test split, and what it costs."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import repeat

import pandas as pd
from common import read_set, text_of

from longdoc_fastai import load_longdoc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds polarity.jsonl.gz")
parser.add_argument("model", help="a model that `accuracy.py DATA tiny --save FOLDER` has written")
args = parser.parse_args()
learn, rng, rows = load_longdoc(args.model), random.Random(0), []


def without(text: str, chunks: pd.DataFrame) -> str:
    for start, end in sorted(zip(chunks.start, chunks.end, strict=True), reverse=True):
        text = f"{text[:start]} {text[end:]}"
    return text


def seconds(work: Callable[[str], object], text: str) -> float:
    return median(repeat(lambda: work(text), number=1, repeat=3))


with learn.no_bar():
    for text in read_set(args.data, "polarity").query("split == 'test'").text:
        explanation = learn.explain(text)
        if len(chunks := explanation.chunks) > 3:
            # The shortened texts are cut and encoded anew, so this does not repeat the explanation's own arithmetic.
            shortened = [without(text, chunks[:2]), without(text, chunks.iloc[rng.sample(range(len(chunks)), 2)])]
            rows.append(explanation.value - learn.predict_df(shortened)[f"p_{explanation.label}"])
    top, chance = pd.DataFrame(rows).to_numpy().T
    print(f"Fall in the predicted class's probability, on {len(rows)} reviews of four chunks or more:")
    print(f"  top two chunks {top.mean():.3f}, two random ones {chance.mean():.3f}")
    print(f"  the top two take more away in {(top > chance).mean():.0%}")
    explaining, predicting = (seconds(work, text_of(100_000)) for work in (learn.explain, learn.predict))
    print(
        f"100,000 tokens: explain {explaining:.2f} s, predict {predicting:.2f} s, ratio {explaining / predicting:.2f}"
    )
