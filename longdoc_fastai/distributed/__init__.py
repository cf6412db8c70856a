"""Several ranks; knows nothing of text."""

from ..storage.pickles import moved_from

__getattr__ = moved_from(__name__)
