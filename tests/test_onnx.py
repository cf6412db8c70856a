"""The ONNX export and `Predictor`, against the learner."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SAVED, make_quick_learner, words
from office import write_pdf
from pandas.testing import assert_frame_equal
from targets import KINDS, noisy_df, trained
from test_cli import longdoc

from longdoc_fastai import CrossEntropyLossFlat, Predictor, Sections, load_longdoc, strip_html
from longdoc_fastai.model.heads import CHUNK_POOLS, HEADS
from longdoc_fastai.text.tokens import Prompt

pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read")
TEXTS = [*noisy_df(8, seed=1).text, "", "red", "<p>[SEP] w1 \ud83d</p>", Sections(["red", words(20)]), words(1200)]

# An export takes seconds, so each case covers a head, a kind of target, a family and a chunk_pool at once.
CASES = [
    ("mean", "regression", "bert", "lstm"),
    ("max", "single", "modernbert", "cls"),
    ("attention", "flags", "gpt2", "last"),
    ("label_attention", "multi", "t5", "max"),
    ("logsumexp", "single", "roberta", "mean"),
    ("label_match", "questions", "bert", "mean"),
    ("lstm", "multi", "distilbert", "mean"),
    ("transformer", "single", "llama", "last"),
]


def test_the_cases_cover_all_that_is_built_in():
    heads, kinds, _, pools = map(set, zip(*CASES, strict=True))
    assert (heads, kinds, pools) == (set(HEADS), set(KINDS), set(CHUNK_POOLS))


@pytest.mark.sweep
@pytest.mark.parametrize("pool, kind, family, chunk_pool", CASES)
def test_the_export_gives_the_learners_tables(small_encoder, pool, kind, family, chunk_pool):
    options = {"pool": pool, "chunk_pool": chunk_pool, "lora": 2 if family == "roberta" else None}
    data = KINDS[kind] | {"bs": 30, "clean": strip_html, "overlap": 2, "boundary": "sentence"}
    learn = make_quick_learner(small_encoder(family), noisy_df(90), data, **options, words=pool != "max")
    learn.model.prompt = Prompt([5, 6], 1, 3) if family == "roberta" else Prompt()
    learn.fit(1, 1e-3)
    learn.fine_tune(0, freeze_epochs=0)
    if kind == "flags":
        learn.threshold = [0.1, 0.5, 0.9]
    review = {} if kind == "regression" else {"review": 0.2}
    expected = learn.predict_df(TEXTS, **review)
    assert learn.export_onnx("export").largest_difference < 1e-4
    predictor = Predictor("export")
    for table in (predictor.predict_df(TEXTS, **review), learn.predict_df(TEXTS, **review)):
        assert_frame_equal(table, expected, atol=1e-4)
    assert_frame_equal(predictor.evidence_df(TEXTS[:8], 2), learn.evidence_df(TEXTS[:8], 2), atol=1e-4)
    readable = [text for text in TEXTS if text]
    np.testing.assert_allclose(predictor.embed(readable), learn.embed(readable), atol=1e-4)
    content = b"".join(file.read_bytes() for file in Path("export").iterdir())
    assert {file.suffix for file in Path("export").iterdir()} == {".onnx", ".json", ".safetensors"}
    assert not any(secret.encode() in content for secret in (sys.prefix, small_encoder(family), "w1 red w2"))


@pytest.mark.slow
def test_int8_from_the_command_line_and_a_process_without_torch(arch):
    (learn := trained(arch, "single")).save_pretrained("model")
    (df := noisy_df(60, seed=1)).to_csv("new.csv")
    result = longdoc("export", "model", "--out", "export", "--int8", "--check-on", "new.csv")
    predictor, expected = Predictor("export", threads=1), learn.predict_df(df)
    table = predictor.predict_df(df)
    largest = (table.filter(like="p_") - expected.filter(like="p_")).abs().max().max()
    assert 0 < largest < 0.05 and f"{largest:.2g} at most" in result.stdout and "On 60 documents" in result.stdout
    with ThreadPoolExecutor(8) as pool:  # and no answer depends on its neighbours
        assert_frame_equal(
            pd.concat(pool.map(predictor.predict_df, df.text), ignore_index=True), table, check_exact=True
        )

    write_pdf("a.pdf", [df.text[0]])
    script = """if True:
        import sys
        from pathlib import Path
        from longdoc_fastai import Predictor
        from longdoc_fastai.cli.app import main
        print(Predictor("export").evidence_df(Path("a.pdf")).label[0])
        main("predict export a.pdf --out a.xlsx --evidence --review 0.8".split(), standalone_mode=False)
        print(*{"torch", "fastai", "transformers"} & set(sys.modules))"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == [table.prediction[0]] == pd.read_excel("a.xlsx").answer.tolist(), run.stderr

    assert "holds a saved model" in longdoc("export", "model", "--out", "model", fails=True).stderr
    for opener, folder, message in ((Predictor, "model", "longdoc export"), (load_longdoc, "export", "for Predictor")):
        with pytest.raises(ValueError, match=message):
            opener(folder)
    Path("export/head.onnx").write_bytes(b"")
    with pytest.raises(ValueError, match="head.onnx has been changed"):
        Predictor("export")


class Cooled(CrossEntropyLossFlat):
    def activation(self, scores):
        return torch.softmax(30 * scores, dim=-1)


def test_an_export_that_would_answer_otherwise_is_not_written(arch):
    with pytest.raises(ValueError, match="other answers than the learner"):
        make_quick_learner(arch, loss_func=Cooled()).export_onnx("export")
    assert not os.listdir("export")


def test_format_1_answers_as_it_did():
    expected = json.loads((SAVED / "onnx-1/expected.json").read_text())
    predictor, texts = Predictor(SAVED / "onnx-1/export"), expected["texts"]
    assert_frame_equal(
        predictor.predict_df(texts, review=0.8), pd.DataFrame(expected["table"]), check_dtype=False, atol=1e-5
    )
