"""The programs that an accelerator would get lower for it, and never call back to the host."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import formats
from nnkit.transducer import beam_search, greedy_search
from tests.helpers import noise
from tests.kaldi.helpers import chain
from tests.transducer.reference import small_model


@pytest.fixture(params=["cuda", "tpu"])
def lowers(request, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    jax.clear_caches()

    def check(function, *arguments):
        arguments, structure = jax.tree.flatten(arguments)
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
        exported = jax.export.export(flat, platforms=[request.param])(*arguments)
        assert exported.platforms == (request.param,)
        assert "stablehlo.while" in exported.mlir_module()
        assert not any(word in exported.mlir_module() for word in ("callback", "lapack"))

    yield check
    jax.clear_caches()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_lstm(lowers, dtype):
    options = {"bidirectional": True, "peepholes": True, "layer_norm": True, "dtype": dtype}
    lstm = nnkit.LSTM(3, 8, projection=4, rngs=nnx.Rngs(0), **options)
    gradient = jax.grad(lambda lstm, *batch: lstm(*batch)[0].astype(jnp.float32).sum())
    lowers(gradient, lstm, noise(0, 2, 9, 3), np.int32([9, 4]))


def test_an_accelerator_gets_its_own_loop(monkeypatch):
    """Otherwise the tests here would lower the CPU's programs."""

    def program(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        jax.clear_caches()
        return str(jax.make_jaxpr(lambda x: lstm(x)[0])(noise(0, 2, 9, 3)))

    lstm = nnkit.LSTM(3, 8, rngs=nnx.Rngs(0))
    assert program("cuda") != program("cpu") == program("cpu")


def test_a_networks_training_step_with_every_rule(lowers, tmp_path):
    loop = "Append({}, IfDefined(Offset(c5, -1)))"
    (tmp_path / "config").write_text(
        chain(
            3,
            "Tdnn input-dim=3 output-dim=8 time-offsets=-1,1 orthonormal-constraint=-1",
            "RectifiedLinear dim=8 self-repair-scale=1e-5",
            "BatchNorm dim=8",
            f"NaturalGradientAffine input-dim=12 output-dim=4 max-change=0.5 <{loop}",
            "Tanh dim=4",
            "ClipGradient dim=4",
        )
    )
    network = formats.read_definition(tmp_path / "config")
    network.train()
    optimiser = nnkit.optim.kaldi_sgd(1e-3, nnkit.update_options(network))

    def step(network, x, lengths):
        evaluate = nnkit.value_and_grad(lambda net: net(x, lengths).total("output"))
        loss, grads, stats = evaluate(network)
        nnkit.apply_stats(network, stats)
        params = nnx.state(network, nnx.Param)
        updates, _ = optimiser.update(grads, optimiser.init(params), params)
        return loss, optax.apply_updates(params, updates), stats

    lowers(step, network, noise(0, 2, 7, 3), np.int32([7, 3]))


def test_the_losses(lowers):
    model, labels = small_model(), np.array([[1, 2]])

    def loss(features, logits):
        arguments = features, None, labels, None
        joined = model.loss(*arguments) + model.pruned_loss(*arguments, width=2).pruned
        return (joined + nnkit.rnnt_loss(logits, labels, [4], [2])).sum()

    lowers(jax.grad(loss, (0, 1)), noise(0, 1, 4, 3), noise(1, 1, 4, 3, 5))


def test_the_searches(lowers):
    model = small_model()

    def scores(features):
        return [
            each(model, *model.encode(features)).scores for each in (greedy_search, beam_search)
        ]

    lowers(scores, noise(0, 1, 4, 3))
