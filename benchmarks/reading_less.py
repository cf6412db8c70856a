"""Two ways to read less in later epochs, which the library doesn't have: tiny BERT on ContractNLI's dev split."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from accuracy import RECIPES, learner_for, read, test_scores

from longdoc_fastai import set_seed
from longdoc_fastai.model import two_passes
from longdoc_fastai.model.vector_cache import chunk_key


class KeptVectors(two_passes._SampledPasses):
    """Reads afresh the quarter of the chunks whose last gradient was largest, and a quarter of the others."""

    known: dict[bytes, tuple[torch.Tensor, float]] = {}

    def forward(self, keep_graph: bool) -> torch.Tensor:
        self.keys = list(map(chunk_key, self.all.chunks.numpy()))
        kept = [self.known.get(key, (torch.zeros(self.all.width), np.inf)) for key in self.keys]
        self.vectors, sizes = torch.stack([vector for vector, _ in kept]), np.array([size for _, size in kept])
        fresh = (sizes >= np.quantile(sizes, 0.75, method="higher")) | (np.random.rand(len(sizes)) < 0.25)
        with self.repeatable():
            self.vectors[fresh] = self.make_passes(self.all.chunks[fresh]).forward(keep_graph=False)
        return self.vectors.clone()

    def backward(self, wanted: torch.Tensor, parameters: Sequence[torch.Tensor]) -> Any:
        self.known.update(zip(self.keys, zip(self.vectors, wanted.norm(dim=1).tolist(), strict=True), strict=True))
        return super().backward(wanted, parameters)


def dev_accuracy(folder: Path, way: str, epochs: int, seed: int) -> float:
    recipe = RECIPES["contractnli-tiny-eighth"]
    recipe = replace(recipe, learner=recipe.learner | {"words": False}, n_train=150)
    set_seed(seed)
    learn = learner_for(folder, read(folder, recipe, seed), recipe)
    if way == "kept lower layers":  # freezing them gives the same model as keeping their output
        learn.unfreeze = lambda: learn.freeze_to(-2)
    KeptVectors.known.clear()
    keeping = patch.object(two_passes, "_SampledPasses", KeptVectors) if way == "kept vectors" else nullcontext()
    with keeping, learn.no_bar(), learn.no_logging():
        learn.fine_tune(epochs, keep_better=False)
        return test_scores(learn, read(folder, replace(recipe, n_train=None), seed).query("split == 'dev'"))[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--seeds", type=int, nargs="+", default=[0])
options = parser.parse_args()
# In forward passes of the encoder, a backward pass counting two: 3 x 1.375; 1.375 + 3 x 0.81; 1.19 + 4 x 0.69.
for way, epochs in {"all afresh": 3, "kept vectors": 4, "kept lower layers": 5}.items():
    scores = [dev_accuracy(options.folder, way, epochs, seed) for seed in options.seeds]
    print(f"{way}, {epochs} epochs: {np.mean(scores):.2f} {np.round(scores, 2)}", flush=True)
