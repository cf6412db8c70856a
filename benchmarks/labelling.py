"""A simulated reviewer labels ContractNLI from its true labels, through the widget's own code."""

import argparse
import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import numpy as np
import pandas as pd
from common import MINILM, read_set
from rivals import ABSENT

from longdoc_fastai import Labeller, set_seed
from longdoc_fastai.scoring.blend import _Fit


def answer_one(labeller: Labeller, df: pd.DataFrame) -> tuple[bool | None, float]:
    """Whether the reviewer had to search the document, if there is a passage to find; and the seconds of the click."""
    shown, row = labeller.widget.question, df.loc[labeller.widget.document["name"]]
    spans, marks, has_searched = row.evidence.get(shown["name"]) or [], [], None
    if spans:
        offered = [(one["start"], one["end"]) for one in shown["passages"]]
        hits = [(start, end) for start, end in offered if any(a < end and start < b for a, b in spans)]
        start, end = (hits or spans)[0]
        marks, has_searched = [row.text[start:end]], not hits
    click = {"action": "answer", "answer": shown["answers"].index(row.answers[shown["name"]]), "marks": marks}
    began = perf_counter()
    labeller.handle(click | {"step": shown["step"]})
    return has_searched, perf_counter() - began


def one_draw(df: pd.DataFrame, questions: dict[str, str], seed: int, arguments: Any) -> dict[str, float]:
    train, test = df[df.split == "train"].sample(200, random_state=seed), df[df.split == "test"]
    choices = sorted({answer for row in train.answers for answer in row.values()})
    assert ABSENT in choices
    with TemporaryDirectory() as folder:
        rows = train.iloc[np.arange(arguments.n_files or len(train)) % len(train)]
        rows = rows.set_axis([f"{number}.txt" for number in range(len(rows))])
        for name, text in rows.text.items():
            Path(folder, name).write_bytes(text.encode())

        began = perf_counter()
        labeller = Labeller(folder, questions, Path(folder, ".labels.csv"), answers=choices, arch=arguments.arch)
        found, clicks = {"seconds to open": perf_counter() - began}, []
        for _ in range(arguments.n_documents):
            for number in range(len(questions)):
                clicks.append(answer_one(labeller, rows))
                if number == 0 and not arguments.n_files:  # a person takes longer over the first question than the fit
                    labeller.wait(for_figures=False)
        labeller.wait()
        figures, seconds = labeller.widget.figures, [one for _, one in clicks]
        found |= {"median ms": 1000 * np.median(seconds), "slowest ms": 1000 * max(seconds)}
        if arguments.n_files:
            return found
        began = process_time()
        labeller._fit_finder()
        found["CPU seconds for the passages"] = process_time() - began
        set_seed(seed)
        learn = labeller.learner()

    corpus, began = learn.corpus, process_time()
    (fit := _Fit(corpus, learn._likelihood(corpus))).on(fit.training_set.rows)
    found["CPU seconds for one sentence scorer"] = process_time() - began
    table = learn.predict_df(test.text)
    true = np.mean([table[f"prediction_{name}"] == test.answers.str[name] for name in questions])
    low, high = figures["interval"]
    shares = {"searched": np.mean([one for one, _ in clicks if one is not None]), "test": true}
    shares |= {"shown": figures["score"], "low": low, "high": high, "interval holds": low <= true <= high}
    return found | {name: 100 * value for name, value in shares.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("--n-documents", type=int, default=20)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--arch", default=MINILM)
    parser.add_argument("--n-files", type=int, help="only time the clicks, without a pause, in a folder of so many")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    df = read_set(arguments.folder, "contractnli")
    questions = json.loads((arguments.folder / "contractnli_questions.json").read_bytes())
    draws = pd.DataFrame(one_draw(df, questions, seed, arguments) for seed in range(arguments.draws))
    print("\n" + pd.concat([draws, draws.mean().to_frame("mean").T]).round(1).T.to_string())
