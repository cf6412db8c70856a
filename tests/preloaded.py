"""All that a test's ranks would import, imported once by the server from which they are forked."""

import gc
from importlib import import_module

import longdoc_fastai

dir(longdoc_fastai)
for name in ("helpers", "processes", "pytest", "hypothesis", "transformers.models.bert.modeling_bert"):
    import_module(name)
gc.freeze()  # or each rank's first collection would copy the server's whole memory
