"""The encoder, the two passes, the heads and their memory, in plain PyTorch. No fastai."""

from functools import partial

from ..former import former_name

__getattr__ = partial(former_name, __name__)  # this was once a module
