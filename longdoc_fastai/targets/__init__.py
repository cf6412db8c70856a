"""One class for each kind of target: labels in, answers out. No torch."""

from functools import partial

from ..former import former_name

__getattr__ = partial(former_name, __name__)  # this was once a module
