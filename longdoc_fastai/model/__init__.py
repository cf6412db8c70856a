"""The encoder, the two passes and the heads, in plain PyTorch. No fastai."""

from ..storage.pickles import moved_from

__getattr__ = moved_from(__name__)
