"""Checks on a GPU what the tests can only check on a CPU, and measures memory and speed.

Each check has a fresh process. The exit code is 0 only if every check ran and passed.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings
from functools import partial
from typing import Any

import pandas as pd
import psutil
import torch
from common import TINY_BERT, text_of, torchrun

from longdoc_fastai import SGD, ChunkedTextDataLoaders, longdoc_learner, memory_sweep, rank_distrib, set_seed


def make_learner(lengths: list[int], bs: int, dropout: float, **options: Any) -> Any:
    set_seed(0)
    df = pd.DataFrame({"text": map(text_of, lengths), "label": [i % 2 for i in range(len(lengths))], "is_valid": False})
    dls = ChunkedTextDataLoaders.from_df(df, valid_col="is_valid", arch=TINY_BERT, bs=bs, device=args.device)
    config = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    # Plain SGD, because Adam and clipping would hide a gradient that is off by a factor.
    return longdoc_learner(dls, config=config, opt_func=SGD, max_grad_norm=None, **options)


def flat(tensors: Any) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def change_in_a_fit(learn: Any) -> torch.Tensor:
    before = flat(learn.model.parameters())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-3)
    return flat(learn.model.parameters()) - before


def compare(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str:
    error = float((found - expected).norm() / expected.norm())
    assert error < tolerance, f"off by {error:.1e}, and {tolerance:.0e} is allowed"
    return f"off by {error:.1e}"


def replay(dtype: torch.dtype, tolerance: float) -> str:
    """With dropout, against plain autograd over the same micro-batches from the same seed."""
    learn = make_learner([126 * 5, 126], bs=2, dropout=0.1, token_budget=256)
    model, x, seen, dtypes = (
        learn.model.to(args.device),
        learn.dls.test_dl([text_of(126 * 6)]).one_batch()[0],
        [],
        set(),
    )
    autocast = partial(torch.autocast, args.device, dtype, dtype != torch.float32, cache_enabled=False)
    dense = model.encoder.encoder.layer[0].intermediate.dense
    dense.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    model.encoder.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    torch.manual_seed(1)
    with autocast():
        loss = model.chunk_vectors(x)[0].square().sum()
    first_pass, parameters = list(seen), list(model.encoder.parameters())
    found = flat(torch.autograd.grad(loss, parameters))
    assert len(seen) > len(first_pass) and dtypes == {dtype}, f"{len(seen)} calls, in {dtypes}"
    torch.manual_seed(1)
    with autocast():
        loss = sum(model.embed(ids).square().sum() for ids in first_pass)
    report = compare(found, flat(torch.autograd.grad(loss, parameters)), tolerance)
    if args.device == "cuda" and dtype != torch.float32:  # fastai's own callback, which does nothing on a CPU
        dtypes.clear()
        change = change_in_a_fit(learn.to_fp16(init_scale=256.0) if dtype == torch.float16 else learn.to_bf16())
        assert dtypes == {dtype} and change.isfinite().all() and change.any(), "the fit in half precision failed"
    return report


def recovery() -> str:
    """Under a cap, at a budget that cannot fit, against a run at one that does."""
    expected = change_in_a_fit(make_learner([20_000] * 2, bs=2, dropout=0.0, token_budget=1024))
    learn, headroom = make_learner([20_000] * 2, bs=2, dropout=0.0, token_budget=65_536), 400 * 2**20
    if args.device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + headroom) / total)
    else:
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + headroom,) * 2)
    with warnings.catch_warnings(record=True):
        found = change_in_a_fit(learn)
    assert learn.token_budget < 65_536, "memory never ran out"
    return f"budget 65,536 to {learn.token_budget:,}, {compare(found, expected, 1e-3)}"


def ranks() -> str:
    """Two ranks against one process, with a last batch of one document, sharing documents and then chunks."""
    lengths, reports = [900, 40, 2000, 300, 700], []
    expected = change_in_a_fit(make_learner(lengths, bs=4, dropout=0.0, token_budget=512))
    for split_docs in (False, True):
        learn = make_learner(lengths, bs=4 if split_docs else 2, dropout=0.0, token_budget=512)
        with learn.distrib_ctx(split_docs=split_docs):
            backend = torch.distributed.get_backend()
            assert learn.ranks.world == 2 and backend == {"cuda": "nccl", "cpu": "gloo"}[args.device]
            reports.append(compare(change_in_a_fit(learn), expected, 1e-3))
    return f"{backend}, {reports[0]}; with split_docs {reports[1]}"


def memory() -> str:
    """Ten times the length may not cost much more memory."""
    on_gpu = args.device == "cuda"
    arch, length = ("google-bert/bert-base-uncased", 20_000) if on_gpu else (TINY_BERT, 3000)
    options = {"precision": "fp16", "token_budget": 8192} if on_gpu else {"token_budget": 1024}
    table = memory_sweep(args.arch or arch, 1, [length, 10 * length], device=args.device, **options)
    short, long = table.itertuples()
    assert 0 < long.mem_use < 1.15 * short.mem_use, f"{short.mem_use} MB and {long.mem_use} MB"
    return "; ".join(f"{r.max_len:,} tokens: {r.mem_use:,} MB, {r.tokens_per_second:,} tokens/s" for r in (short, long))


CHECKS = {
    "replay in fp32": partial(replay, torch.float32, 1e-4),
    "replay in fp16": partial(replay, torch.float16, 1e-2),
    "replay in bf16": partial(replay, torch.bfloat16, 5e-2),
    "recovery": recovery,
    "ranks": ranks,
    "memory and speed": memory,
}


def run_check(name: str) -> str:
    if name == "ranks" and args.device == "cuda" and torch.cuda.device_count() < 2:
        return "NOT RUN  NCCL needs two GPUs"
    launcher = torchrun(2) if name == "ranks" else [sys.executable]
    command = [*launcher, __file__, *sys.argv[1:], "--check", name]
    try:
        run = subprocess.run(command, env={"GLOO_SOCKET_IFNAME": "lo", **os.environ}, capture_output=True, timeout=900)
    except subprocess.TimeoutExpired:
        return "FAIL  no end within 15 minutes"
    if run.returncode:
        return f"FAIL\n{run.stderr.decode()[-3000:]}"
    return f"PASS  {json.loads(run.stdout.splitlines()[-1])}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
parser.add_argument("--arch", help="the encoder whose memory and speed are measured; BERT base on a GPU")
parser.add_argument("--check", choices=CHECKS, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.device == "cuda" and not torch.cuda.is_available():
    sys.exit("No CUDA GPU was found, so nothing was checked. `--device cpu` tries the checks themselves.")
if args.check:
    report = CHECKS[args.check]()
    if rank_distrib() == 0:
        print(f"\n{json.dumps(report)}")
else:
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU: this shows nothing about a GPU")
    outcomes = []
    for name in CHECKS:
        outcomes.append(run_check(name))
        print(f"{name:18}{outcomes[-1]}", flush=True)
    sys.exit(not all(outcome.startswith("PASS") for outcome in outcomes))
