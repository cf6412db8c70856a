"""A training epoch on cuad's contracts with MiniLM, against a prediction of the same and against BELT's training."""

import argparse
from pathlib import Path
from time import process_time

from common import MINILM, read_set
from speed import belt

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner, set_seed

BELT_FITS = 8000  # tokens in a batch: it keeps the activations of them all

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
contracts = read_set(parser.parse_args().data, "cuad").query("split == 'train'").sample(8, random_state=0)
dls = ChunkedTextDataLoaders.from_df(contracts, label_col="labels", valid_pct=0, arch=MINILM, bs=2)
for share in (1 / 32, 1 / 8, 1):
    set_seed(0)
    learn = longdoc_learner(dls, pool="logsumexp", backprop_frac=share)
    with learn.no_bar(), learn.no_logging():
        start = process_time()
        lengths = learn.predict_df(contracts.text).n_tokens.to_numpy()
        predicting, start = process_time() - start, process_time()
        learn.fit(1)
        training = process_time() - start
    speed = lengths.sum() / training
    print(f"backprop_frac={share}: {speed:,.0f} tokens a second, {training / predicting:.2f} predictions")
short, start = lengths <= BELT_FITS, process_time()
belt(contracts[short].assign(label="pos"), train=True, bs=1)
print(f"BELT, on {short.sum()} contracts: {lengths[short].sum() / (process_time() - start):,.0f} tokens a second")
