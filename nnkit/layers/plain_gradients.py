"""Warns, once in a process, that a plain gradient leaves a model's training rules off."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
from flax import nnx

from nnkit._core.checks import is_traced
from nnkit.layers.rules import Rule

_WARNED = threading.Event()
_QUIET = ContextVar("quiet", default=False)


def warn_if_rules_are_off(module: nnx.Module, output: Any) -> None:
    """Warns if `output` is ever differentiated while rules of `module` are off."""
    if is_traced(output) and not _WARNED.is_set():
        rules = (each for _, each in nnx.iter_modules(module) if isinstance(each, Rule))
        if any(rule.changes_gradient and rule.hook is None for rule in rules):
            _warn_if_differentiated(output)


@contextlib.contextmanager
def allowing_plain_gradients() -> Iterator[None]:
    """For code that wants the plain gradient."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


@jax.custom_jvp
def _warn_if_differentiated(output: Any) -> Any:
    return output


@_warn_if_differentiated.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    if not (_WARNED.is_set() or _QUIET.get()):
        _WARNED.set()
        warnings.warn(
            "This model has natural gradient or self-repair, which are off under nnx.grad and "
            "jax.grad: these are its plain gradients. Use nnkit.value_and_grad to turn them on.",
            stacklevel=1,
        )
    return primals[0], tangents[0]
