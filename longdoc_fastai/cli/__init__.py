"""The `longdoc` command."""

from functools import partial

from ..former import former_name

__getattr__ = partial(former_name, __name__)  # this was once a module
