"""fastai's side of the data: the block, the batch and `ChunkedTextDataLoaders`."""

from ..compat import import_fastai

import_fastai()
