"""A training epoch on cuad's contracts with MiniLM, over a prediction of the same."""

import argparse
from pathlib import Path
from time import process_time

from common import MINILM, read_set

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
contracts = read_set(parser.parse_args().data, "cuad").query("split == 'train'").sample(8, random_state=0)
dls = ChunkedTextDataLoaders.from_df(contracts, label_col="labels", valid_pct=0, arch=MINILM, bs=2)
for share in (1 / 8, 1):
    set_seed(0)
    learn = longdoc_learner(dls, pool="logsumexp", backprop_frac=share)
    with learn.no_bar(), learn.no_logging():
        start = process_time()
        n_tokens = learn.predict_df(contracts.text).n_tokens.sum()
        predicting, start = process_time() - start, process_time()
        learn.fit(1)
        training = process_time() - start
    print(f"backprop_frac={share}: {n_tokens / training:,.0f} tokens a second, {training / predicting:.2f} predictions")
