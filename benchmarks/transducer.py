"""Times the transducer beside torchaudio: `python -m benchmarks.transducer [TABLE ...]`.

Both run on JAX's default device.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torchaudio.functional import rnnt_loss as torch_rnnt_loss

import nnkit
from benchmarks.timing import describe_machine, print_header, print_row, race
from benchmarks.torch_transducer import TorchSearch, device, synchronised
from nnkit import data, formats, transducer


class Lattice(NamedTuple):
    batch: int
    time: int
    labels: int
    tokens: int
    features: int = 0
    unequal: bool = False

    def targets(self) -> list[np.ndarray]:
        shares = np.linspace(1, 0.3 if self.unequal else 1, self.batch)
        labels = np.random.default_rng(0).integers(1, self.tokens, (self.batch, self.labels))
        return [
            each.astype(np.int32) for each in (labels, shares * self.time, shares * self.labels)
        ]

    def sides(self) -> list[np.ndarray]:
        """The joint's kernel and bias, and its two inputs."""
        batch, frames, labels, tokens, width, _ = self
        inputs = _noise(batch, frames, width), _noise(batch, labels + 1, width)
        return [_noise(width, tokens) * width**-0.5, _noise(tokens), *inputs]

    def __str__(self) -> str:
        return ", ".join([*(str(size) for size in self[:5] if size), *["unequal"] * self.unequal])


LOGITS = [
    Lattice(8, 150, 40, 500),
    Lattice(16, 213, 37, 301, unequal=True),
    Lattice(32, 100, 20, 29),
    Lattice(1, 500, 100, 1000),
]
JOINTS = [
    Lattice(8, 150, 40, 500, 256),
    Lattice(16, 213, 37, 301, 320, unequal=True),
    Lattice(8, 500, 100, 1000, 256),
]
FORMS = "torchaudio", "fused", "pruned"


def logits(options: argparse.Namespace) -> None:
    columns = ["batch, time, labels, tokens", "nnkit", "torchaudio", "x torchaudio", "compiling, s"]
    print_header("The loss and its gradient, from logits: ms", columns)
    for shape in LOGITS + JOINTS[-1:] * (device().type != "cpu"):
        scores = _noise(shape.batch, shape.time, shape.labels + 1, shape.tokens)
        ours, seconds = _gradient(lambda x, y: nnkit.rnnt_loss(x, *y), scores, shape.targets())
        theirs = _torch_gradient(lambda x: x, [scores], shape.targets())
        np.testing.assert_allclose(ours()[0], theirs(), rtol=1e-4)
        times = race({"nnkit": ours, "torchaudio": theirs}, options.rounds)
        ratio = times["torchaudio"] / times["nnkit"]
        label = shape._replace(features=0)
        print_row([label, *map(_milliseconds, times.values()), f"{ratio:.1f}", f"{seconds:.1f}"])


def joint(options: argparse.Namespace) -> None:
    columns = ["batch, time, labels, tokens, joint", *FORMS, "fused, x torchaudio"]
    columns += ["pruned, x fused", "peak MB: " + " / ".join(FORMS)]
    print_header("The joint, the loss and all their gradients: ms", columns)
    for shape in JOINTS:
        calls = {form: _joint_call(form, shape) for form in FORMS}
        np.testing.assert_allclose(calls["fused"]()[0], calls["torchaudio"](), rtol=1e-3)
        times = race(calls, options.rounds)
        ratios = times["torchaudio"] / times["fused"], times["fused"] / times["pruned"]
        peaks = " / ".join(f"{_peak_bytes(form, shape) >> 20:,}" for form in FORMS)
        print_row(
            [shape, *map(_milliseconds, times.values()), *(f"{r:.1f}" for r in ratios), peaks]
        )


def search(options: argparse.Namespace) -> None:
    columns = ["model", "beam", "batch", "nnkit", "torchaudio", "x torchaudio"]
    columns += ["word errors: nnkit / torchaudio / best-first", "compiling, s"]
    print_header("Beam search, without the encoder: frames/s", columns)
    tasks = {"500 tokens, LSTM 512, joint 512": _synthetic_task()}
    if options.model:
        tasks[options.model.name] = _stored_task(options.model, options.data)
    for name, task in tasks.items():
        for beam in 4, 10:
            _race_searches(name, task, beam, options.rounds)


class Task(NamedTuple):
    model: transducer.Transducer
    encoded: np.ndarray
    lengths: np.ndarray
    references: list[Any]
    spell: Callable


def _race_searches(name: str, task: Task, beam: int, rounds: int) -> None:
    """Times the first 32 utterances, and counts the errors of all."""
    model, encoded, lengths, references, spell = task
    peer = TorchSearch(model, beam)

    def ours(size: int, count: int, search: Callable = transducer.beam_search) -> list[Any]:
        batches = (slice(start, start + size) for start in range(0, count, size))
        results = (search(model, encoded[rows], lengths[rows], beam=beam) for rows in batches)
        return [entries[0].tokens for result in results for entries in result.lists()]

    def theirs(count: int) -> list[Any]:
        return [peer(encoded[row, : lengths[row]]) for row in range(count)]

    start = time.perf_counter()
    ours(32, 32)
    first = time.perf_counter() - start
    calls = {"32": partial(ours, 32, 32), "1": partial(ours, 1, 32), "peer": partial(theirs, 32)}
    times, frames, count = race(calls, rounds), lengths[:32].sum(), len(encoded)
    found = [ours(32, count), theirs(count)]
    if device().type == "cpu":
        found.append(ours(32, count, transducer.best_first_search))
    errors = [transducer.word_errors(references, map(spell, each)) for each in found]
    counts = " / ".join(str(each.errors) for each in errors) + f" of {errors[0].words}"
    for size in "32", "1":
        speeds = (f"{frames / times[each]:,.0f}" for each in (size, "peer"))
        rest = [counts, f"{first - times[size]:.1f}"] if size == "32" else ["", ""]
        print_row([name, beam, size, *speeds, f"{times['peer'] / times[size]:.1f}", *rest])


def _synthetic_task(tokens: int = 500, width: int = 512, code: int = 128) -> Task:
    """One frame in five is a token's code, in noise. The weights are set to recognise that.

    So its scores are peaked like a trained model's, which random weights' are not.
    """
    rng, rngs, same = np.random.default_rng(0), nnx.Rngs(0), np.eye(code, dtype=np.float32)
    codes = np.sign(_noise(tokens, code)) * (np.arange(tokens) > 0)[:, None]
    predictor = transducer.LSTMPredictor(tokens, width, embedding_features=2 * code, rngs=rngs)
    widths = {"encoder_features": code, "predictor_features": width}
    joint = transducer.Joint(width, tokens, **widths, activation="relu", rngs=rngs)

    # The LSTM's first units hold a tenth of the last token's code, which the joint subtracts.
    embedding, cell = predictor.embedding.embedding, predictor.lstm.cells[0]
    embedding[:, :code] = codes
    for gate, bias in enumerate([10, -10, 0, 10]):
        units = slice(gate * width, gate * width + code)
        cell.input_kernel[units], cell.recurrent_kernel[units], cell.bias[units] = 0, 0, bias
    cell.input_kernel[2 * width : 2 * width + code, :code] = 0.1 * same
    both_signs = np.hstack([same, -same])
    joint.encoder_projection.kernel[:, : 2 * code] = both_signs
    joint.predictor_projection.kernel[:, : 2 * code] = -8 * np.eye(width, code) @ both_signs
    joint.kernel[: 2 * code] = both_signs.T @ codes.T / 2
    joint.bias[1:] = -code / 4

    labels, spoken = rng.integers(1, tokens, (64, 20)), np.zeros((64, 100), int)
    np.put_along_axis(spoken, np.arange(0, 100, 5) + rng.integers(5, size=labels.shape), labels, 1)
    counts = rng.integers(10, 21, len(labels), np.int32)
    references = [ids[:count].tolist() for ids, count in zip(labels, counts, strict=True)]
    encoded = codes[spoken] + 1.2 * _noise(*spoken.shape, code)
    model = transducer.Transducer(nnx.Module(), predictor, joint)
    return Task(model, encoded, 5 * counts, references, list)


def _stored_task(path: Path, directory: Path) -> Task:
    recogniser, utterances = formats.load_recogniser(path), data.read_data_directory(directory)
    utterances = [utterances[i] for i in np.random.default_rng(0).permutation(len(utterances))]
    features = data.load_features(utterances, recogniser.features)
    lengths = np.int32([len(each) for each in features])
    padded = np.stack([np.pad(each, ((0, lengths.max() - len(each)), (0, 0))) for each in features])
    encoded, steps = map(np.asarray, recogniser.model.encode(padded, lengths))
    references = [recogniser.vocabulary.words(each.words) for each in utterances]
    return Task(recogniser.model, encoded, steps, references, recogniser.vocabulary.decode)


def _joint_call(form: str, shape: Lattice) -> Callable[[], Any]:
    """The pruned form includes its simple joint's two output layers."""
    arrays, targets = shape.sides(), shape.targets()
    if form == "torchaudio":

        def joined(kernel: Any, bias: Any, encoded: Any, predicted: Any) -> torch.Tensor:
            hidden = torch.tanh(encoded[:, :, None] + predicted[:, None])
            return torch.nn.functional.linear(hidden, kernel.T, bias)

        return _torch_gradient(joined, arrays, targets)

    def loss(arrays: list[jax.Array], targets: list[jax.Array]) -> jax.Array:
        sides = transducer.JointWeights(*arrays[:2]), *arrays[2:4]
        if form == "fused":
            return transducer.fused_rnnt_loss(*sides, *targets)
        simple = arrays[2] @ arrays[4], arrays[3] @ arrays[5]
        losses = transducer.pruned_rnnt_loss(*sides, simple, *targets)
        return losses.pruned + 0.5 * losses.simple

    return _gradient(loss, arrays + arrays[:1] * 2 * (form == "pruned"), targets)[0]


def _gradient(loss: Callable, *arguments: Any) -> tuple[Callable[[], Any], float]:
    """The call, and the seconds that it took to compile."""
    arguments, start = jax.tree.map(jnp.asarray, arguments), time.perf_counter()
    function = jax.jit(jax.value_and_grad(lambda *each: loss(*each).sum()))
    compiled = function.lower(*arguments).compile()
    return partial(compiled, *arguments), time.perf_counter() - start


def _torch_gradient(logits_of: Callable, arrays: list, targets: list) -> Callable[[], Any]:
    leaves = [torch.from_numpy(each).to(device()).requires_grad_() for each in arrays]
    labels = [torch.from_numpy(each).to(device()) for each in targets]

    def call() -> float:
        loss = torch_rnnt_loss(logits_of(*leaves), *labels, blank=0, reduction="sum")
        torch.autograd.grad(loss, leaves)
        return loss.item()

    return synchronised(call)


def _peak_bytes(form: str, shape: Lattice) -> int:
    """What a call adds, gradients included: on a CPU, to a new process's resident memory."""
    if device().type == "cpu":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_resident_growth, form, shape).result()
    call = _joint_call(form, shape)
    if isinstance(call, partial):
        memory = call.func.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _resident_growth(form: str, shape: Lattice) -> int:
    call = _joint_call(form, shape)
    # Linux's record of the peak starts again from the present size.
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident()
    jax.block_until_ready(call())
    return _peak_resident() - before


def _peak_resident() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{int(seconds < 0.1)}f}"


def main() -> None:
    tables = {table.__name__: table for table in (logits, joint, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="timed calls per contestant")
    parser.add_argument("--model", type=Path, help="a transducer's file, to search with as well")
    parser.add_argument("--data", type=Path, help="a data directory for it")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    # As JAX does by default.
    torch.backends.cuda.matmul.allow_tf32 = True
    print(f"{describe_machine()}, torchaudio {version('torchaudio')}")
    for name in options.tables or tables:
        tables[name](options)


if __name__ == "__main__":
    main()
