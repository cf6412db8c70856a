"""fastai's blocks and loaders."""

from ..compat import import_fastai

import_fastai()
