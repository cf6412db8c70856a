"""A small trained learner for each kind of target."""

import random
from functools import cache

import pandas as pd
from helpers import CUES, FILLER, make_quick_learner

from longdoc_fastai import RegressionBlock

KINDS = {
    "single": {},
    "multi": {"label_col": "tags", "label_delim": ";"},
    "flags": {"label_col": CUES},
    "questions": {"label_col": ["label", "shade"], "absent": "none"},
    "regression": {"label_col": ["red", "size"], "y_block": RegressionBlock()},
}


def noisy_df(n, seed=0):
    """Sentences of filler, and some with a cue. One label in ten is drawn at random."""
    rng, rows = random.Random(seed), []
    for i in range(n):
        cues = rng.sample(CUES, rng.choice([1, 1, 1, 2]))
        sentences = [" ".join(rng.choices(FILLER[:8], k=5)) for _ in range(rng.randint(1, 6))] + [
            f"w1 {cue} w2" for cue in cues
        ]
        rng.shuffle(sentences)
        cues = [rng.choice(CUES)] if rng.random() < 0.1 else cues
        row = {"text": " . ".join(sentences) + " .", "label": cues[0], "tags": ";".join(cues), "size": len(sentences)}
        row["shade"] = None if i % 7 == 0 else "dark" if "blue" in cues else "none"
        rows.append(row | {cue: int(cue in cues) for cue in CUES} | {"is_valid": i >= 60})
    return pd.DataFrame(rows)


@cache
def trained(arch, kind, **options):
    learn = make_quick_learner(arch, noisy_df(180), KINDS[kind] | {"bs": 16}, **options)
    learn.fine_tune(0, 1e-2, freeze_epochs=1)
    return learn
