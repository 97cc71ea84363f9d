"""The base of every layer that a config or a model file can name."""

import inspect
from typing import Any

import jax
from flax import nnx

from nnkit.layers.module import Module
from nnkit.layers.rules import RuleState

_MATRIX_OPTIONS = "dtype", "param_dtype", "precision"


class Layer(Module):
    """A module that can say which arguments would build another like it."""

    def constructor_arguments(self) -> dict[str, Any]:
        """Gives the arguments that build a layer with this one's structure and current settings.

        Model files, edits and summaries read a layer's settings here. By default, each argument
        has the value of the attribute of its name, `features` is `in_features`, and `param_dtype`
        is the type of the weights. A class that keeps a setting elsewhere overrides this method,
        and adds that setting to its base's result. A subclass of one of nnkit's layers inherits
        only the settings that its own constructor takes.

        Returns:
            Values by the argument's name. It leaves out `rngs`, `update`, and any argument that
            has no attribute, or whose attribute is a weight.
        """
        parameters = inspect.signature(type(self).__init__).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        attributes = {"features": getattr(self, "in_features", None)} | vars(self)
        weights = nnx.state(self, nnx.Not(nnx.Any(RuleState, nnx.RngState)))
        if leaves := jax.tree.leaves(weights):
            attributes["param_dtype"] = leaves[0].dtype
        plain = {
            name: attributes[name]
            for name in (*parameters, *(_MATRIX_OPTIONS if takes_any else ()))
            if name in attributes
            and name not in ("rngs", "update")
            and not isinstance(attributes[name], nnx.Variable)
        }
        derived = self._derived_arguments().items()
        return plain | {name: value for name, value in derived if takes_any or name in parameters}

    def _derived_arguments(self) -> dict[str, Any]:
        """The settings that one of nnkit's layers does not keep in attributes of their names."""
        return {}
