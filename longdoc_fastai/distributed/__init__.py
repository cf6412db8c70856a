"""Several ranks that give the answer of one process, for any fastai learner. It knows nothing of text."""

from functools import partial

from ..former import former_name

__getattr__ = partial(former_name, __name__)  # this was once a module
