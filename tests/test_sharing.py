"""The scikit-learn estimator, `embed`, the model card, and loading from a stand-in for the hub."""

import hashlib
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CUES, make_quick_learner, words
from huggingface_hub import ModelCard
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from targets import noisy_df, trained

from longdoc_fastai import LongDocClassifier, load_longdoc

DF = noisy_df(60)


def estimator(arch, **options):
    return LongDocClassifier(
        arch, **{"epochs": 0, "freeze_epochs": 1, "chunk_len": 16, "bs": 32, "random_state": 0} | options
    )


@pytest.mark.slow
def test_scikit_learns_tools(arch, capsys):
    y = DF.label.map({"red": 10, "green": 9, "blue": -1})
    pipeline = make_pipeline(FunctionTransformer(lambda df: df[["body"]]), estimator(arch))
    grid = {"longdocclassifier__words": [False, True]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(DF.rename(columns={"text": "body"}), y)
    assert search.best_params_ == {"longdocclassifier__words": True} and search.best_score_ > 0.6
    fitted = search.best_estimator_[-1]
    assert fitted.classes_.tolist() == [-1, 9, 10] and fitted.predict(["w1 red w2", "w1 green w2"]).tolist() == [10, 9]
    found = cross_val_predict(estimator(arch), DF.text.to_numpy(str), DF.label, cv=2, method="predict_proba")
    assert np.mean(np.sort(CUES)[found.argmax(axis=1)] == DF.label) > 0.6 and np.allclose(
        found.sum(axis=1), 1, atol=1e-12
    )
    assert not capsys.readouterr().out
    with pytest.raises(NotFittedError):
        estimator(arch).predict(["red"])


def test_flags_files_seeds_and_pickles(arch):
    paths = [Path(f"{i}.txt") for i in DF.index]
    for path, text in zip(paths, DF.text, strict=True):
        path.write_text(text)
    state = torch.get_rng_state()
    first, second = (estimator(arch, epochs=1).fit(X, DF[CUES]) for X in (paths, DF.text))
    assert torch.equal(torch.get_rng_state(), state) and first.score(paths, DF[CUES]) > 0.6
    assert DF.text[0].encode() not in (pickled := pickle.dumps(first))
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(paths), second.predict_proba(DF.text))


def test_embed_is_the_mean_of_the_chunks(arch):
    learn = make_quick_learner(arch)
    found, encoder = learn.embed(["red", words(20)]), learn.model.encoder.eval()
    rows = learn.chunker.rows(learn.chunker.cut(words(20)))
    expected = torch.stack([encoder(torch.tensor(row[None, row >= 0]))[0][0].mean(0) for row in rows]).mean(0)
    np.testing.assert_allclose(found[1], expected.detach(), atol=1e-5)
    assert found.shape == (2, 32) and learn.embed([]).shape == (0, 32)


def test_the_card(arch):
    (learn := trained(arch, "single")).save_pretrained("model")
    load_longdoc("model").save_pretrained("again")
    card = ModelCard.load("again/README.md")
    assert card.data.library_name == "longdoc_fastai" and f"`{Path(arch).name}`" in card.text and arch not in card.text
    assert f"| accuracy | {learn.evaluate().summary.accuracy:.3f} |" in card.text and "w1 " not in card.text
    Path("model/README.md").write_text("mine")
    learn.save_pretrained("model")
    assert Path("model/README.md").read_text() == "mine" and load_longdoc("model")


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `model` as the repository acme/contracts."""

    def do_HEAD(self):
        file = Path("model", self.path.rpartition("/")[2])
        self.content = file.read_bytes() if self.path.startswith("/acme/contracts/resolve/") and file.is_file() else b""
        self.send_response(200 if self.content else 404)
        headers = {"ETag": hashlib.sha1(self.content).hexdigest(), "X-Repo-Commit": "a" * 40}
        for name, value in (headers | {"Content-Length": len(self.content)}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)


@pytest.mark.slow
def test_a_hub_name(arch):
    (learn := trained(arch, "single")).save_pretrained("model")
    script = "from longdoc_fastai import load_longdoc as load; print(load('acme/contracts').predict_df('w1').p_red[0])"
    script += "; load('acme/gone')"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": "cache",
            "NO_PROXY": "127.0.0.1",
        }
        run = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
        hub.shutdown()
    assert float(run.stdout or "nan") == pytest.approx(learn.predict_df("w1").p_red[0], abs=1e-6), run.stderr
    assert "no saved model in a folder acme/gone, or by that name on the hub" in run.stderr
