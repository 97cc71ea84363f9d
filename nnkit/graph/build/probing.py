"""Tries a user's module on made-up inputs, even while its real weights are traced."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit._core.checks import is_traced
from nnkit._core.modules import modules_of_type
from nnkit.layers import RuleState

Finding = TypeVar("Finding")

# Moves an input by well over its rounding, to show how far rounding could move an output.
NUDGE = 1 + 1e-5
# Of how far back a frame is: the allowed pairs, the forbidden ones, and a term for the logits.
_CAUSAL_FORMS = lambda lag: lag >= 0, lambda lag: lag < 0, lambda lag: np.where(lag < 0, -1e4, 0)


class StandIn(NamedTuple):
    """A module's structure with random weights, so that no layer of zeros hides a fault.

    Attributes:
        guessed: The paths of its made-up values for what may be tables of indices or masks.
    """

    graph: nnx.GraphDef
    state: nnx.State
    guessed: frozenset[str]

    @property
    def faithful(self) -> bool:
        return not self.guessed

    def with_causal_masks(self) -> Iterator["StandIn"]:
        """Copies whose guesses hide later frames, in each of the usual ways of storing that."""

        def guess(form: Callable, path: Any, leaf: Any) -> Any:
            if jax.tree_util.keystr(path) not in self.guessed:
                return leaf
            columns = np.arange(leaf.shape[-1])
            square = leaf.ndim > 1 and leaf.shape[-2] == leaf.shape[-1]
            values = form(columns[:, None] - columns) if square else columns
            return jnp.asarray(np.broadcast_to(values, leaf.shape).astype(leaf.dtype))

        for form in _CAUSAL_FORMS if self.guessed else ():
            yield self._replace(state=jax.tree.map_with_path(partial(guess, form), self.state))

    def module(self, seed: int = 0) -> Any:
        """A new copy, with dropout off. `seed` starts its random streams."""
        (module,) = copies = nnx.merge(self.graph, self.state, copy=True)
        for each in modules_of_type(copies, nnx.Module).values():
            if hasattr(each, "deterministic"):
                each.deterministic = True
            # A call may override that.
            if isinstance(each, nnx.Dropout):
                each.rate = 0.0
            elif isinstance(each, nnx.MultiHeadAttention):
                each.dropout_rate = 0.0
        for each in modules_of_type(copies, nnx.RngKey).values():
            each.set_value(jax.random.split(jax.random.key(seed), each.shape))
        return module


def probed(probe: Callable[..., Finding], module: Any, *settings: Any) -> Finding:
    """`probe(stand_in, *settings)`, which is run once for each structure of module."""
    graph, state = nnx.split((module,))
    shapes = tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(state))
    try:
        findings = _findings(probe, graph, shapes, is_traced(state), settings)
    except TypeError:  # It has an attribute that cannot be hashed.
        findings = []
    if not findings:
        wide = jax.config.read("jax_enable_x64")

        def run() -> Finding:
            with jax.enable_x64(wide), jax.default_matmul_precision("highest"):
                return probe(_stand_in(graph, state), *settings)

        # JAX's traces and meshes belong to a thread, so a new one is outside them all.
        with ThreadPoolExecutor(1) as pool:
            findings.append(pool.submit(run).result())
    return findings[0]


def differs(found: Any, expected: Any, nudged: Any) -> bool:
    """By more than rounding. `nudged` is `expected` from nudged inputs and other random numbers."""
    rounding = max(1e-4, 4 * float(jnp.finfo(jnp.result_type(float, expected)).eps))
    found, expected, nudged = (np.asarray(each, np.float64) for each in (found, expected, nudged))
    known = np.isfinite(expected) & np.isfinite(nudged)
    found, expected, nudged = found[known], expected[known], nudged[known]
    scale, noise = (np.abs(each).max(initial=0) for each in (expected, nudged - expected))
    return not (np.abs(found - expected) <= rounding * scale + 4 * noise).all()


@lru_cache(maxsize=256)
def _findings(*key: Any) -> list:
    return []


def _stand_in(graph: nnx.GraphDef, state: nnx.State) -> StandIn:
    rng, guessed = np.random.default_rng(0), []

    def array(name: str, holder: Any, leaf: Any) -> Any:
        shape, dtype = jnp.shape(leaf), jnp.result_type(leaf)
        floating = jnp.issubdtype(dtype, jnp.floating)
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(0), shape)
        if not (floating and isinstance(holder, nnx.Param | nnx.BatchStat)):
            if not (is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
                return leaf
            square = len(shape) > 1 and shape[-1] == shape[-2]
            counts = isinstance(holder, RuleState | nnx.RngState)
            if shape and (square or not floating) and not counts:
                guessed.append(name)
        if not floating:
            values = np.zeros(shape)
        elif len(shape) > 1:
            values = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]) or 1)
        else:
            # Any other vector may be a scale or a variance.
            values = rng.uniform(*((-0.5, 0.5) if "bias" in name else (0.5, 1.5)), shape)
        return jax.device_put(np.asarray(values, dtype))

    def filled(path: Any, holder: Any) -> Any:
        return jax.tree.map_with_path(
            lambda inner, leaf: array(jax.tree_util.keystr(path + inner), holder, leaf), holder
        )

    state = jax.tree.map_with_path(filled, state, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return StandIn(graph, state, frozenset(guessed))
