"""Workarounds for XLA's optimiser. None changes a result, only the compiled program.

Each says what XLA does without it, and the JAX version and device on which that is known. To see
whether a later version still needs one, replace it with the plain code that its docstring gives,
and compare `jax.jit(f).lower(...).compile().as_text()` and `make bench`.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

Tree = TypeVar("Tree")


def on_accelerator() -> bool:
    """Whether the program being traced is for a GPU or TPU.

    There, a small step's time goes on launching kernels and not on arithmetic.
    """
    device = jax.default_device.value or jax.default_backend()
    return (device if isinstance(device, str) else device.platform) != "cpu"


@jax.custom_jvp
def computed_once(x: Array) -> Array:
    """Returns `x`, which several operations read, and has XLA store it.

    XLA fuses cheap elementwise work into each of its readers. In a residual network, each layer
    then recomputes the sums of all the layers before it. XLA does not duplicate a division, so
    this divides by a 1 that it cannot fold.

    Needed by JAX 0.10.2 on a CPU. `lax.optimization_barrier` does not stop it before JAX 0.11.
    """
    return x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype)


computed_once.defjvp(lambda primals, tangents: (computed_once(*primals), *tangents))


def stored_transpose(matrix: Array) -> Array:
    """Returns `matrix.T` as an array of its own, to be the left side of a matrix product.

    XLA would fold the transpose into the product, which then runs up to several times slower.

    Needed by JAX 0.10.2 on a CPU.
    """
    return lax.optimization_barrier(matrix.T)


def keep_flat(arrays: Tree) -> Tree:
    """Returns `arrays`, the flattened inputs or outputs of some elementwise work.

    XLA vectorises a flat array twice as well as one whose rows are only a batch long, but it would
    cancel the reshapes on either side of the work.

    Needed by JAX 0.10.2 on a CPU. An accelerator's loop does not flatten.
    """
    return lax.optimization_barrier(arrays)


def step_barrier(carry: Tree, unroll: int) -> Tree:
    """Returns `carry`, which a loop that is unrolled `unroll` times passes from step to step.

    XLA would have each unrolled step recompute it from all the steps before it.

    Only an accelerator's loops are unrolled. They were tuned with JAX 0.11.2 on NVIDIA GPUs.
    """
    return lax.optimization_barrier(carry) if unroll > 1 else carry


def backward_step_barrier(carry: Tree, unroll: int) -> Tree:
    """Returns `carry`, with a `step_barrier` on its derivative alone.

    A backward pass reads the value from memory, and a barrier would make a kernel of that read.

    As for `step_barrier`: JAX 0.11.2 on NVIDIA GPUs.
    """
    return jax.tree.map(_barrier_on_derivative, carry) if unroll > 1 else carry


@jax.custom_jvp
def _barrier_on_derivative(x: Array) -> Array:
    return x


_barrier_on_derivative.defjvps(lambda tangent, result, x: lax.optimization_barrier(tangent))


def zero_after(*trees: Any) -> Bool[Array, ""]:
    """Returns `False`, computed from the first array of each tree, to fill a loop's buffers with.

    Given constant zeros, XLA fills the buffers of every loop at the start of the program, and by
    copying one from another. These are filled only once the loop's own inputs exist.

    Needed by JAX 0.10.2 on a CPU.
    """
    firsts = [leaf for tree in trees for leaf in jax.tree.leaves(tree)[:1]]
    magnitude = jnp.abs(sum((leaf[(0,) * leaf.ndim] for leaf in firsts), jnp.float32(0)))
    return magnitude < -magnitude


def in_backward_pass(saved: Array, needed: Bool[Array, "..."]) -> Array:
    """Returns `saved` from the forward pass, as zeros where it is not `needed`.

    `needed` has to depend on a derivative. XLA would otherwise do the backward pass's work on
    `saved` during the forward pass, and hold the results in more buffers.

    Needed by JAX 0.10.2 on a CPU.
    """
    return jnp.where(needed, saved, 0)


@jax.custom_jvp
def one_pass_tanh(x: Array) -> Array:
    """Returns `jnp.tanh(x)`, with a derivative rule that uses the incoming derivative once.

    JAX's own rule uses it twice, which costs XLA another pass over memory.

    Needed by JAX 0.10.2 on a CPU.
    """
    return jnp.tanh(x)


one_pass_tanh.defjvps(lambda tangent, result, x: tangent * (1 - result * result))


@jax.custom_batching.custom_vmap
def unbatched_max(counts: Int[Array, "..."]) -> Int[Array, ""]:
    """Returns `counts.max()`, taken over the axes of any `vmap` too, as a loop's trip count.

    If the count differed along a mapped axis, each step would select between the old and the new
    value of all that the loop carries, and so copy it.

    Needed by JAX 0.10.2 on any device: it is how `vmap` batches a `while_loop`.
    """
    return counts.max()


unbatched_max.def_vmap(lambda axis_size, batched, counts: (unbatched_max(counts), False))
