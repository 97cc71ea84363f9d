"""Computes chunks in tight batches, and gives them back in order, in bounded memory."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from nnkit._core.sizes import ceil_div
from nnkit.graph import Network, Schedule
from nnkit.graph.run.flattening import Structure, flatten
from nnkit.graph.run.running import run_packed
from nnkit.inference.chunks import Chunk, Context
from nnkit.inference.planners import Plan, Planner, PlannerChoice

logger = logging.getLogger(__name__)

Tag = TypeVar("Tag")

READ_AHEAD_BYTES, MAX_READ_AHEAD_FRAMES = 1 << 28, 100_000
# One batch's products fill the cores that the other's small kernels, and writing, leave idle.
AT_ONCE = 2


class BatchQueue:
    """Runs one series of chunks through a network that has one output."""

    def __init__(self, network: Network, schedule: Schedule):
        self._structure, self._weights = flatten({"network": network})
        self._input, self._ivector, (output,) = network.signature()
        self._subsampling = step = schedule.subsampling
        frame_bytes = 4 * (network.width(self._input) + network.width(output) // step)
        self._affordable = min(READ_AHEAD_BYTES // frame_bytes, MAX_READ_AHEAD_FRAMES)
        self._choice = PlannerChoice(network, schedule, self._affordable // AT_ONCE)
        self._planners, self._programs = dict[Context, Planner](), dict[Any, Callable]()

    def run(self, chunks: Iterable[tuple[Tag, Chunk]]) -> Iterator[tuple[Tag, Chunk]]:
        """Yields each chunk once it has its output, with the tag that it came with."""
        unread, queue = iter(chunks), deque[tuple[Tag, Chunk]]()
        waiting, running = dict[Chunk, None](), deque[Future]()
        held, ended = 0, False
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while queue or not ended:
                new, most = list[Chunk](), self._read_ahead()
                while not ended and max(held, len(queue)) < most:
                    if not (ended := (tagged := next(unread, None)) is None):
                        queue.append(tagged)
                        held += len((chunk := tagged[1]).frames)
                        new += [chunk] if chunk.output is None else []
                self._note(new, ended)
                waiting |= dict.fromkeys(new)
                while waiting and len(running) < AT_ONCE:
                    context = next(iter(waiting)).context
                    alike = (chunk for chunk in waiting if chunk.context == context)
                    plan = self._planners[context].plan(alike, ended)
                    taken = [chunk for row in plan.rows for chunk in row]
                    # Rather than run a batch that is mostly empty, wait until more can be read.
                    if running and not ended and len(taken) == len(waiting):
                        break
                    for chunk in taken:
                        del waiting[chunk]
                    running.append(pool.submit(self._prepare(plan, context)))
                if running:
                    running.popleft().result()
                while queue and queue[0][1].output is not None:
                    held -= len(queue[0][1].frames)
                    yield queue.popleft()

    def _read_ahead(self) -> int:
        """In frames: enough for the batches under way, and the next."""
        sizes = [each.batch_frames for each in self._planners.values()]
        batch_frames = max(self._choice.padded_frames, *sizes or [self._choice.packed_frames])
        return max(self._affordable, (AT_ONCE + 1) * batch_frames)

    def _note(self, chunks: list[Chunk], ended: bool) -> None:
        """The first chunks that are read with a context decide its planner."""
        for chunk in chunks:
            if (context := chunk.context) not in self._planners:
                lengths = [each.length for each in chunks if each.context == context]
                self._planners[context] = self._choice.choose(context, lengths, ended)
            self._planners[context].note(chunk.length)

    def _prepare(self, plan: Plan, context: Context) -> Callable[[], None]:
        """It is compiled in the caller's thread, whose JAX settings the others do not have."""
        arguments = self._weights, *self._arrays(plan, context)
        if (program := self._programs.get((plan.shape, context))) is None:
            time, rows, packed = plan.shape
            logger.debug(f"New {'packed' if packed else 'padded'} shape: {rows} x {time} frames.")
            with full_precision():
                lowered = _output.lower(self._structure, self._subsampling, context, *arguments)
                program = self._programs[plan.shape, context] = lowered.compile()

        def compute() -> None:
            outputs = np.asarray(program(*arguments), np.float32)
            for frames, row in zip(outputs, plan.rows, strict=False):
                for chunk in row:
                    own, frames = np.split(frames, [ceil_div(chunk.length, self._subsampling)])
                    chunk.output = [own[chunk.used].copy()]

        return compute

    def _arrays(self, plan: Plan, context: Context) -> tuple[dict, np.ndarray]:
        shape, first = plan.shape, plan.rows[0][0]
        time, features = shape.time + sum(context or ()), first.frames.shape[1]
        frames = np.zeros((shape.rows, time, features), np.float32)
        lengths = np.zeros((shape.rows, shape.sequences or 1), np.int32)
        ivector_width = 0 if first.ivector is None else len(first.ivector)
        ivectors = np.zeros((*lengths.shape, ivector_width), np.float32)
        for row, chunks in enumerate(plan.rows):
            start = 0
            for index, chunk in enumerate(chunks):
                stop = start + len(chunk.frames)
                frames[row, start:stop], start = chunk.frames, stop
                lengths[row, index] = chunk.length
                ivectors[row, index] = 0 if chunk.ivector is None else chunk.ivector
        if not shape.sequences:
            lengths, ivectors = lengths[:, 0], ivectors[:, 0]
        return {self._input: frames} | ({self._ivector: ivectors} if self._ivector else {}), lengths


def full_precision() -> AbstractContextManager:
    """Kaldi's products are float32, where a GPU's default is TF32."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


@partial(jax.jit, static_argnums=(0, 1, 2))
def _output(
    structure: Structure, step: int, context: Context, weights: list, inputs: dict, lengths: Any
) -> Any:
    network = structure.filled(weights)["network"]
    (output,) = run_packed(network, inputs, lengths, step, context).outputs.values()
    return output
