"""How the tuned loop lays out its work for a given shape. No choice here changes a result."""

from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from nnkit._core.sizes import ceil_div, round_up
from nnkit._core.xla import on_accelerator

Tree = TypeVar("Tree")

# Frames times sequences in a block. Products this wide run at full speed and stay in cache.
BLOCK_ROWS = 512
# The narrowest batch that fills a CPU's vector registers.
VECTOR_WIDTH = 8
MAX_REMAT_FRAMES = 64
# Fewer columns than this would lose more in each product than they save on padding.
COLUMN_GROUP = 16
# On average a sequence wastes half a block of its column.
PACKED_BLOCKS = 8

ACCELERATOR_BLOCK_ROWS = 16384
# The loop can stop early only between blocks.
MAX_ACCELERATOR_FRAMES = 128
MAX_UNROLL = 16
# cuBLAS's fast kernels need rows of a multiple of 16 bytes.
ALIGNMENT = 8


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
        unroll: Steps that are compiled as one, which a GPU starts as one CUDA graph. More than
            one needs whole blocks.
        alignment: The bias's input is repeated to fill out a block's operand to a multiple of this.
        packed: The loop is narrower than the batch, and sequences lie end to end in its columns.
    """

    batch: int
    time: int
    frames: int
    blocks: int
    width: int
    hoist: bool
    exact_steps: bool
    unroll: int = 1
    alignment: int = 1
    packed: bool = False

    def columns(self, rows: Float[Array, "batch features"]) -> Float[Array, "features width"]:
        """A state, in a step's layout."""
        return jnp.pad(rows.T, ((0, 0), (0, max(self.width - self.batch, 0))))

    def rows(self, columns: Float[Array, "features width"]) -> Float[Array, "batch features"]:
        return columns.T[: self.batch]


def plan_loop(batch: int, time: int, remat: bool, may_pack: bool = False) -> Plan:
    """Chooses a layout. `may_pack` says that there are lengths, and no step tells columns apart."""
    if on_accelerator():
        return accelerator_plan(batch, time, remat)
    if may_pack and 2 * batch >= 3 * COLUMN_GROUP and time >= PACKED_BLOCKS * VECTOR_WIDTH:
        return packed_plan(batch, time)
    return cpu_plan(batch, time, remat)


def packed_plan(batch: int, time: int) -> Plan:
    """Lengths that average two thirds of the longest then leave no column idle."""
    width = 2 * batch // 3 // COLUMN_GROUP * COLUMN_GROUP
    each = max(ceil_div(time, max(BLOCK_ROWS // width, 8)), PACKED_BLOCKS)
    blocks, frames = ceil_div(batch * each, width), ceil_div(time, each)
    return Plan(batch, time, frames, blocks, width, hoist=False, exact_steps=False, packed=True)


def cpu_plan(batch: int, time: int, remat: bool) -> Plan:
    width = batch
    if batch > VECTOR_WIDTH // 2:
        width = round_up(batch, VECTOR_WIDTH)
    blocks = _blocks(time, max(BLOCK_ROWS // width, 8), remat)
    # One product over [x; h] means copying the kernels side by side: too dear for a short call.
    fuse = width >= VECTOR_WIDTH and time * width >= BLOCK_ROWS
    frames = ceil_div(time, blocks)
    return Plan(batch, time, frames, blocks, width, hoist=not fuse, exact_steps=True)


def accelerator_plan(batch: int, time: int, remat: bool) -> Plan:
    most_frames = min(max(ACCELERATOR_BLOCK_ROWS // batch, MAX_UNROLL), MAX_ACCELERATOR_FRAMES)
    blocks = _blocks(time, most_frames, remat)
    # Compiling takes longer with each unrolled step, which a short call would not repay.
    most_unroll = min(max(time // 4, 1), MAX_UNROLL)
    groups = ceil_div(time, blocks * most_unroll)
    unroll = ceil_div(time, blocks * groups)
    frames = groups * unroll
    return Plan(
        batch,
        time,
        frames,
        blocks=ceil_div(time, frames),
        width=batch,
        hoist=True,
        exact_steps=False,
        unroll=unroll,
        alignment=ALIGNMENT,
    )


def _blocks(time: int, most_frames: int, remat: bool) -> int:
    return ceil_div(time, min(most_frames, MAX_REMAT_FRAMES) if remat else most_frames)
