"""Gradients with Kaldi's training rules: self-repair, clip counts and natural gradient."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.errors import TraceContextError
from jax import lax
from jaxtyping import Array, Bool

from nnkit._core.checks import is_traced
from nnkit._core.modules import Snapshot, modules_of_type
from nnkit._core.sharding import checks_variance, manual_axes, mapped_axes, varies, vary_like
from nnkit.functional.natural_gradient import WARM_UP_PASSES
from nnkit.layers.preconditioners import Preconditioned
from nnkit.layers.rules import Rule, RuleState

Stats = dict[str, Any]
"""Each training rule's next state, by its dotted path in the model."""

MAX_PASSES = WARM_UP_PASSES + 1


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> Callable[..., tuple[Any, nnx.State, Stats]]:
    """Makes a function that gives a loss and its gradients, with Kaldi's training rules on.

    It is like `nnx.value_and_grad`, but self-repair, clip counts and natural gradient act in the
    layers that have them. Each call updates those rules' state in the model by one minibatch, as it
    does dropout's keys. Kaldi's clip thresholds and repair scales assume a loss that is summed over
    frames. A rule's first minibatch is run up to four times, to start its statistics.

    Args:
        loss_fn: Takes the model, an `nnx.Module`, and then any other arguments. It returns a scalar
            to minimise.
        has_aux: `loss_fn` returns `(loss, aux)`, and so that pair is the first result.
        seed: With each rule's count of steps, it decides the rule's random draws.
        axis_name: The axis, or tuple of axes, of a surrounding `shard_map`, `pmap` or `vmap` that
            the minibatch is split over. The gradients and the rules' sums are added up over it, and
            the loss is not. Pass `()` if each shard trains a model of its own. A `shard_map` with
            `check_vma=True` needs none, since JAX then adds them up.

    Returns:
        A function with the arguments of `loss_fn`. It gives the loss, the gradients of the model's
        `nnx.Param`s, and the rules' new state, which `apply_stats` takes.

    Raises:
        ValueError: From that function, if its first argument is no module, two layers with natural
            gradient share a weight, or a surrounding map needs an `axis_name`.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> model = nnkit.layers.NaturalGradientAffine(3, 2, rngs=nnx.Rngs(0))
        >>> x = np.random.default_rng(0).normal(size=(10, 3))
        >>> def loss_fn(model, x):
        ...     return (model(x) ** 2).sum()
        >>> loss, grads, stats = nnx.jit(nnkit.value_and_grad(loss_fn))(model, x)
        >>> grads["kernel"].shape
        (2, 3)
        >>> list(stats)
        ['preconditioner.inputs', 'preconditioner.outputs']
    """

    @functools.wraps(loss_fn)
    def evaluate(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, nnx.State, Stats]:
        call = _Call(loss_fn, has_aux, seed, axis_name, model, (args, kwargs))
        result = call.run()
        call.keep(result.mutated)
        # A model that a transform closes over cannot change here, so that is left to the caller.
        with contextlib.suppress(TraceContextError):
            apply_stats(model, result.stats)
        return call.value(result.arrays), result.grads, result.stats

    return evaluate


def apply_stats(model: nnx.Module, stats: Stats) -> None:
    """Gives the model's training rules the state that `value_and_grad` returned.

    The model that was differentiated has it already, so this is for another copy of it, such as the
    one outside a `jax.jit`. Applying the same `stats` again changes nothing.

    Args:
        model: The module to change, in place. It has the same layers as the model that `stats` came
            from.
        stats: The third result of a function from `value_and_grad`.

    Raises:
        ValueError: If the model's rules have other paths than those in `stats`.
    """
    rules = modules_of_type(model, Rule)
    if rules.keys() != stats.keys():
        odd = sorted(rules.keys() ^ stats.keys())
        raise ValueError(f"stats are of another model: only one of the two has {odd[0]!r}.")
    for name, rule in rules.items():
        rule.state.set_value(stats[name])


class _Pass(NamedTuple):
    """One run of the minibatch.

    Attributes:
        arrays: The arrays among the leaves of what the loss returned, by position.
        mutated: New values of what the loss changed, such as random streams and batch statistics.
        again: Whether a rule was warming up, so that only `stats` is of use.
    """

    arrays: dict[int, Array]
    grads: nnx.State
    mutated: nnx.State
    stats: Stats
    again: Bool[Array, ""]


class _Call:
    """A call of the loss, taken apart so that it can be repeated on fresh copies."""

    def __init__(
        self,
        loss_fn: Callable,
        has_aux: bool,
        seed: int,
        axis_name: Hashable | None,
        model: nnx.Module,
        arguments: Any,
    ):
        if not isinstance(model, nnx.Module):
            raise ValueError(
                f"The first argument is a {type(model).__name__}, expected an nnx.Module."
            )
        self._loss_fn, self._has_aux, self._seed = loss_fn, has_aux, seed
        self._rules = modules_of_type(model, Rule)
        self._axes = _split_axes(axis_name, self._rules)
        self._adds_up = axis_name is not None
        self._leaves, self._structure = jax.tree.flatten(arguments, _is_stateful)
        others = {index: leaf for index, leaf in enumerate(self._leaves) if _is_stateful(leaf)}
        self._objects = model, others
        self._returned: tuple[list, Any] = [], None
        self._graph, self._params, self._rest = nnx.split(
            self._objects, lambda path, leaf: path[0] == 0 and isinstance(leaf, nnx.Param), ...
        )

    def run(self) -> _Pass:
        stats = {name: rule.state.get_value() for name, rule in self._rules.items()}
        stats = stats if self._axes else self._local(stats)
        if not any(rule.can_warm_up for rule in self._rules.values()):
            return self._pass(stats)
        # Under `jit`, even arithmetic on constants is traced.
        if not is_traced(jnp.add(0, 0), self._params, self._rest, self._leaves):
            result = self._pass(stats)
            for _ in range(MAX_PASSES - 1):
                result = self._pass(result.stats) if result.again else result
            return result
        # A loop, so that warming up adds nothing to compile. `jit` lets its body be traced once.
        run_pass = jax.jit(self._pass)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_pass, stats))
        first = blank._replace(stats=stats, again=~blank.again)
        return lax.while_loop(
            lambda carry: carry[1].again & (carry[0] < MAX_PASSES),
            lambda carry: (carry[0] + 1, run_pass(carry[1].stats)),
            (0, first),
        )[1]

    def keep(self, mutated: nnx.State) -> None:
        nnx.update(self._objects, mutated)

    def value(self, arrays: dict[int, Array]) -> Any:
        """What the loss returned. Its other leaves, such as strings, bypass the loop."""
        leaves, structure = self._returned
        return structure.unflatten([arrays.get(index, leaf) for index, leaf in enumerate(leaves)])

    def _pass(self, stats: Stats) -> _Pass:
        hooks = self._make_hooks(stats)

        def loss(params: nnx.State, accumulators: dict[str, Any]) -> tuple[Array, tuple]:
            model, others = objects = nnx.merge(self._graph, params, self._rest, copy=True)
            before = Snapshot(objects, nnx.Not(RuleState))
            _install_hooks(model, stats, hooks, accumulators, self._axes)
            leaves = [others.get(index, leaf) for index, leaf in enumerate(self._leaves)]
            args, kwargs = self._structure.unflatten(leaves)
            value = self._loss_fn(model, *args, **kwargs)
            returned, structure = jax.tree.flatten(value)
            arrays = {n: leaf for n, leaf in enumerate(returned) if isinstance(leaf, jax.Array)}
            static = [None if n in arrays else leaf for n, leaf in enumerate(returned)]
            self._returned = static, structure
            return value[0] if self._has_aux else value, (arrays, before.changes())

        point = self._local((self._params, {name: hook.sink for name, hook in hooks.items()}))
        (grads, sums), (arrays, mutated) = jax.grad(loss, (0, 1), has_aux=True)(*point)
        if self._adds_up:
            grads, sums = lax.psum((grads, sums), self._axes)

        gradient_model, _ = nnx.merge(self._graph, grads, self._rest, copy=True)
        _install_hooks(gradient_model, stats, hooks, sums, self._axes)
        _precondition(gradient_model)
        stats, again = _advance(modules_of_type(gradient_model, Rule))
        return _Pass(arrays, nnx.state(gradient_model, nnx.Param), mutated, stats, again)

    def _local(self, tree: Any) -> Any:
        """Given an `axis_name`, keeps `check_vma` from adding up the shards' gradients itself."""
        axes = self._axes or manual_axes()
        return vary_like(lax.axis_index(axes), tree) if self._adds_up and axes else tree

    def _make_hooks(self, stats: Stats) -> dict[str, Any]:
        def for_layers(rule: Rule, state: Any, index: Array) -> Any:
            def for_one(state: Any, key: Array) -> Any:
                return rule.make_hook(state, jax.random.fold_in(key, state.steps))

            key = jax.random.fold_in(jax.random.key(self._seed), index)
            return rule.per_layer(for_one)(state, jax.random.split(key, state.steps.shape))

        numbered = {name: (stats[name], np.int32(index)) for index, name in enumerate(self._rules)}
        return _for_each_rule(for_layers, self._rules, numbered)


def _split_axes(axis_name: Hashable | None, rules: dict[str, Rule]) -> tuple:
    """The named axes around this call that the minibatch is split over."""
    if axis_name is not None:
        return axis_name if isinstance(axis_name, tuple) else (axis_name,)
    active = [name for name, rule in rules.items() if rule.changes_gradient]
    axes = tuple(mapped_axes()) if active else ()
    for axis in axes:
        state = rules[active[0]].state.get_value()
        if not checks_variance(axis) or varies(state.steps, axis):
            raise ValueError(
                f"Under a map over {axis!r}, the training rule {active[0]!r} would see only one "
                f"shard's frames. Pass axis_name={axis!r} to nnkit.value_and_grad, which then adds "
                "up the gradients itself, or axis_name=() if each shard trains a model of its own."
            )
    return axes


def _for_each_rule(
    function: Callable, rules: dict[str, Rule], arguments: dict[str, tuple]
) -> dict[str, Any]:
    """Rules that are alike share one compiled copy of `function`, or deep models compile slowly."""
    groups, results = defaultdict[Any, list[str]](list), {}
    for name, rule in rules.items():
        types = tuple(map(jax.typeof, jax.tree.leaves(arguments[name])))
        groups[type(rule), getattr(rule, "options", name), types].append(name)
    for names in groups.values():
        call = functools.partial(function, rules[names[0]])
        if len(names) < 3:
            results |= {name: call(*arguments[name]) for name in names}
            continue
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *(arguments[name] for name in names))
        leaves, structure = jax.tree.flatten(lax.map(lambda each, call=call: call(*each), stacked))
        unstacked = map(structure.unflatten, zip(*map(jnp.unstack, leaves), strict=True))
        results |= dict(zip(names, unstacked, strict=True))
    return {name: results[name] for name in rules}


def _install_hooks(
    model: nnx.Module, stats: Stats, hooks: dict, accumulators: dict, axes: tuple
) -> None:
    for name, rule in modules_of_type(model, Rule).items():
        rule.state.set_value(stats[name])
        rule.outer_axes, rule.split_axes = manual_axes(), axes
        rule.hook = RuleState(hooks[name]._replace(sink=accumulators[name]))


def _precondition(gradient_model: nnx.Module) -> None:
    owners: dict[int, str] = {}
    for name, layer in modules_of_type(gradient_model, Preconditioned).items():
        before = [
            (each, each.get_value()) for each in vars(layer).values() if isinstance(each, nnx.Param)
        ]
        layer.precondition()
        for parameter, old in before:
            if parameter.get_value() is not old and owners.setdefault(id(parameter), name) != name:
                raise ValueError(
                    f"{owners[id(parameter)]!r} and {name!r} share a weight, and both use natural "
                    "gradient. Share the whole layer instead, or turn it off in one of them."
                )


def _advance(rules: dict[str, Rule]) -> tuple[Stats, Bool[Array, ""]]:
    """While any rule warms up, the others wait: they will see this minibatch again."""

    def is_warming_up(rule: Rule, state: Any, hook: Any) -> Array:
        return rule.is_warming_up(state, hook) & _finite(hook.sink)

    def advance(rule: Rule, state: Any, hook: Any) -> Any:
        moves = _finite(hook.sink) & (is_warming_up(rule, state, hook) | ~again)
        return optax.tree.where(moves, rule.advance(state, hook), state)

    def call(function: Callable) -> dict[str, Any]:
        def on_layers(rule: Rule, state: Any, hook: Any) -> Any:
            return rule.per_layer(functools.partial(function, rule))(state, hook)

        return _for_each_rule(on_layers, rules, arguments)

    arguments = {name: (rule.state.get_value(), rule.active_hook()) for name, rule in rules.items()}
    again = jnp.array([each.any() for each in call(is_warming_up).values()], bool).any()
    return call(advance), again


def _finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)
