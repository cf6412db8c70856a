"""A simulated analyst follows the labelling guide through three rounds of workbooks, on ContractNLI's 61 files.

The answers come from the set's true labels. The true score is that on its test split.
"""

import argparse
import json
import random
import re
import shutil
import warnings
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from click.testing import CliRunner
from common import TINY_BERT, read_set
from openpyxl import load_workbook

from longdoc_fastai import load_longdoc
from longdoc_fastai.cli.app import main


def longdoc(*arguments: Any) -> None:
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert not result.exit_code, result.output


def words_of(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], words[3:], strict=False))


def check_from_the_top(workbook: str, agreements: pd.DataFrame, n_documents: int) -> None:
    """Answer every question of the first open documents, and mark the passage that shows it, if that is offered."""
    book, begun = load_workbook(workbook), set()
    header, *rows = book["Answers"].iter_rows()
    for row in rows:
        cells = {title.value: cell for title, cell in zip(header, row, strict=True)}
        name, question = cells["file"].value, cells["question"].value
        if cells["checked"].value or len(begun | {name}) > n_documents:
            continue
        begun.add(name)
        agreement = agreements.loc[name]
        cells["answer"].value, cells["checked"].value = agreement.answers[question], "x"
        true = words_of(" ".join(agreement.text[start:end] for start, end in agreement.evidence.get(question) or []))
        shared = [len(words_of(passage) & true) for passage in (cells["passage"].value or "").split("\n\n")]
        if max(shared) >= 5:
            cells["mark"].value = 1 + int(np.argmax(shared))
    book.save(workbook)


def one_draw(df: pd.DataFrame, seed: int, arguments: Any) -> list[dict[str, float]]:
    wordings = json.loads((arguments.folder / "contractnli_questions.json").read_bytes())
    questions, test = random.Random(seed).sample(sorted(wordings), 5), df[df.split == "test"]
    Path("questions.json").write_text(json.dumps({name: wordings[name] for name in questions}))
    agreements = df[df.split == "dev"].set_index("file")
    Path("contracts").mkdir()
    for name in agreements.index:  # the random order goes by the names
        shutil.copy(arguments.folder / "contractnli_files" / name, f"contracts/{seed} {name}")
    agreements, tables, found = agreements.rename(lambda name: f"{seed} {name}"), [], []

    longdoc("start", "contracts", "--questions", "questions.json", "--out", "1.xlsx")
    for number in (1, 2, 3):
        check_from_the_top(f"{number}.xlsx", agreements, arguments.n_documents)
        tables.append(f"{number}.xlsx")
        longdoc("train", *tables, "--folder", "contracts", "--out", "model", "--arch", arguments.arch, "--epochs", 0)
        report = re.search(r"gets (\d+)% of the answers right", Path("model/report.html").read_text(encoding="utf-8"))
        table = load_longdoc("model").predict_df(test.text)
        true = 100 * np.mean([table[f"prediction_{name}"] == test.answers.str[name] for name in questions])
        found.append({"round": number, "report": int(report[1]), "true": true, "gap": int(report[1]) - true})
        labels = [part for name in tables for part in ("--labels", name)]
        longdoc("predict", "model", "contracts", "--out", f"{number + 1}.xlsx", "--review", 0.9, *labels)

    summary = pd.read_excel("4.xlsx", "Summary", index_col=0)
    are_right = [summary[name] == agreements.answers.str[name].reindex(summary.index) for name in questions]
    are_checked = summary[[f"{name}_status" for name in questions]] == "checked"
    found[-1] |= {"summary right": 100 * np.mean(are_right), "checked": 100 * are_checked.to_numpy().mean()}
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute(), help="holds the data sets")
    parser.add_argument("--n-documents", type=int, default=12, help="in each round")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--arch", default=TINY_BERT)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    df, rows = read_set(arguments.folder, "contractnli"), []
    for seed in range(arguments.draws):
        with TemporaryDirectory() as folder, chdir(folder):
            rows += one_draw(df, seed, arguments)
    rounds = pd.DataFrame(rows).groupby("round")
    print(rounds.mean().assign(**{"gap's deviation": rounds.gap.std()}).round(1).to_string())
