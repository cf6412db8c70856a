"""What the language-model step gains: tiny BERT reads polarity's 1,400 training reviews, and gets 100 labels."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from accuracy import RECIPES, learner_for, parts_alone, read

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_lm_learner, perplexity, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder, recipe = parser.parse_args().folder, RECIPES["polarity-tiny"]
with TemporaryDirectory() as path:
    set_seed(0)
    known = read(folder, recipe, 0).query("split != 'test'")
    lm = longdoc_lm_learner(
        ChunkedTextDataLoaders.from_df(known, path, valid_col="split", arch=recipe.arch, is_lm=True), metrics=perplexity
    )
    with lm.no_bar():
        print("Loss and perplexity before:", lm.validate())
        lm.fine_tune(2)
    lm.save_encoder("adapted")
    for is_adapted in (False, True):
        scores = []
        for seed in range(3):
            df = read(folder, replace(recipe, n_train=100), seed)
            set_seed(seed)
            learn = learner_for(folder, df, recipe, path=path)
            if is_adapted:
                learn.load_encoder("adapted")
            with learn.no_bar(), learn.no_logging():
                learn.fine_tune(3)
                scores.append(parts_alone(learn, df[df.split == "test"]))
        table = pd.DataFrame(scores)[["whole", "encoder", "words"]]
        print("adapted" if is_adapted else "as published", table.mean().round(2).to_dict(), table.to_numpy().tolist())
