"""Computes pieces in tight batches, and gives them back in order, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit._core.sizes import ceil_div
from nnkit.graph import Network
from nnkit.graph.run.layouts import Margins
from nnkit.graph.run.running import run_packed
from nnkit.graph.schedule.schedule import Schedule
from nnkit.inference.packing import Packer
from nnkit.inference.pieces import Frames, Piece
from nnkit.inference.shapes import Shape, Shapes

# A loop needs many rows for its products to run at speed. Anything else is best kept in cache.
RECURRENT_BATCH_FRAMES, BATCH_FRAMES = 10_000, 2_500
PACKED_LOOP_ROWS, PACKED_TIME = 8, 2048
MOST_ROWS = 128
# The rows' context may come to this many times a batch's frames.
MOST_CONTEXT_RATIO = 4
MOST_CANDIDATES = 2048
READ_AHEAD_BYTES, MOST_READ_AHEAD_FRAMES = 1 << 28, 100_000
# One batch's products fill the cores that the other's small kernels, and writing, leave idle.
AT_ONCE = 2


@dataclass(eq=False)
class Task:
    """A task that comes with its `output`, in blocks, only keeps its place in the order."""

    label: Any
    piece: Piece
    vector: np.ndarray | None
    output: Iterable[Frames] | None = None


class Batches:
    """`network` has one output, one input of frames, and at most one `vector` for each sequence."""

    def __init__(self, network: Network, schedule: Schedule, frames: str, vector: str | None):
        self.frames, self.vector, self.subsampling = frames, vector, schedule.subsampling
        (output,) = schedule.outputs
        loops, modules = network.loops(), network.find(kind="Recurrent")
        batch_frames = RECURRENT_BATCH_FRAMES if loops or modules else BATCH_FRAMES
        self._batch_frames, self._shapes = batch_frames, dict[Any, Shapes]()
        frame_bytes = 4 * (network.width(frames) + network.width(output) // self.subsampling)
        affordable = min(READ_AHEAD_BYTES // frame_bytes, MOST_READ_AHEAD_FRAMES)
        self._padded_read_ahead = max(affordable, (AT_ONCE + 1) * batch_frames)
        # An LSTM node would unpack its rows again.
        self.packer = None if modules else _packer(schedule, bool(loops), affordable // AT_ONCE)
        graph, state = nnx.split(network)
        self._weights, structure = jax.tree.flatten(state)
        self._structure, self._programs = (graph, structure), dict[Any, Callable]()

    @property
    def read_ahead(self) -> int:
        """In frames: enough for the batches under way, and the next."""
        packed = self.packer.batch_frames if self.packer else 0
        return max(self._padded_read_ahead, (AT_ONCE + 1) * packed)

    def run(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yields each task once it has its output."""
        with ThreadPoolExecutor(AT_ONCE) as pool:
            yield from self._run(iter(tasks), pool)

    def _run(self, tasks: Iterator[Task], pool: Executor) -> Iterator[Task]:
        queue, waiting, running = deque[Task](), dict[Task, None](), deque[Future]()
        held, ended = 0, False
        while queue or not ended:
            while not ended and (held < self.read_ahead and len(queue) < self.read_ahead):
                if not (ended := (task := next(tasks, None)) is None):
                    queue.append(task)
                    held += len(task.piece.frames)
                    if task.output is None:
                        self._shapes_for(task.piece.context).see(task.piece.length)
                        waiting[task] = None
            while waiting and len(running) < AT_ONCE:
                shape, rows = self._next_batch(waiting, ended)
                # Rather than run a batch that is mostly empty, wait until more can be read.
                if running and not ended and len(waiting) == sum(map(len, rows)):
                    break
                for task in (task for row in rows for task in row):
                    del waiting[task]
                running.append(pool.submit(self._prepared(shape, rows)))
            if running:
                running.popleft().result()
            while queue and queue[0].output is not None:
                held -= len(queue[0].piece.frames)
                yield queue.popleft()

    def _shapes_for(self, context: tuple[int, int] | None) -> Shapes:
        if context not in self._shapes:
            rows = MOST_CONTEXT_RATIO * self._batch_frames // max(sum(context or ()), 1)
            self._shapes[context] = Shapes(self._batch_frames, min(rows, MOST_ROWS))
        return self._shapes[context]

    def _next_batch(self, waiting: dict[Task, None], ended: bool) -> tuple[Shape, list[list[Task]]]:
        """The oldest task, with others that fit its shape."""
        oldest = next(iter(waiting))
        context = oldest.piece.context
        alike = (task for task in waiting if task.piece.context == context)
        if self.packer and not self._programs:
            lengths = [task.piece.length for task in waiting]
            if context is not None or not self.packer.saves_work(lengths):
                self.packer = None
            elif ended and len(lengths) <= MOST_CANDIDATES:
                self.packer = self.packer.fitted(lengths)
        if self.packer and context is None:
            tasks = [*islice(alike, MOST_CANDIDATES)]
            shape, rows = self.packer.fill(task.piece.length for task in tasks)
            return shape, [[tasks[index] for index in row] for row in rows]
        shape = self._shapes_for(context).choose(oldest.piece.length, ended)
        fitting = (task for task in alike if task.piece.length <= shape.time)
        tasks = sorted(fitting, key=lambda task: (task is not oldest, -task.piece.length))
        return shape, [[task] for task in tasks[: shape.rows]]

    def _prepared(self, shape: Shape, rows: list[list[Task]]) -> Callable[[], None]:
        """It is compiled in the caller's thread, whose JAX settings the others do not have."""
        context = rows[0][0].piece.context
        arguments = self._weights, *self._arrays(shape, rows)
        if (shape, context) not in self._programs:
            with full_precision():
                traced = _output.trace(self._structure, self.subsampling, context, *arguments)
                self._programs[shape, context] = traced.lower().compile()

        def compute() -> None:
            outputs = np.asarray(self._programs[shape, context](*arguments), np.float32)
            for frames, row in zip(outputs, rows, strict=False):
                for task in row:
                    own, frames = np.split(frames, [ceil_div(task.piece.length, self.subsampling)])
                    task.output = [own[task.piece.used].copy()]

        return compute

    def _arrays(self, shape: Shape, rows: list[list[Task]]) -> tuple[dict, np.ndarray]:
        first, places = rows[0][0], (shape.rows, shape.places or 1)
        time, features = shape.time + sum(first.piece.context or ()), first.piece.frames.shape[1]
        frames = np.zeros((shape.rows, time, features), np.float32)
        lengths = np.zeros(places, np.int32)
        vectors = np.zeros((*places, 0 if first.vector is None else len(first.vector)), np.float32)
        for index, row in enumerate(rows):
            start = 0
            for place, task in enumerate(row):
                stop = start + len(task.piece.frames)
                frames[index, start:stop], start = task.piece.frames, stop
                lengths[index, place] = task.piece.length
                vectors[index, place] = 0 if task.vector is None else task.vector
        if not shape.places:
            lengths, vectors = lengths[:, 0], vectors[:, 0]
        return {self.frames: frames} | ({self.vector: vectors} if self.vector else {}), lengths


def full_precision() -> AbstractContextManager:
    """Kaldi's products are float32, where a GPU's default is TF32."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def _packer(schedule: Schedule, loops: bool, most_frames: int) -> Packer:
    slot = Margins.of(schedule).slot
    if not loops:
        return Packer(slot, 2 * PACKED_TIME, 2 * PACKED_TIME)
    # Subsampling takes the place of folding, which would have widened the loop.
    rows = PACKED_LOOP_ROWS * min(schedule.subsampling, 2)
    rows = max(min(rows, most_frames // PACKED_TIME), ceil_div(PACKED_LOOP_ROWS, 2))
    return Packer(slot, rows * PACKED_TIME, PACKED_TIME)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _output(
    structure: Any, subsampling: int, context: Any, weights: list, inputs: dict, lengths: Any
) -> Any:
    graph, state = structure
    network = nnx.merge(graph, state.unflatten(weights), copy=True)
    (output,) = run_packed(network, inputs, lengths, subsampling, context).outputs.values()
    return output
