"""Computes pieces in batches of like length, and gives them back in order, in bounded memory."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit.graph import Network
from nnkit.inference.pieces import Frames, Piece
from nnkit.inference.shapes import Shapes

# A loop needs many rows for its products to run at speed. Anything else is best kept in cache.
RECURRENT_BATCH_FRAMES, BATCH_FRAMES = 10_000, 2_500
MOST_ROWS = 128
READ_AHEAD_BYTES = 1 << 28


@dataclass(eq=False)
class Task:
    piece: Piece
    vector: np.ndarray | None
    output: Frames | None = None


class Batches:
    """`network` has one output, one input of frames, and at most one `vector` for each sequence."""

    def __init__(self, network: Network, frames: str, vector: str | None, subsampling: int):
        self.frames, self.vector, self.subsampling = frames, vector, subsampling
        (output,) = network.tagged("output")
        recurrent = network.loops() or network.find(kind="Recurrent")
        batch_frames = RECURRENT_BATCH_FRAMES if recurrent else BATCH_FRAMES
        self.shapes = defaultdict[Any, Shapes](lambda: Shapes(batch_frames, MOST_ROWS))
        frame_bytes = 4 * (network.width(frames) + network.width(output) // subsampling)
        self.read_ahead = max(min(READ_AHEAD_BYTES // frame_bytes, 100_000), 2 * batch_frames)
        self.graph, self.state = nnx.split(network)

    def run(self, jobs: Iterable[tuple[Any, list[Task]]]) -> Iterator[tuple[Any, list[Task]]]:
        """Yields each job once all its tasks have their outputs."""
        queue, waiting, held = deque[tuple[Any, list[Task]]](), dict[Task, None](), 0
        jobs, ended = iter(jobs), False
        while queue or not ended:
            while not ended and (held < self.read_ahead and len(queue) < self.read_ahead):
                if not (ended := (job := next(jobs, None)) is None):
                    queue.append(job)
                    for task in job[1]:
                        self.shapes[task.piece.context].see(task.piece.length)
                        waiting[task], held = None, held + len(task.piece.frames)
            if waiting:
                self._run_batch(waiting, ended)
            while queue and not any(task in waiting for task in queue[0][1]):
                held -= sum(len(task.piece.frames) for task in queue[0][1])
                yield queue.popleft()

    def _run_batch(self, waiting: dict[Task, None], ended: bool) -> None:
        """The oldest task, with the longest others that fit its shape."""
        oldest = next(iter(waiting))
        context = oldest.piece.context
        time, rows = self.shapes[context].choose(oldest.piece.length, ended)
        fitting = (t for t in waiting if t.piece.context == context and t.piece.length <= time)
        tasks = sorted(fitting, key=lambda task: (task is not oldest, -task.piece.length))[:rows]
        shape = rows, time + sum(context or ()), oldest.piece.frames.shape[1]
        inputs: dict[str, np.ndarray] = {self.frames: np.zeros(shape, np.float32)}
        lengths = np.zeros(rows, np.int32)
        if self.vector is not None and oldest.vector is not None:
            inputs[self.vector] = np.zeros((rows, len(oldest.vector)), np.float32)
            inputs[self.vector][: len(tasks)] = [task.vector for task in tasks]
        for row, (frames, _, length, _) in enumerate(task.piece for task in tasks):
            inputs[self.frames][row, : len(frames)], lengths[row] = frames, length
        # Kaldi's products are float32, where a GPU's default is TF32.
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            outputs = _output(self.graph, self.subsampling, context, self.state, inputs, lengths)
        outputs = np.asarray(outputs, np.float32)
        for row, task in enumerate(tasks):
            task.output = outputs[row, : -(-task.piece.length // self.subsampling)].copy()
            del waiting[task]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _output(
    graph: Any, subsampling: int, context: Any, state: nnx.State, inputs: dict, lengths: Any
) -> Any:
    network = nnx.merge(graph, state, copy=True)
    (output,) = network(inputs, lengths, subsampling=subsampling, context=context).outputs.values()
    return output
