"""What the training rules cost, and the GMM's speed: `python -m benchmarks.components`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx

import nnkit
from benchmarks.timing import describe_machine, peak_flops, print_header, print_row, race
from nnkit import layers

DEPTH = 4
# Natural gradient updates its estimate on each of its first steps, and then on one in four.
START_UP_STEPS = 12
STEPS = 4
ROUNDS = 7
RULES = {
    "no rules": {},
    "self-repair": {"repair": True},
    "and elementwise clip": {"repair": True, "clip": {"threshold": 1.0}},
    "and norm clip": {"repair": True, "clip": {"threshold": 1.0, "by_norm": True}},
    "natural gradient": {"natural": True},
}


def stack(
    width: int, repair: bool = False, clip: dict | None = None, natural: bool = False
) -> nnx.Module:
    rngs, parts = nnx.Rngs(0), []
    for _ in range(DEPTH):
        parts.append(layers.Affine(width, width, natural_gradient=natural, rngs=rngs))
        parts += [layers.ClipGradient(width, **clip)] if clip else []
        parts.append(layers.ReLU(width, self_repair_scale=1e-5) if repair else jax.nn.relu)
    return nnx.Sequential(*parts)


def trainer(model: nnx.Module, loss: Callable, x: jax.Array) -> Callable[[], object]:
    """Returns a call of `STEPS` whole training steps, past their start-up."""

    @partial(jax.jit, donate_argnums=0)
    def step(state: tuple, x: jax.Array) -> tuple:
        model, optimiser = state
        _, grads, stats = nnkit.value_and_grad(loss)(model, x)
        optimiser.update(model, grads)
        nnkit.apply_stats(model, stats)
        return state

    state = model, nnx.Optimizer(model, optax.sgd(1e-7), wrt=nnx.Param)
    state = jax.tree.map(jnp.copy, state)

    def run(steps: int = STEPS) -> object:
        nonlocal state
        for _ in range(steps):
            state = step(state, x)
        return state

    run(START_UP_STEPS)
    return run


def torch_trainer(width: int, frames: int) -> Callable[[], None]:
    parts = [
        part for _ in range(DEPTH) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())
    ]
    model, x = torch.nn.Sequential(*parts), torch.randn(frames, width)
    optimiser = torch.optim.SGD(model.parameters(), 1e-7)

    def run() -> None:
        for _ in range(STEPS):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()

    return run


def rules() -> None:
    columns = ["frames, width", "floor", "PyTorch", *RULES]
    print_header(f"A training step of {DEPTH} affine and ReLU layers: ms", columns)
    peak = peak_flops(jnp.float32)
    for frames, width in [(4096, 1024), (1000, 625), (256, 256)]:
        x = jax.random.normal(jax.random.key(0), (frames, width))
        calls = {"torch": torch_trainer(width, frames)}
        for name, settings in RULES.items():
            calls[name] = trainer(stack(width, **settings), lambda m, x: jnp.square(m(x)).sum(), x)
        times = {name: seconds / STEPS * 1e3 for name, seconds in race(calls, ROUNDS).items()}
        # The first layer needs no input derivative.
        floor = (3 * DEPTH - 1) * 2 * frames * width**2 / peak * 1e3
        cells = [f"{ms:.1f}" for ms in (floor, times["torch"], times["no rules"])]
        print_row([f"{frames}, {width}", *cells, *(_cost(times, name) for name in list(RULES)[1:])])


def lstm() -> None:
    columns = ["time, batch, input, cell, projection", "no rules", "natural gradient"]
    print_header("A training step of one LSTM layer: ms", columns)
    for shape in [(200, 16, 256, 1024, 256), (200, 16, 80, 320, 160)]:
        time, batch, features, hidden, projection = shape
        x = jax.random.normal(jax.random.key(0), (batch, time, features))
        build = partial(nnkit.LSTM, features, hidden, projection=projection, rngs=nnx.Rngs(0))
        calls = {
            name: trainer(
                build(natural_gradient=natural), lambda m, x: jnp.square(m(x)[0]).sum(), x
            )
            for name, natural in (("no rules", False), ("natural", True))
        }
        times = {name: seconds / STEPS * 1e3 for name, seconds in race(calls, ROUNDS).items()}
        print_row([", ".join(map(str, shape)), f"{times['no rules']:.1f}", _cost(times, "natural")])


def gmm() -> None:
    columns = ["frames, components, features", "ms", "temporary MB", "all differences would be, MB"]
    print_header("The GMM with shared parameters, with all four gradients", columns)
    for shape in [(4096, 512, 40), (20000, 64, 123)]:
        frames, components, features = shape
        layer = layers.GMMLogLikelihood(features, components, rngs=nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(0), (frames, features))
        compiled = jax.jit(jax.grad(lambda m, x: m(x).sum(), (0, 1))).lower(layer, x).compile()
        seconds = race({"": partial(compiled, layer, x)}, ROUNDS)[""]
        sizes = compiled.memory_analysis().temp_size_in_bytes, 4 * frames * components * features
        print_row(
            [", ".join(map(str, shape)), f"{seconds * 1e3:.1f}", *(size >> 20 for size in sizes)]
        )


def _cost(times: dict[str, float], name: str) -> str:
    return f"{times[name]:.1f} ({times[name] / times['no rules'] - 1:+.1%})"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print(describe_machine())
    rules()
    lstm()
    gmm()
