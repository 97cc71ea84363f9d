"""The state of the training rules, and their part in `nnkit.value_and_grad`.

A rule is a child module of the layer that uses it, and acts through a backward hook. Its `hook` is
`None`, which turns it off, except on the copy of the model that `nnkit.value_and_grad`
differentiates. A hook's `sink` is its statistics accumulator: zeros that are differentiated with
the weights, and whose gradient is the minibatch's statistics.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nnkit._core.budget import reserve
from nnkit._core.host import filled
from nnkit._core.sharding import BATCH_AXIS, checks_variance, manual_axes
from nnkit.functional import (
    ActivationSums,
    ClipCounts,
    ClipOptions,
    RepairOptions,
    clip_repair_strength,
    repair_strengths,
    repaired_activation,
)
from nnkit.functional.rows import Mask
from nnkit.functional.self_repair import REPAIR_PROBABILITY
from nnkit.layers.module import Module

# Kaldi clears its sums for each training job, about this many frames. So they follow the model,
# and stay far below 2**24, where float32 stops counting.
HISTORY_FRAMES = 1 << 20
STORE_PROBABILITY = 0.5


class RuleState(nnx.Variable):
    """An NNX variable for the running state of self-repair, clip counts or natural gradient.

    It is not an `nnx.Param`, so no optimiser touches it. `nnkit.value_and_grad` updates it.
    """


class Rule(Module):
    """A state machine that takes one step per minibatch. Its methods are pure.

    Attributes:
        state: A named tuple with a scalar `steps`.
        hook: A named tuple from `make_hook`. After the backward pass, its `sink` has the sums.
        outer_axes: The manual mesh axes where the hook was set.
        split_axes: The named axes there that the minibatch is split over.
    """

    outer_axes: tuple = ()
    split_axes: tuple = ()

    def __init__(self, state: Any):
        self.state = RuleState(state)
        self.hook: RuleState | None = nnx.data(None)

    @property
    def can_warm_up(self) -> bool:
        """Whether it may need extra passes over its first minibatch, to start its statistics."""
        return False

    @property
    def changes_gradient(self) -> bool:
        """Whether it does more than gather statistics."""
        return self.can_warm_up

    def make_hook(self, state: Any, key: PRNGKeyArray) -> Any:
        """Makes this minibatch's backward hook, with its random draws and a zero accumulator."""
        raise NotImplementedError

    def is_warming_up(self, state: Any, hook: Any) -> Bool[Array, ""]:
        """Whether the minibatch has to be run again, once `advance` has seen it."""
        return jnp.bool_(False)

    def advance(self, state: Any, hook: Any) -> Any:
        """The next state, given a hook whose accumulator holds the minibatch's statistics."""
        raise NotImplementedError

    def summary(self) -> dict[str, Array]:
        """What the rule has seen, by name."""
        raise NotImplementedError

    def active_hook(self) -> Any:
        """The hook for a layer to put in its backward pass, or `None` if the rule is off."""
        if self.hook is None:
            return None
        # Shards that hold the same rows would each add them, with a share of their derivative.
        for axis in self.inner_axes() if self.changes_gradient else ():
            if axis != BATCH_AXIS and not checks_variance(axis):
                raise ValueError(
                    f"The training rules cannot tell whether a map inside the loss splits their "
                    f"rows over {axis!r}. Use shard_map with check_vma=True, or name the axis "
                    f"{BATCH_AXIS!r} if it does."
                )
        return self.hook.get_value()

    def inner_axes(self) -> tuple:
        """The manual mesh axes that the loss itself has entered."""
        return tuple(axis for axis in manual_axes() if axis not in self.outer_axes)

    def per_layer(self, function: Callable) -> Callable:
        """Maps `function` over any leading axes that `nnx.vmap` gave a stack of layers."""
        for _ in self.state.get_value().steps.shape:
            function = jax.vmap(function)
        return function


class SumsRule(Rule):
    """A rule whose state has `sums` over frames, which can be scaled, added and cleared."""


class RepairState(NamedTuple):
    """The sums, and how much self-repair has done.

    Attributes:
        repaired: Units pushed, added up over minibatches.
        considered: Units that the draw allowed to be pushed, likewise.
        stored: Whether a warm-up pass has already stored the current minibatch.
    """

    sums: ActivationSums
    repaired: Float[Array, ""]
    considered: Float[Array, ""]
    stored: Bool[Array, ""]
    steps: Int[Array, ""]


class RepairHook(NamedTuple):
    """One minibatch's accumulator, each unit's repair, and the two random draws."""

    sink: ActivationSums
    strengths: Float[Array, " width"]
    may_repair: Bool[Array, ""]
    store: Bool[Array, ""]


class SelfRepair(SumsRule):
    """An activation's statistics, and the repair that they call for."""

    def __init__(self, features: int, options: RepairOptions):
        reserve(features, features, features)
        sums = ActivationSums.zeros(features)
        super().__init__(RepairState(sums, _zero(), _zero(), _zero(bool), _zero(jnp.int32)))
        self.options = options

    @property
    def can_warm_up(self) -> bool:
        return self.options.scale > 0

    def activate(self, x: Float[Array, "*rows width"], mask: Mask) -> Float[Array, "*rows width"]:
        """The activation, with its statistics and repair if the rule is on."""
        hook, kind = self.active_hook(), self.options.kind
        if hook is None:
            return repaired_activation(kind, x)
        strengths = hook.strengths if self.options.scale else None
        return repaired_activation(
            kind, x, mask, strengths=strengths, sink=hook.sink, store=hook.store
        )

    def activate_columns(self, x: Float[Array, "width batch"], mask: Mask) -> Array:
        """Likewise, for one that is elementwise."""
        return self.activate(x, None) if self.hook is None else self.activate(x.T, mask).T

    def make_hook(self, state: RepairState, key: PRNGKeyArray) -> RepairHook:
        may_repair, store = draw(key, REPAIR_PROBABILITY, STORE_PROBABILITY)
        store = (state.sums.frames == 0) | (store & ~state.stored)
        strengths = repair_strengths(state.sums, may_repair, self.options)
        return RepairHook(optax.tree.zeros_like(state.sums), strengths, may_repair, store)

    def is_warming_up(self, state: RepairState, hook: RepairHook) -> Bool[Array, ""]:
        return self.can_warm_up & (state.sums.frames == 0) & (hook.sink.frames > 0)

    def advance(self, state: RepairState, hook: RepairHook) -> RepairState:
        stepped = RepairState(
            _accumulate(state.sums, hook.sink),
            state.repaired + jnp.count_nonzero(hook.strengths),
            state.considered + hook.may_repair * len(hook.strengths),
            jnp.bool_(False),
            state.steps + 1,
        )
        warmed = state._replace(sums=hook.sink, stored=jnp.bool_(True))
        return optax.tree.where(self.is_warming_up(state, hook), warmed, stepped)

    def summary(self) -> dict[str, Array]:
        state = self.state.get_value()
        frames = jnp.maximum(state.sums.frames, 1)[..., None]
        return {
            "frames": state.sums.frames,
            "mean_value": state.sums.values / frames,
            "mean_slope": state.sums.slopes / frames,
            "derivative_rms": jnp.sqrt(state.sums.squared_derivatives / frames),
            "repaired_proportion": state.repaired / jnp.maximum(state.considered, 1),
        }


class ClipState(NamedTuple):
    """`repaired` counts the minibatches, of `steps`, on which self-repair ran."""

    sums: ClipCounts
    repaired: Float[Array, ""]
    steps: Int[Array, ""]


class ClipHook(NamedTuple):
    """One minibatch's accumulator, and the strength of its repair."""

    sink: ClipCounts
    strength: Float[Array, ""]


class ClipCounter(SumsRule):
    """ClipGradient's counts, and the repair that they call for."""

    def __init__(self, options: ClipOptions):
        super().__init__(ClipState(ClipCounts.zeros(), _zero(), _zero(jnp.int32)))
        self.options = options

    @property
    def changes_gradient(self) -> bool:
        options = self.options
        counts = options.by_norm and options.threshold > 0
        return counts and options.repair_scale > 0 and options.repair_threshold < 1

    def repair_axes(self) -> tuple:
        """The named axes over which the backward pass adds up norms, so every shard must run it."""
        repairs = self.changes_gradient and self.hook is not None
        return self.split_axes + self.inner_axes() if repairs else ()

    def make_hook(self, state: ClipState, key: PRNGKeyArray) -> ClipHook:
        (may_repair,) = draw(key, REPAIR_PROBABILITY)
        strength = clip_repair_strength(state.sums, may_repair, self.options)
        return ClipHook(ClipCounts.zeros(), strength)

    def advance(self, state: ClipState, hook: ClipHook) -> ClipState:
        repaired = (hook.strength > 0) & (hook.sink.frames > 0)
        return ClipState(
            _accumulate(state.sums, hook.sink), state.repaired + repaired, state.steps + 1
        )

    def summary(self) -> dict[str, Array]:
        state = self.state.get_value()
        return {
            "frames": state.sums.frames,
            "clipped_proportion": state.sums.proportion,
            "repaired_minibatches": state.repaired,
        }


def draw(key: PRNGKeyArray, *probabilities: float) -> list[Bool[Array, ""]]:
    return list(jax.random.bernoulli(key, jnp.array(probabilities, jnp.float32)))


def _accumulate(sums: Any, increment: Any) -> Any:
    restart = (sums.frames >= HISTORY_FRAMES) & (increment.frames > 0)
    return optax.tree.where(restart, increment, jax.tree.map(jnp.add, sums, increment))


def _zero(dtype: DTypeLike = jnp.float32) -> Array:
    return filled((), 0, dtype)
