"""What we write holds no rare text, no hash that it doesn't need, and no names; and nothing is left behind."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import SAVED, make_df, make_dls, make_quick_learner, words
from safetensors.numpy import load_file
from targets import KINDS, noisy_df
from test_caches import big_df
from test_cli import longdoc, small, write_folder

from longdoc_fastai import Predictor, load_learner, load_longdoc
from longdoc_fastai.scoring.features import bucket_counts, ngrams_of, pair_buckets, pieces_of, sentences_of
from longdoc_fastai.text.chunks import short_keys

SECRET = "w20 w31 w22 w33 w24 w35 w26"


def notes(n_sharing, n_copies=1):
    """Documents without the words of `SECRET`, but for a few."""
    df = noisy_df(80)
    df.loc[: n_sharing - 1, "text"] = f"{SECRET} . " + df.text[:n_sharing]
    return pd.concat([df, *[df[:1]] * (n_copies - 1)], ignore_index=True)


def walk(buckets, tokenizer):
    """From the first word of `SECRET`, try each word as the next, for as long as a pair is stored."""
    vocabulary, sentence = tokenizer.vocabulary(), SECRET.split()[:1]
    while len(sentence) < 7:
        pairs = {word: np.array([vocabulary[sentence[-1]], token]) for word, token in vocabulary.items()}
        found = [word for word, pair in pairs.items() if pair_buckets(pair)[0] in buckets]
        if not found:
            break
        sentence += found[:1]
    return " ".join(sentence)


def stored_buckets(folder):
    names = {"words.safetensors": "vocabulary", "validation.safetensors": "known_pairs"}
    return [load_file(Path(folder, file))[name] for file, name in names.items() if Path(folder, file).exists()]


@pytest.mark.parametrize(
    "words, n_sharing, n_copies, is_readable",
    [(True, 4, 1, False), (True, 1, 9, False), (True, 5, 1, True), (False, 4, 1, False), (False, 5, 1, True)],
)
def test_only_what_five_documents_share_can_be_read_back(arch, words, n_sharing, n_copies, is_readable):
    learn = make_quick_learner(arch, notes(n_sharing, n_copies), {"bs": 30}, words=words)
    learn.fine_tune(0, freeze_epochs=1)
    learn.save_pretrained("model")
    tokenizer, stored = learn.chunker.tokenizer, stored_buckets("model")
    assert [walk(buckets, tokenizer) for buckets in stored] == [SECRET if is_readable else "w20"] * (1 + words)
    single_words = ngrams_of(tokenizer.encode(SECRET)[0][None]).features[:7]
    assert np.isin(single_words, stored[0]).any() == (is_readable and words)


def drafts():
    df = notes(5)
    df.loc[:4, "text"] = [f"{SECRET} . {words(300).replace('w2', 'w1')} . w{i}" for i in range(5)]
    return df


@pytest.mark.sweep
@pytest.mark.parametrize(
    "df, group_col, is_readable",
    [
        (notes(5).assign(patient=[0] * 5 + [*range(1, 76)]), "patient", False),
        (notes(20).assign(patient=np.arange(80) // 5), "patient", False),
        (notes(45).assign(patient=np.arange(80) // 5), "patient", True),
        (notes(15).assign(hospital=np.arange(80) // 15), "hospital", False),
        (notes(5).assign(hospital=np.arange(80) // 60 * 2 + np.arange(80) % 2), "hospital", True),
        (drafts(), None, False),
        (drafts(), False, False),
        (drafts().iloc[[*range(12), 70, 71]], None, False),
    ],
)
def test_one_patient_or_one_contract_counts_once(arch, df, group_col, is_readable):
    learn = make_quick_learner(arch, df, {"bs": 30, "group_col": group_col})
    learn.fine_tune(0, freeze_epochs=1)
    learn.save_pretrained("model")
    tokenizer, ids = learn.chunker.tokenizer, learn.chunker.tokenizer.encode(SECRET)[0]
    stems = bucket_counts(sentences_of(pieces_of(tokenizer), ids)).indices
    assert [np.isin(pair_buckets(ids), buckets).all() for buckets in stored_buckets("model")] == [is_readable] * 2
    assert np.isin(stems, load_file("model/words.safetensors")["sentences.buckets"]).all() == is_readable


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
def test_nothing_stored_leads_from_a_document_to_its_label(arch, kind):
    pytest.importorskip("onnxscript")
    learn = make_quick_learner(arch, noisy_df(120).sort_values("label"), KINDS[kind] | {"bs": 30})
    learn.fine_tune(0)
    learn.save_pretrained("model"), learn.export_onnx("export"), learn.export()
    records = [load_file(f"{name}/validation.safetensors") for name in ("model", "export")]
    for record in [*records, load_learner("export.pkl").kept_record.record.arrays()]:
        assert len(record["validation.targets"]) == 60
        for side in (side for side in ("validation", "training") if f"{side}.keys" in record):
            assert not (record[f"{side}.targets"] >= 0).any()
            assert all(
                np.array_equal(record[name], np.sort(record[name])) for name in (f"{side}.keys", f"{side}.groups")
            )
    again = load_longdoc("model", noisy_df(120))
    pd.testing.assert_series_equal(again.evaluate().summary, learn.evaluate().summary)


def test_exports_hold_neither_rare_text_nor_the_documents_hashes(arch):
    pytest.importorskip("onnxscript")
    learn = make_quick_learner(arch, notes(4), {"bs": 30})
    learn.fine_tune(0, freeze_epochs=1)
    learn.export_onnx("export"), learn.export(), learn.save_pretrained("model")
    assert [walk(buckets, learn.chunker.tokenizer) for buckets in stored_buckets("export")] == ["w20"] * 2
    keys = np.concatenate([short_keys(dl.documents.keys) for dl in learn.dls])
    records = [load_file(f"{name}/validation.safetensors") for name in ("model", "export")]
    records.append(load_learner("export.pkl").kept_record.record.arrays())
    n_keys = [sum(np.isin(keys, array).sum() for array in record.values()) for record in records]
    assert n_keys[0] >= 80 and n_keys[1:] == [0, 0]
    expected = learn.predict_df(noisy_df(80, seed=1), review=0.5).needs_review
    assert Predictor("export").predict_df(noisy_df(80, seed=1), review=0.5).needs_review.equals(expected)


def test_an_earlier_releases_rare_text_goes_when_it_is_fitted_again():
    learn = load_longdoc(SAVED / "release-0.2.0/blended-multi")
    shutil.copytree(SAVED / "release-0.2.0/blended-multi", "copy")
    df = make_df().assign(label=["b;a", "a", "c;b;a"] * 6)
    counts = Counter()
    for text in df.text[:12]:
        counts.update(set(ngrams_of(learn.chunker.rows(learn.chunker.cut(text))).features))
    common = sorted(bucket for bucket, n in counts.items() if n >= 5)
    scorer = learn.model.blend.scorers["words"]
    assert scorer.without_rare().vocabulary.tolist() == common and len(scorer.vocabulary) > len(common)
    df.to_csv("data.csv")
    assert "as few as two" not in longdoc("train", "data.csv", "--from", "copy", "--out", "new", "--epochs", 0).stderr
    assert stored_buckets("new")[0].tolist() == common


def test_a_models_folder_names_no_file(arch):
    write_folder("in", noisy_df(60))
    longdoc("train", "in", "--out", "model", *small(arch), "--epochs", 0, "--no-words")
    assert not any(re.search(rb"\d\d\.txt", file.read_bytes()) for file in Path("model").iterdir())
    longdoc("evaluate", "model", "in", "--out", "asked.html")
    assert re.search(r"\d\d\.txt", Path("asked.html").read_text())


def test_by_default_the_tokens_are_on_disk_under_no_name(arch, monkeypatch, tmp_path):
    monkeypatch.delenv("LONGDOC_TOKEN_CACHE")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("longdoc_fastai.text.token_cache._SHARD_CHARACTERS", 220_000)
    documents = make_dls(arch, big_df()).train.documents
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(str(tmp_path) in mapped.path for mapped in psutil.Process().memory_maps())
    expected = make_dls(arch, big_df(), token_cache=False).train.documents
    for found in (documents, pickle.loads(pickle.dumps(documents))):
        assert all(np.array_equal(one.ids, other.ids) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize("given, expected", [(None, "1"), ("true", "true")])
def test_telemetry_is_off_before_onnx_runtime_is_imported(given, expected):
    pytest.importorskip("onnxruntime")
    script = f"""if True:
        import os, sys
        def stop(event, arguments):
            if event == "import" and arguments[0].startswith("onnxruntime"):
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(stop)
        from longdoc_fastai import Predictor
        Predictor({str(SAVED / "onnx-1/export")!r})"""
    environment = {name: value for name, value in (os.environ | {"ORT_DISABLE_TELEMETRY": given}).items() if value}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected
