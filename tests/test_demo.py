import re

import pytest

from longdoc_fastai.demo import load_addresses, run_demo


def test_the_demo_on_a_few_shortened_addresses():
    addresses = load_addresses()[::12]
    with pytest.warns(UserWarning, match="max_chunks=5"):
        output = run_demo(addresses.assign(text=addresses.text.str[:4000]), epochs=1)
    assert re.search(r"first 510 tokens +[\d.]+%\n +whole address +[\d.]+%", output)
    assert re.search(r"tokens in \d+ chunks\): predicted 1\d{3}-", output)
