"""`save_pretrained` and `load_longdoc`, and writes that fail or are killed."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.data.block import RegressionBlock
from fastai.learner import load_learner
from fastai.torch_core import rank_distrib
from helpers import FAMILIES, SAVED, WIDTH, make_df, make_dls, make_quick_learner, quiet, weights, words
from processes import run_ranks, start_ranks
from transformers import AutoModel

from longdoc_fastai import load_longdoc, strip_html
from longdoc_fastai.model.heads import HEADS

TEXTS = [words(90), "red <b>w1</b> [SEP]", "."]
TARGETS = {
    "single": ({"label": [2, 0, 1] * 6}, {"vocab": [2, 1, 0]}),
    "multi": ({"label": ["b;a", "", "c;b"] * 6}, {"label_delim": ";", "vocab": ["c", "a", "b"]}),
    "flags": ({"b": [0, 1] * 9, "a": [1, 1, 0] * 6}, {"label_col": ["b", "a"]}),
    "number": ({"label": [1.5, 2.5, -1] * 6}, {"y_block": RegressionBlock}),
    "numbers": ({"x": [0.5, 2] * 9, "y": [1, 2, 3] * 6}, {"label_col": ["x", "y"], "y_block": RegressionBlock}),
}


def trained(arch, kind="single", data=None, **options):
    columns, target = TARGETS[kind]
    learn = make_quick_learner(arch, make_df().assign(**columns), target | (data or {}), dropout=True, **options)
    learn.fit(1, 1e-3)
    return learn


def assert_same_table(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=1e-6, rtol=0)


PREDICT_OFFLINE = """
import json, sys, pandas as pd
from pathlib import Path
from longdoc_fastai import load_longdoc
pd.to_pickle({f.name: load_longdoc(f).predict_df(json.loads(sys.argv[1])) for f in Path("all").iterdir()}, "found.pkl")
"""


@pytest.mark.slow
def test_every_head_target_and_family_in_a_fresh_offline_process(small_encoder, tmp_path):
    shutil.copytree(small_encoder("bert"), "original")
    cases = {f"{pool} {kind}": ("original", kind, {"pool": pool}) for pool in HEADS for kind in TARGETS}
    cases |= {family: (small_encoder(family), "single", {}) for family in FAMILIES}
    chunking = {"overlap": 3, "boundary": "sentence", "clean": strip_html}
    cases |= {pool: ("original", "single", {"chunk_pool": pool, "data": chunking}) for pool in ("cls", "lstm")}
    expected = {}
    for name, (arch, kind, options) in cases.items():
        learn = trained(arch, kind, **options)
        if kind == "flags":
            learn.threshold = [0.0, 1.0]
        learn.save_pretrained(f"all/{name}")
        expected[name] = learn.predict_df(TEXTS)
    shutil.rmtree("original")
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "none"),
        "HF_HUB_CACHE": str(tmp_path / "none"),
    }
    subprocess.run([sys.executable, "-c", PREDICT_OFFLINE, json.dumps(TEXTS)], env=offline, check=True)
    found = pd.read_pickle("found.pkl")
    assert found["mean flags"].prediction.tolist() == [["b"]] * 3
    for name in cases:
        assert_same_table(found[name], expected[name])


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*")), ids=lambda folder: folder.name)
def test_the_models_of_earlier_releases_open(folder):
    expected = json.loads((folder / "expected.json").read_text())
    found = load_longdoc(folder).predict_df(expected["texts"][:2])  # a third is empty, and gets no answer now
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected["table"])[:2], atol=1e-5, check_dtype=False)


def test_the_folder_holds_no_pickle_text_or_path_and_its_encoder_is_plain(arch):
    learn = make_quick_learner(arch, make_df().assign(text=lambda df: df.text + " confidential"))
    learn.fit(1, 1e-2)
    learn.save_pretrained("model")
    for file in Path("model").iterdir():
        assert file.suffix in (".json", ".safetensors") or file.name == "README.md"
        assert b"confidential" not in file.read_bytes() and arch.encode() not in file.read_bytes()
    ids = torch.tensor([[2, 5, 6, 3]])
    torch.testing.assert_close(AutoModel.from_pretrained("model")(ids)[0], learn.model.encoder.eval()(ids)[0])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", TARGETS)
def test_a_loaded_model_predicts_and_trains_on(arch, kind):
    learn = trained(arch, kind, config={"attention_probs_dropout_prob": 0.2})
    learn.save_pretrained("model")
    (label, _, outputs), expected = quiet(load_longdoc("model", device="cpu")).predict("."), learn.predict(".")
    assert repr(label) == repr(expected[0]) and torch.equal(outputs, expected[2])
    for data in (learn.dls, make_df().assign(**TARGETS[kind][0])):
        loaded = quiet(load_longdoc("model", data))
        assert loaded.validate()[0] == pytest.approx(learn.validate()[0], abs=1e-6)
        assert loaded.model.encoder.config.attention_probs_dropout_prob == 0.2
        loaded.fine_tune(1, keep_better=False)
        assert not torch.equal(weights(loaded.model.encoder), weights(learn.model.encoder))
    loaded.save_pretrained("model")
    assert_same_table(load_longdoc("model").predict_df(TEXTS), loaded.predict_df(TEXTS))


def test_a_table_for_a_loaded_model_takes_a_split(arch):
    make_quick_learner(arch).save_pretrained("model")
    new = make_df().assign(text=[words(9, seed) for seed in range(18)])
    dls = load_longdoc("model", new, valid_pct=0.5, seed=3, bs=2).dls
    expected = make_dls(arch, new, valid_col=None, valid_pct=0.5, seed=3)
    assert dls.bs == 2 and dls.valid.items.index.equals(expected.valid.items.index)


def test_data_that_does_not_fit_is_refused(arch, small_encoder):
    make_quick_learner(arch).save_pretrained("model")
    with pytest.raises(ValueError, match=r"vocab is \['red', 'green'\], but the model's is \['green', 'red'\]"):
        load_longdoc("model", make_dls(arch, vocab=["red", "green"]))
    with pytest.raises(ValueError, match="another tokenizer"):
        load_longdoc("model", make_dls(small_encoder("roberta")))
    with pytest.raises(ValueError, match=r"load_longdoc\(dir, dls\)"):
        load_longdoc("model").fit(1)


class FirstChunk(torch.nn.Linear):
    def forward(self, vectors, mask):
        return super().forward(vectors[:, 0])


def test_code_of_the_users_own_is_asked_for(arch):
    learn = trained(arch, pool=FirstChunk(WIDTH, 3), data={"clean": str.strip})
    learn.save_pretrained("model")
    with pytest.raises(ValueError, match=r"pass it in again.*pool=FirstChunk"):
        load_longdoc("model")
    with pytest.raises(ValueError, match=r"pass it in again.*clean=strip"):
        load_longdoc("model", pool=FirstChunk(WIDTH, 3))
    with pytest.raises(ValueError, match="don't fit this pool"):
        load_longdoc("model", pool=FirstChunk(WIDTH, 3, bias=False), clean=str.strip)
    assert_same_table(
        load_longdoc("model", pool=FirstChunk(WIDTH, 3), clean=str.strip).predict_df(TEXTS), learn.predict_df(TEXTS)
    )


def test_a_newer_format_and_any_damaged_file_are_refused(arch):
    make_quick_learner(arch).save_pretrained("model")
    for file in set(Path("model").iterdir()) - {Path("model/README.md")}:  # which is the user's to edit
        whole = file.read_bytes()
        for damaged in (
            whole[: len(whole) // 2],
            whole.replace(b"green", b"greed", 1) + b"\0" * (b"green" not in whole),
        ):
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"damaged: .*{file.name}"):
                load_longdoc("model")
        file.write_bytes(whole)
    Path("model/longdoc.json").write_text('{"format_version": 5}')
    with pytest.raises(ValueError, match="format version 5.*Upgrade"):
        load_longdoc("model")


def test_other_files_are_never_wiped_or_overwritten(arch):
    learn = make_quick_learner(arch)
    Path("notes.txt").write_text("mine")
    learn.save_pretrained(".")
    learn.save_pretrained(".")
    assert Path("notes.txt").read_text() == "mine"
    shutil.copytree(arch, "another")
    before = {file.name: file.read_bytes() for file in Path("another").iterdir()}
    with pytest.raises(FileExistsError, match="config.json"):
        learn.save_pretrained("another")
    assert {file.name: file.read_bytes() for file in Path("another").iterdir()} == before


WRITERS = {
    "save": (lambda learn: learn.save("a"), lambda arch: make_quick_learner(arch).load("a")),
    "export": (lambda learn: learn.export(), lambda arch: load_learner("export.pkl")),
    "save_pretrained": (lambda learn: learn.save_pretrained("model"), lambda arch: load_longdoc("model")),
}


def write_beyond_a_limit(arch, how, is_fatal):
    """The system refuses a file beyond 20 kB, as a full disk would, or kills the process that writes it."""
    learn = make_quick_learner(arch)
    learn.fit(1)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match="too large"):
        WRITERS[how][0](learn)
    learn.fit(1)
    return learn.predict("red")[0]


@pytest.mark.parametrize("is_fatal", [False, True])
@pytest.mark.parametrize("how", WRITERS)
def test_a_full_disk_or_a_kill_leaves_the_earlier_version(arch, how, is_fatal):
    learn, (write, read) = make_quick_learner(arch), WRITERS[how]
    learn.fit(2)
    write(learn)
    files = sorted(Path().rglob("*"))
    [outcome] = start_ranks(0, write_beyond_a_limit, arch, how, is_fatal)
    assert outcome.exit_code == (-signal.SIGXFSZ if is_fatal else 0), outcome.output
    assert torch.equal(weights(read(arch).model), weights(learn.model))
    assert is_fatal or sorted(Path().rglob("*")) == files


def die_while_moving(arch, n_moves):
    moves, replace = iter(range(n_moves)), Path.replace
    Path.replace = lambda *paths: replace(*paths) if next(moves, None) is not None else os.kill(os.getpid(), 9)
    make_quick_learner(arch, pool="attention").save_pretrained("model")


@pytest.mark.parametrize("n_moves", [0, 3])
def test_a_kill_between_two_files_leaves_the_new_version(arch, n_moves):
    trained(arch).save_pretrained("model")
    assert start_ranks(0, die_while_moving, arch, n_moves)[0].exit_code == -9
    assert torch.equal(weights(load_longdoc("model").model), weights(make_quick_learner(arch, pool="attention").model))
    assert not list(Path("model").glob(".*"))


def write_from_own_folder(arch):
    os.mkdir(str(rank_distrib()))
    os.chdir(str(rank_distrib()))
    learn = make_quick_learner(arch)
    with learn.distrib_ctx():
        learn.fit(1)
        learn.save_pretrained("inside")
    for write, _ in WRITERS.values():
        write(learn)
    written = sorted(os.listdir())
    os.chdir("../0")
    with learn.distrib_ctx():  # keeps rank 0 alive until the other has read
        return written, torch.equal(weights(load_longdoc("model").model), weights(learn.model))


def test_rank_0_writes_inside_the_context_and_whoever_calls_after_it(arch):
    assert run_ranks(2, write_from_own_folder, arch) == [
        (["export.pkl", "inside", "model", "models"], True),
        (["export.pkl", "model", "models"], True),
    ]
