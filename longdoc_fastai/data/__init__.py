"""fastai's side of the data: the block, the batch and `ChunkedTextDataLoaders`."""

from ..compat import check_versions

check_versions()  # before fastai is imported
