"""Feed-forward layers with Kaldi's training rules, and the GMM. PyTorch's steps have no rules."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nnkit
from benchmarks.cases import Call, Case, Jitted, Workload, between, noise
from nnkit import layers

DEPTH = 4
# Natural gradient updates its estimate on each of its first steps, and then on one in four.
START_UP_STEPS, STEPS = 12, 4


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    seed = between(rng, 0, 10**6)
    for rows, width in ((256, 512), (192, 320)), ((1536, 2048), (768, 1024)):
        x = noise(seed, int(between(rng, *rows) * scale) + 1, between(rng, *width, 8))
        size = f"{len(x):,} frames, {x.shape[1]} wide"
        yield Case(f"{DEPTH} ReLU layers, {STEPS} SGD steps", size, partial(_steps, x))
    x = noise(seed, int(between(rng, 4000, 8000) * scale) + 1, between(rng, 13, 80))
    count = between(rng, 64, 512)
    size = f"{len(x):,} frames of {x.shape[1]}, {count} components"
    yield Case("GMM, with gradients", size, partial(_gmm, x, count))


def _steps(x: np.ndarray) -> Workload:
    import torch

    from benchmarks.torch_tools import device, synchronised, tensor

    frames, width = x.shape
    parts = [p for _ in range(DEPTH) for p in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model, inputs = torch.nn.Sequential(*parts).to(device()), tensor(x)
    optimiser = torch.optim.SGD(model.parameters(), 1e-7)

    def theirs() -> None:
        for _ in range(STEPS):
            optimiser.zero_grad()
            model(inputs).square().sum().backward()
            optimiser.step()

    ours = {
        "module": _trainer(x),
        "module, self-repair and clipping": _trainer(x, rules=True),
        "module, natural gradient": _trainer(x, natural=True),
    }
    # The first layer needs no input derivative.
    flops = STEPS * (3 * DEPTH - 1) * 2 * frames * width**2
    return Workload(ours, {"PyTorch": synchronised(theirs)}, flops=flops)


def _trainer(x: np.ndarray, rules: bool = False, natural: bool = False) -> Call:
    rngs, parts, width, x = nnx.Rngs(0), [], x.shape[1], jnp.asarray(x)
    for _ in range(DEPTH):
        parts.append(layers.Affine(width, width, natural_gradient=natural, rngs=rngs))
        parts += [layers.ClipGradient(width, threshold=1.0)] if rules else []
        parts.append(layers.ReLU(width, self_repair_scale=1e-5) if rules else jax.nn.relu)

    def step(state: tuple, x: jax.Array) -> tuple:
        model, optimiser = state
        _, grads, _ = nnkit.value_and_grad(lambda model: jnp.square(model(x)).sum())(model)
        optimiser.update(model, grads)
        return state

    model = nnx.Sequential(*parts)
    state = jax.tree.map(jnp.copy, (model, nnx.Optimizer(model, optax.sgd(1e-7), wrt=nnx.Param)))
    jitted, steps = jax.jit(step, donate_argnums=0), START_UP_STEPS

    def run() -> object:
        nonlocal state, steps
        for _ in range(steps):
            state = jitted(state, x)
        steps = STEPS
        return state

    return run


def _gmm(x: np.ndarray, count: int) -> Workload:
    import torch

    from benchmarks.torch_tools import synchronised, tensor

    layer = layers.GMMLogLikelihood(x.shape[1], count, rngs=nnx.Rngs(0))
    arrays = x, layer.prior_logits, layer.means[...].reshape(count, -1), layer.log_stddevs
    frames, priors, means, logs = leaves = [tensor(each).requires_grad_() for each in arrays]

    def theirs() -> torch.Tensor:
        squares = frames.square().sum(1, True) - 2 * frames @ means.T + means.square().sum(1)
        offsets = priors.log_softmax(0) - x.shape[1] * (logs + np.log(2 * np.pi) / 2)
        total = (offsets - squares * (-2 * logs).exp() / 2).logsumexp(1).sum()
        torch.autograd.grad(total, leaves)
        return total

    np.testing.assert_allclose(theirs().item(), layer(x).sum(), rtol=1e-3)
    ours = {"module": Jitted(jax.grad(lambda layer, x: layer(x).sum(), (0, 1)), layer, x)}
    return Workload(ours, {"PyTorch": synchronised(theirs)}, flops=6.0 * x.size * count)
