"""Of which documents: their labels, marked passages, groups, split and folds. No torch."""

from ..storage.pickles import moved_from

__getattr__ = moved_from(__name__)
