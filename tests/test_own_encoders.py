"""Encoders and tokenizers as users have them, and texts of which the encoder gets little."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import SAVED, TINY_BERT, make_df, make_dls, make_learner, weights
from tokenizers import normalizers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from longdoc_fastai import CategoryBlock, ChunkedTextBlock, ColReader, DataBlock, load_longdoc, longdoc_learner
from longdoc_fastai.text.tokens import DocumentTokenizer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 17756393\n"


def with_config(arch, **settings):
    folder = Path(shutil.copytree(arch, "copy"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_cannot_ask_for_a_kernel(arch, key, monkeypatch):
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention", lambda *_, **__: pytest.fail("fetched")
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        make_learner(with_config(arch, **{key: "someone/kernel"})).fit(1)
    is_named = any("could fetch code, and is ignored" in str(one.message) for one in caught)
    assert is_named or key.startswith("_"), "transformers may drop that one itself"


def test_a_model_with_code_of_its_own_is_named_but_a_saved_one_opens(arch):
    folder = with_config(arch, auto_map={"AutoModel": "modeling.Mine"})
    with pytest.raises(ValueError, match="code of its own.*trust_remote_code"):
        ChunkedTextBlock(folder)
    learn = make_learner(arch)
    learn.model.encoder.config.auto_map = {"AutoModel": "modeling.Mine"}  # as the first release kept it
    learn.save_pretrained("model")
    assert torch.equal(weights(load_longdoc("model").model), weights(learn.model))


def test_a_loaded_model_stays_when_its_files_are_overwritten(arch):
    learn = make_learner(arch)
    learn.save_pretrained("model")
    loaded, before = load_longdoc("model"), weights(learn.model)
    learn.fit(1)
    learn.save_pretrained("newer")
    with open("model/model.safetensors", "r+b") as file:
        file.write(Path("newer/model.safetensors").read_bytes())
    assert torch.equal(weights(loaded.model), before)


def test_a_git_lfs_pointer_is_named(arch):
    make_learner(arch).save_pretrained("model")
    for folder, load in (("model", load_longdoc), (shutil.copytree(arch, "encoder"), make_learner)):
        Path(folder, "model.safetensors").write_text(POINTER)
        with pytest.raises(ValueError, match="model.safetensors is only a Git LFS pointer"):
            load(folder)


@pytest.mark.skipif(find_spec("sentencepiece"), reason="it is installed")
def test_a_missing_sentencepiece_is_named(small_encoder):
    folder = shutil.copytree(small_encoder("albert"), "encoder", ignore=shutil.ignore_patterns("token*"))
    Path(folder, "spiece.model").write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(ValueError, match="pip install sentencepiece"):
        ChunkedTextBlock(folder)


@pytest.mark.slow
def test_a_gated_model_is_named_and_the_revision_is_asked_for():
    asked = []

    class GatedHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        code = "from longdoc_fastai.model.encoders import EncoderChunker; EncoderChunker('some/model', revision='v2')"
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": "hub", "NO_PROXY": "127.0.0.1"}
        run = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
        hub.shutdown()
    assert "is a gated model" in run.stderr.splitlines()[-1] and "/some/model/resolve/v2/config.json" in asked


def test_the_revision_reaches_the_tokenizer_and_the_weights(monkeypatch):
    revisions = []
    for owner in (AutoTokenizer, AutoModel):
        real = owner.from_pretrained
        monkeypatch.setattr(
            owner, "from_pretrained", lambda *a, real=real, **k: revisions.append(k["revision"]) or real(*a, **k)
        )
    make_learner(TINY_BERT, data={"revision": "main"})
    assert revisions == ["main", "main"]


def test_a_tokenizer_works_as_its_user_built_it():
    tokenizer, model = AutoTokenizer.from_pretrained(TINY_BERT), AutoModel.from_pretrained(TINY_BERT)
    steps = [normalizers.Replace("§", "section"), normalizers.Lowercase()]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens({"additional_special_tokens": ["[CLAUSE]"]})
    tokenizer.add_tokens(["sublessee"])
    for part in (tokenizer, model):
        part.save_pretrained("own")
    with pytest.raises(ValueError, match="30,524 tokens, but the encoder has embeddings for 30,522"):
        ChunkedTextBlock("own")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained("own")
    learn, text = make_learner("own"), "[CLAUSE] § 3 Sublessee"
    learn.save_pretrained("model")
    for one in (learn, load_longdoc("model")):
        assert one.chunker.cut(text).ids.tolist() == tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.sep_token_id not in one.chunker.cut("a [SEP] b").ids
    shutil.copy(
        SAVED / "format-1" / "longdoc.json", "own"
    )  # the first release spelt such tokens out, and its models do
    assert len(DocumentTokenizer("own").encode("[CLAUSE]")[0]) == 3


def test_an_encoder_given_to_the_learner(arch, small_encoder):
    dls, expected = make_dls(arch), weights(make_learner(arch).model.encoder)
    model = AutoModelForSequenceClassification.from_pretrained(arch)
    for learn in (longdoc_learner(dls, arch), longdoc_learner(dls, model), longdoc_learner(dls, arch=model.bert)):
        assert torch.equal(weights(learn.model.encoder), expected)
        learn.fit(1)
    assert model.bert.pooler is not None
    with pytest.raises(ValueError, match="another tokenizer"):
        longdoc_learner(dls, small_encoder("roberta"))
    for family, sizes, fault in (
        ("bert", {"vocab_size": 2000}, "don't belong together"),
        ("bert", {"max_position_embeddings": 8}, "chunk_len=8"),
    ):
        config = AutoConfig.for_model(family, **{"vocab_size": 60, "hidden_size": 12, "num_hidden_layers": 1} | sizes)
        with pytest.raises(ValueError, match=fault):
            longdoc_learner(dls, AutoModel.from_config(config))
    with pytest.raises(TypeError, match=r"longdoc_learner\(dls, arch=model\)"):
        make_dls(model)


def test_two_inputs_are_refused_with_the_remedy(arch):
    blocks, text = (ChunkedTextBlock(arch), ChunkedTextBlock(arch), CategoryBlock), ColReader("text")
    with pytest.raises(ValueError, match="n_inp=2.*Join"):
        longdoc_learner(DataBlock(blocks, get_x=[text, text], get_y=ColReader("label")).dataloaders(make_df()))


def test_names_of_files_are_not_taken_for_texts(arch):
    names = [f"contracts/lease {i}.PDF" for i in range(18)]
    with pytest.raises(ValueError, match="and 13 more is only the name of a file.*from_files"):
        make_dls(arch, make_df().assign(text=names))
    learn = make_learner(arch)
    for use in (learn.predict, learn.explain):
        with pytest.raises(ValueError, match="the name of a file"):
            use("report.txt")
    with pytest.raises(TypeError, match="found the path.*from_files"):
        make_dls(arch, make_df().assign(text=list(map(Path, names))))
