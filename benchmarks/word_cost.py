"""The time that the other scorers and the folds add to a fit and to a prediction, with MiniLM on cuad."""

import argparse
from collections import Counter
from pathlib import Path
from time import process_time
from typing import Any

from accuracy import RECIPES, learner_for, read, remember_vectors, stored_vectors

from longdoc_fastai.learner import recording, tuning
from longdoc_fastai.scoring.blend import Blend

seconds: Counter[str] = Counter()


def time_calls(owner: Any, name: str) -> None:
    function = getattr(owner, name)

    def timed(*args: Any) -> Any:
        start, result = process_time(), function(*args)
        seconds[name] += process_time() - start
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds cuad.jsonl.gz")
    parser.add_argument("--vectors", type=Path, help="as for accuracy.py")
    options, recipe = parser.parse_args(), RECIPES["cuad-minilm"]
    learn = learner_for(options.folder, df := read(options.folder, recipe, 0), recipe)
    for owner, name in (recording, "fit_blend"), (tuning, "held_out_scores"), (Blend, "offsets"), (learn, "predict_df"):
        time_calls(owner, name)
    with stored_vectors(options.vectors, recipe.arch) as known, learn.no_bar(), learn.no_logging():
        remember_vectors(learn, known)
        learn.fine_tune(0)
        del learn.model.embed
        learn.predict_df(df[df.split == "test"][:5])
    print(f"Fit: words and weights {seconds['fit_blend']:.0f} s, held-out heads {seconds['held_out_scores']:.0f} s")
    print(f"Prediction: {seconds['offsets']:.2f} s of {seconds['predict_df']:.1f} s")
