"""The base of nnkit's modules, which lets `nnx.tabulate` summarise them."""

import functools
import inspect
from typing import Any

from flax import nnx

_FORWARD_PASSES = "step", "loss"


class Module(nnx.Module):
    """An NNX module whose public methods need not all be maps of arrays.

    `nnx.tabulate` replaces every public function of a class with a jitted one, and leaves them so
    if one fails. So only the forward passes stay functions, and the rest become other callables.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        shipped = cls.__module__.startswith("nnkit.")
        for name, method in list(vars(cls).items()):
            helper = not name.startswith("_") and name not in _FORWARD_PASSES
            overrides = any(hasattr(base, name) for base in cls.__bases__)
            if helper and inspect.isfunction(method) and (shipped or overrides):
                # This cache keeps nothing, and binds as a function does.
                setattr(cls, name, functools.lru_cache(maxsize=0)(method))
