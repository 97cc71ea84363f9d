"""How the tuned loop lays out its work for a given shape. No choice here changes a result."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Frames times sequences in a block. Products this wide run at full speed and stay in cache.
BLOCK_ROWS = 512
# The narrowest batch that fills a CPU's vector registers.
VECTOR_WIDTH = 8
MAX_REMAT_FRAMES = 64


@dataclass(frozen=True)
class Plan:
    """The layout of one loop.

    Attributes:
        frames: Steps in a block.
        blocks: Blocks that cover the time axis.
        width: The batch, padded to suit the vector registers.
        hoist: Multiply a block's inputs at once, rather than each frame's together with `h`.
        exact_steps: End a block at the longest sequence's last frame. An accelerator would have
            to ask the host at every step whether to go on, so it runs whole blocks.
    """

    batch: int
    time: int
    frames: int
    blocks: int
    width: int
    hoist: bool
    exact_steps: bool

    def columns(self, rows: Float[Array, "batch features"]) -> Float[Array, "features width"]:
        """A state, in a step's layout."""
        return jnp.pad(rows.T, ((0, 0), (0, self.width - self.batch)))

    def rows(self, columns: Float[Array, "features width"]) -> Float[Array, "batch features"]:
        return columns.T[: self.batch]


def plan_loop(batch: int, time: int, remat: bool) -> Plan:
    on_cpu = jax.default_backend() == "cpu"
    width = batch
    if on_cpu and batch > VECTOR_WIDTH // 2:
        width = _ceil_div(batch, VECTOR_WIDTH) * VECTOR_WIDTH
    most_frames = max(BLOCK_ROWS // width, 8)
    if remat:
        most_frames = min(most_frames, MAX_REMAT_FRAMES)
    blocks = _ceil_div(time, most_frames)
    # One product over [x; h] means copying the kernels side by side: too dear for a short call.
    fuse = on_cpu and width >= VECTOR_WIDTH and time * width >= BLOCK_ROWS
    frames = _ceil_div(time, blocks)
    return Plan(batch, time, frames, blocks, width, hoist=not fuse, exact_steps=on_cpu)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
