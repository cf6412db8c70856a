#!/usr/bin/env bash
# What a user gets today: installs the committed project with uv and no constraints, as a wheel and from a git URL, each
# into a new environment outside the checkout. There it trains and predicts, in Python and on the command line.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
uv="$checkout/.venv/bin/uv"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset UV_CONSTRAINT PYTHONDONTWRITEBYTECODE PYTHONPATH

git clone -q "$checkout" clone
"$uv" build -q --python "$checkout/.venv/bin/python" --out-dir dist clone
rm -rf clone

install() {
    "$uv" venv -q --clear --python "$checkout/.venv/bin/python" env
    "$uv" pip install -q --python env "$1"
    "$uv" pip freeze -q --python env | grep -E '^(torch|transformers|fastai|fastcore)==' | xargs echo "$1:"
}

install dist/*.whl
env/bin/python - <<'PYTHON'
import longdoc_fastai
from longdoc_fastai import *

assert Path(longdoc_fastai.__file__).is_relative_to(sys.prefix)
set_seed(0)
rows = [("The tenant pays the rent. " * 50, "lease"), ("The patient has a fever. " * 50, "note")] * 10
df = pd.DataFrame(rows, columns=["text", "label"])
df.to_csv("data.csv")
learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, arch="google/bert_uncased_L-2_H-128_A-2", bs=4))
learn.fine_tune(1, freeze_epochs=3)
learn.export()
assert load_learner("export.pkl").predict_df(df).prediction.equals(df.label)
PYTHON

# Only what an exported model needs, as docs/deploy.md has it.
"$uv" venv -q --python "$checkout/.venv/bin/python" light
"$uv" pip install -q --python light --compile-bytecode -r "$checkout/requirements-predict.txt"
"$uv" pip install -q --python light --no-deps dist/*.whl
size=$(du -sm --apparent-size light | cut -f1)
echo "The light install takes $size MB."
test "$size" -lt 500
printf "text\nw1 red w2 .\nw3 blue w4 .\n" > known.csv  # that export knows only these words
light/bin/longdoc predict "$checkout/tests/saved/onnx-1/export" known.csv --out answers.xlsx --evidence --review 0.5

install "git+file://$checkout"
env/bin/longdoc train data.csv --out model --arch google/bert_uncased_L-2_H-128_A-2 --epochs 1 2>&1 | tail -n 20
env/bin/longdoc predict model data.csv --out predictions.csv
diff <(cut -d, -f3 data.csv | tail -n +2) <(cut -d, -f1 predictions.csv | tail -n +2)
echo "Both installs trained and predicted."
