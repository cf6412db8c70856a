"""What is asked: labels in, answers out. Torch only in the last two."""

from ..storage.pickles import moved_from

__getattr__ = moved_from(__name__)
