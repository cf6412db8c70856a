#!/usr/bin/env bash
# Installs the committed project as a wheel and from git, in turn, into a new environment. With each it trains and
# predicts from a folder outside the checkout, in Python and on the command line.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$checkout" clone
"$checkout/.venv/bin/python" -m build --outdir dist clone >build.log
rm -rf clone

python3 -m venv env
for source in dist/*.whl "git+file://$checkout"; do
    env/bin/pip install -q "$source"
    env/bin/python - <<'PYTHON'
import longdoc_fastai
from longdoc_fastai import *

assert Path(longdoc_fastai.__file__).is_relative_to(sys.prefix)
set_seed(0)
rows = [("The tenant pays the rent. " * 200, "lease"), ("The patient has a fever. " * 200, "note")] * 10
df = pd.DataFrame(rows, columns=["text", "label"])
df.to_csv("data.csv")
learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, arch="google/bert_uncased_L-2_H-128_A-2", bs=4))
with learn.no_bar(), learn.no_logging():
    learn.fine_tune(1)
learn.export()
assert load_learner("export.pkl").predict_df(df).prediction.equals(df.label)
PYTHON
    env/bin/longdoc train data.csv --out model --arch google/bert_uncased_L-2_H-128_A-2 --epochs 1 2>train.log
    env/bin/longdoc predict model data.csv --out predictions.csv
    diff <(cut -d, -f3 data.csv | tail -n +2) <(cut -d, -f1 predictions.csv | tail -n +2)
    env/bin/pip uninstall -q -y longdoc_fastai
    rm -r model export.pkl predictions.csv
    echo "trained and predicted: $source"
done
