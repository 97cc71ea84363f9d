"""The transducer's cases. A lattice is batch, time, labels, tokens and the joint's width."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

import nnkit
from benchmarks.cases import Call, Case, Jitted, Target, Workload, between, noise, on_gpu
from benchmarks.search_task import search_task
from nnkit import transducer


class Lattice(NamedTuple):
    """Lengths are spread from 60% to 100%."""

    batch: int
    time: int
    labels: int
    tokens: int
    features: int = 0
    seed: int = 0

    def targets(self) -> list[np.ndarray]:
        shares, rng = np.linspace(1, 0.6, self.batch), np.random.default_rng(self.seed)
        labels = rng.integers(1, self.tokens, (self.batch, self.labels))
        return [np.int32(each) for each in (labels, shares * self.time, shares * self.labels)]

    def joint_arrays(self) -> list[np.ndarray]:
        """The joint's kernel and bias, and its two inputs."""
        batch, frames, labels, tokens, width, seed = self
        inputs = noise(seed, batch, frames, width), noise(seed + 1, batch, labels + 1, width)
        return [noise(seed, width, tokens) * width**-0.5, noise(seed, tokens), *inputs]

    @property
    def nodes(self) -> int:
        _, frames, labels = self.targets()
        return int(frames @ (labels + 1))

    def __str__(self) -> str:
        return ", ".join(str(size) for size in self[:5] if size)


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    def frames(least: int, most: int) -> int:
        return max(int(between(rng, least, most) * scale), 10)

    seed, target = between(rng, 0, 10**6), Target(2 if on_gpu() else 15)
    case = partial(Case, target=target, torchaudio=True)
    small = Lattice(32, frames(80, 120), between(rng, 15, 25), between(rng, 28, 50), 128, seed)
    large = Lattice(8, frames(150, 250), between(rng, 35, 50), between(rng, 400, 600), 256, seed)
    for each in small, large:
        logits = each._replace(features=0)
        yield case("RNN-T loss from logits", str(logits), partial(_from_logits, logits))
    for each in small, large:
        yield case("RNN-T loss with its joint", str(each), partial(_with_joint, each))
    sizes = [(between(rng, 28, 50), 128), (between(rng, 400, 600), 512)]
    for (tokens, width), batch in (sizes[0], 32), (sizes[1], 32), (sizes[1], 1):
        time = frames(80, 120)
        build = partial(_search, seed, tokens, width, batch, time)
        size = f"{batch} x up to {time} frames, {tokens} tokens, {width} wide"
        yield case("Beam search, beam 4", size, build, target=target if batch > 1 else None)


def gradient(loss: Callable, *arguments: Any) -> Call:
    return Jitted(jax.value_and_grad(lambda *each: loss(*each).sum()), *arguments)


def fused_loss(arrays: list, targets: list) -> jax.Array:
    return transducer.fused_rnnt_loss(transducer.JointWeights(*arrays[:2]), *arrays[2:], *targets)


def _pruned_loss(arrays: list, targets: list) -> jax.Array:
    """With its simple joint's two output layers."""
    joint = transducer.JointWeights(*arrays[:2]), *arrays[2:4]
    simple = arrays[2] @ arrays[4], arrays[3] @ arrays[5]
    losses = transducer.pruned_rnnt_loss(*joint, simple, *targets)
    return losses.pruned + 0.5 * losses.simple


def _from_logits(shape: Lattice) -> Workload:
    from benchmarks.torch_transducer import loss_call

    logits = noise(shape.seed, shape.batch, shape.time, shape.labels + 1, shape.tokens)
    targets = shape.targets()
    theirs = loss_call([logits], targets)
    np.testing.assert_allclose(nnkit.rnnt_loss(logits, *targets).sum(), theirs(), rtol=1e-4)
    ours = {"function": gradient(lambda x, y: nnkit.rnnt_loss(x, *y), logits, targets)}
    # Two passes over the valid nodes, and the whole gradient written.
    moved = 8 * shape.nodes * shape.tokens + logits.nbytes
    return Workload(ours, {"torchaudio": theirs}, moved_bytes=moved)


def _with_joint(shape: Lattice) -> Workload:
    from benchmarks.torch_transducer import loss_call

    arrays, targets, rngs = shape.joint_arrays(), shape.targets(), nnx.Rngs(shape.seed)
    theirs = loss_call(arrays, targets)
    np.testing.assert_allclose(fused_loss(arrays, targets).sum(), theirs(), rtol=1e-3)
    predictor = transducer.StatelessPredictor(shape.tokens, shape.features, rngs=rngs)
    joint = transducer.Joint(shape.features, shape.tokens, rngs=rngs)
    joint.kernel[...], joint.bias[...] = arrays[:2]
    model = transducer.Transducer(nnx.Sequential(), predictor, joint)

    def module_loss(both: tuple, targets: list) -> jax.Array:
        return both[0].loss(both[1], targets[1], targets[0], targets[2])

    ours = {
        "function": gradient(fused_loss, arrays, targets),
        "module": gradient(module_loss, (model, arrays[2]), targets),
        "function, pruned": gradient(_pruned_loss, arrays + arrays[:1] * 2, targets),
    }
    flops = 6.0 * shape.nodes * shape.features * shape.tokens
    return Workload(ours, {"torchaudio": theirs}, flops=flops, less_work=("function, pruned",))


def _search(*sizes: int) -> Workload:
    """Without the encoder. torchaudio takes the utterances one at a time."""
    from benchmarks.torch_transducer import TorchSearch

    model, encoded, lengths, references = search_task(*sizes)
    peer = TorchSearch(model, beam=4)

    def ours() -> list:
        result = transducer.beam_search(model, encoded, lengths, beam=4)
        return [entries[0].tokens for entries in result.lists()]

    def theirs() -> list:
        return [peer(frames[:length]) for frames, length in zip(encoded, lengths, strict=True)]

    errors = (transducer.word_errors(references, map(list, call())) for call in (ours, theirs))
    note = "{} errors, and the peer {}".format(*(each.errors for each in errors))
    # At the least, the joint runs for each hypothesis of each frame.
    flops = 2.0 * 4 * lengths.sum() * model.joint.kernel.size
    return Workload({"function": ours}, {"torchaudio": theirs}, flops=float(flops), note=note)
