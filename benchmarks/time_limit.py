"""`longdoc train --time-limit` with its defaults: how long it takes, what it chooses, and its test score."""

import argparse
import subprocess
import sys
from pathlib import Path
from time import monotonic

import pandas as pd
from common import read_set
from rivals import ABSENT, score

LONGDOC = [sys.executable, "-m", "longdoc_fastai.cli"]


def training_table(folder: Path, df: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The training and dev rows as a user's table, and the options that it needs."""
    known, options = df[df.split != "test"], ["--valid-col", "split"]
    if "evidence" in known:
        options += ["--evidence-col", "evidence"]
    if isinstance(known.label.iloc[0], dict):
        answers = pd.DataFrame(known.label.tolist(), known.index)
        options += ["--absent", ABSENT, "--descriptions", str(folder / "contractnli_questions.json")]
        options += [word for name in answers for word in ("--label-col", name)]
        known = known.drop(columns="label").join(answers)
    return known, options


def answers_in(file: Path, like: object) -> list[object]:
    table = pd.read_json(file, lines=True, dtype=False)
    if isinstance(like, dict):
        return [{name: row[f"prediction_{name}"] for name in like} for row in table.to_dict("records")]
    return [one if isinstance(like, list) else type(like)(one) for one in table.prediction]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", help="of the set")
    parser.add_argument("--limit", default="20m")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the tables and the model")
    options = parser.parse_args()
    df = read_set(options.folder, options.name).rename(columns={"labels": "label", "answers": "label"})
    work, test = options.work / f"{options.name}-{options.limit}", df[df.split == "test"]
    work.mkdir(parents=True, exist_ok=True)
    table, flags = training_table(options.folder, df)
    table.to_json(work / "train.jsonl", orient="records", lines=True)
    test[["text"]].to_json(work / "test.jsonl", orient="records", lines=True)
    start, model = monotonic(), str(work / "model")
    train = ["train", str(work / "train.jsonl"), "--out", model, "--time-limit", options.limit, *flags]
    subprocess.run([*LONGDOC, *train], check=True)
    minutes, out = (monotonic() - start) / 60, work / "answers.jsonl"
    print(f"{options.name}: {minutes:.1f} minutes of {options.limit}", flush=True)
    subprocess.run([*LONGDOC, "predict", model, str(work / "test.jsonl"), "--out", str(out)], check=True)
    print(f"{options.name}: a test score of {score(test.label, answers_in(out, test.label.iloc[0])):.1f}")
