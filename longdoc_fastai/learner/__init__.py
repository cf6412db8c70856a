"""The learners: fastai's face of all the above."""

from ..storage.pickles import moved_from

__getattr__ = moved_from(__name__)
