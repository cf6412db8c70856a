"""Test scores of the library, and of each of its parts alone. Each recipe was chosen without the test split."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import MINILM, TINY_BERT, read_set
from rivals import ABSENT, per_chunk, rival_score, score, whole_document

from longdoc_fastai import ChunkedTextDataLoaders, LongDocLearner, ResumeCallback, longdoc_learner, set_seed
from longdoc_fastai.demo import load_addresses
from longdoc_fastai.learner.losses import usual_metrics
from longdoc_fastai.model.classifier import ChunkedClassifier, chunk_key
from longdoc_fastai.scoring.likelihood import best_threshold, calibration_error
from longdoc_fastai.text.chunks import Chunker, Sections


@dataclass(frozen=True)
class Recipe:
    """A data set, and how to train on it."""

    data_set: str
    arch: str
    epochs: int
    data: dict[str, Any] = field(default_factory=dict)
    learner: dict[str, Any] = field(default_factory=dict)
    n_train: int | None = None


MARKS = {"evidence_col": "evidence"}
RECIPES = {
    "contractnli": Recipe("contractnli", MINILM, 0),
    "contractnli-marks": Recipe("contractnli", MINILM, 0, data=MARKS),
    "cuad-minilm": Recipe("cuad", MINILM, 0),
    "contractnli-tiny": Recipe("contractnli", TINY_BERT, 3, data={"bs": 4}),
    "contractnli-tiny-eighth": Recipe("contractnli", TINY_BERT, 3, data={"bs": 4}, learner={"backprop_frac": 0.125}),
    "sotu": Recipe("sotu", MINILM, 0),
    "polarity-minilm": Recipe("polarity", MINILM, 0),
    "opp115": Recipe("opp115", TINY_BERT, 0),
    "echr": Recipe("echr_importance", TINY_BERT, 0),
    "swecore": Recipe("swecore", TINY_BERT, 0),
    "allsides": Recipe("allsides", TINY_BERT, 0),
    "allsides-outlets": Recipe("allsides", TINY_BERT, 0, data={"group_col": "source"}),
    "polarity-tiny": Recipe("polarity", TINY_BERT, 3),
}


def read(folder: Path, recipe: Recipe, seed: int) -> pd.DataFrame:
    if recipe.data_set == "sotu":
        addresses = load_addresses()
        df = addresses.assign(split=addresses.is_valid.map({False: "train", True: "test"})).drop(columns="is_valid")
    else:
        df = read_set(folder, recipe.data_set).rename(columns={"labels": "label", "answers": "label"})
    if recipe.n_train:  # a user with so few documents has few to validate on, too
        kept = (("train", recipe.n_train), ("dev", recipe.n_train // 5), ("test", len(df)))
        df = pd.concat(df[df.split == split].sample(frac=1, random_state=seed)[:n] for split, n in kept)
    return df


def learner_for(folder: Path, df: pd.DataFrame, recipe: Recipe, **data: Any) -> LongDocLearner:
    known, options = df[df.split != "test"], dict(recipe.learner)
    if recipe.data_set == "contractnli":
        answers = pd.DataFrame(known.label.tolist(), known.index)
        known, vocab = known.join(answers), {name: sorted(set(answers[name])) for name in answers}
        data |= {"label_col": list(answers), "absent": ABSENT, "vocab": vocab}
        options["descriptions"] = json.loads((folder / "contractnli_questions.json").read_bytes())
    elif isinstance(known.label.iloc[0], list):
        data["vocab"] = sorted(set(df.label.explode().dropna()))
    dls = ChunkedTextDataLoaders.from_df(known, valid_col="split", arch=recipe.arch, **recipe.data | data)
    return longdoc_learner(dls, metrics=usual_metrics(dls.corpus.target.kind), **options)


_TOKENS: dict[Any, Any] = {}


def _cut_once(chunker: Chunker, settings: bytes, text: Sections) -> Any:
    if (settings, text) not in _TOKENS:
        _TOKENS[settings, text] = Chunker.cut_cleaned(chunker, text)
    return _TOKENS[settings, text]


def remember_vectors(learn: LongDocLearner, known: dict[bytes, np.ndarray]) -> None:
    """Have an encoder that no longer changes read each chunk once, and its tokenizer each text."""
    embed = learn.model.embed
    learn.chunker.cut_cleaned = partial(_cut_once, learn.chunker, learn.chunker.fingerprint())

    def look_up(chunks: torch.Tensor) -> torch.Tensor:
        keys = list(map(chunk_key, chunks.cpu().numpy()))
        if new := {key: i for i, key in enumerate(keys) if key not in known}:
            known.update(zip(new, embed(chunks[list(new.values())]).cpu().numpy(), strict=True))
        return torch.from_numpy(np.stack([known[key] for key in keys])).to(learn.dls.device)

    learn.model.embed = look_up


@contextmanager
def stored_vectors(folder: Path | None, arch: str) -> Iterator[dict[bytes, np.ndarray]]:
    file = folder / f"{Path(arch).name}.npz" if folder else None
    stored = dict(np.load(file)) if file and file.exists() else {"keys": [], "vectors": []}
    yield (known := dict(zip(map(bytes, stored["keys"]), stored["vectors"], strict=True)))
    if file and len(known) > len(stored["keys"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, keys=np.array(list(known), "V16"), vectors=np.stack(list(known.values())))


def test_scores(learn: LongDocLearner, test: pd.DataFrame) -> tuple[float, float]:
    """The score and the calibration error, in percent."""
    table, target = learn.predict_df(test.text), learn.target
    if target.choices:
        found = table[[f"prediction_{name}" for name in target.columns]].set_axis(target.columns, axis=1)
        sure = [table.iloc[:, len(target.columns) :].to_numpy()[:, group].max(axis=1) for group in target.groups]
        right = found.to_numpy() == pd.DataFrame(test.label.tolist())[target.columns].to_numpy()
        return score(test.label, found.to_dict("records")), _error(np.stack(sure, axis=1), right)
    sure = table[[f"p_{label}" for label in target.labels]].to_numpy()
    if target.has_threshold:
        right = np.array([[label in row for label in target.labels] for row in test.label])
        return score(test.label, table.prediction), _error(sure, right)
    return score(test.label, table.prediction), _error(sure.max(axis=1), (table.prediction == test.label).to_numpy())


def _error(sure: np.ndarray, right: np.ndarray) -> float:
    return 100 * calibration_error(torch.tensor(sure.ravel()), torch.tensor(right.ravel()))


def parts_alone(learn: LongDocLearner, test: pd.DataFrame) -> dict[str, float]:
    """The scores of the blend and of each part, which gets a threshold of its own from the dev split."""
    found, blend = dict(zip(("whole", "error"), test_scores(learn, test), strict=True)), learn.model.blend
    threshold = learn.threshold if learn.target.has_threshold else None
    for name, part in {"encoder": None, "words": blend.without_encoder()}.items() if blend else ():
        learn.model.blend = part
        if threshold:
            learn.threshold = best_threshold(*(one.as_subclass(torch.Tensor) for one in learn.get_preds()))
        found[name], found[f"{name} error"] = test_scores(learn, test)
    learn.model.blend = blend
    if threshold:
        learn.threshold = threshold
    return found


def run(folder: Path, recipe: Recipe, seed: int, known: dict[bytes, np.ndarray], options: Any) -> dict[str, float]:
    df, is_frozen = read(folder, recipe, seed), not recipe.epochs
    df = df.drop(df[df.split == "test"].sample(frac=1, random_state=0).index[options.n_test or len(df) :])
    set_seed(seed)
    learn = learner_for(folder, df, recipe, **{"max_chunks": 4} if options.start_only else {})
    if is_frozen:
        remember_vectors(learn, known)
    if options.resume:
        learn.add_cb(ResumeCallback(options.resume / f"{options.name}-{seed}"))
    with learn.no_bar(), nullcontext() if options.resume else learn.no_logging():
        start = process_time()
        learn.fine_tune(recipe.epochs)
        found = {"CPU seconds": process_time() - start}
        if learn.dls.valid.n:
            found["said"] = 100 * learn.evaluate().summary[learn.target.metric]
        if options.save:
            learn.save_pretrained(options.save / f"{options.name}-{seed}")
        if not is_frozen:
            remember_vectors(learn, {})
        found |= parts_alone(learn, df[df.split == options.split])
    print(f"seed {seed}:", ", ".join(f"{name} {value:.2f}" for name, value in found.items()), flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--n-train", type=int, nargs="+", default=[None], help="draw so many training documents")
    parser.add_argument("--n-test", type=int, help="draw so many test documents, for a slow encoder")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--start-only", action="store_true", help="read the first four chunks, which are 504 tokens")
    parser.add_argument("--rivals", action="store_true", help="also score the models with no encoder")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps a frozen encoder's vectors between runs")
    parser.add_argument("--save", type=Path, help="a folder for the trained models")
    parser.add_argument("--resume", type=Path, help="a folder for checkpoints, from which a killed run goes on")
    parser.add_argument("--arch", help="another encoder, with the pooling and the prompt that it names")
    parser.add_argument("--lr", type=float, help="the learner's rate, in place of its default")
    parser.add_argument("--bf16", action="store_true", help="run the encoder in bf16, which is quick on a CPU with AMX")
    options = parser.parse_args()
    chosen = RECIPES[options.name]
    if options.arch:
        chosen = replace(chosen, arch=options.arch, data=chosen.data | {"chunk_len": 128})
        chosen = replace(chosen, learner=chosen.learner | {"chunk_pool": "auto"})
    if options.lr:
        chosen = replace(chosen, learner=chosen.learner | {"lr": options.lr})
    if options.bf16:  # `to_bf16` acts on CUDA alone
        ChunkedClassifier.embed_padded = torch.autocast("cpu", cache_enabled=False)(ChunkedClassifier.embed_padded)
    with stored_vectors(options.vectors, chosen.arch) as known:
        for n_train in options.n_train:
            recipe = replace(chosen, n_train=n_train)
            means = pd.DataFrame([run(options.folder, recipe, seed, known, options) for seed in options.seeds]).mean()
            print(options.name, n_train or "all", "mean:", means.round(2).to_dict(), flush=True)
    for rival in (whole_document, per_chunk) if options.rivals else ():
        print(f"{rival.__name__}: {rival_score(rival, read(options.folder, recipe, 0)):.2f}", flush=True)
