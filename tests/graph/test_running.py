import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from tests.components.helpers import stepper
from tests.graph.examples import BATCH, IDS, LENGTHS, X, around, builder, elman, out, valid
from tests.helpers import assert_close, noise


def lstm_network(stride=1, **options):
    return around(L.LSTM, hidden_features=4, stride=stride, **options)


def loops_in(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("while[")


def test_only_what_is_needed_runs():
    net = elman()
    h = out(net, "h")
    assert_close(out(net, inputs={"h": h}), out(net), 1e-6)
    assert loops_in(lambda h: net({"h": h}, LENGTHS), h) == 0 < loops_in(net, X, LENGTHS)
    with pytest.raises(ValueError, match="Computing 'loss' needs the input 'labels'"):
        net(X, LENGTHS, "loss")


def test_a_causal_result_can_be_continued_and_reset():
    net = elman().insert("h", "lstm", L.LSTM, before="y", hidden_features=5, stride=2)
    first = net(X[:, :3], np.array([3, 1]))
    rest = np.stack([X[0, 3:], X[1, 1:5]])
    second = net(rest, np.array([4, 3]), state=first.state).outputs["y"]
    assert_close([second[0], second[1, :3]], [out(net)[0, 3:], out(net)[1, 1:4]])
    fresh = net(rest, np.array([4, 3]), state=first.state.reset([False, True])).outputs["y"]
    assert_close([fresh[0], fresh[1, :3]], [second[0], net(rest).outputs["y"][1, :3]])


def test_a_stream_lags_by_its_look_ahead():
    g, x = builder()
    spliced = g.append(g.offset(x, -2), g.future(x, 2))
    g.layer(L.LSTM, spliced, hidden_features=4, stride=2, name="y", tags="output")
    net = g.build()
    first = net(X[:, :3], final=False)
    second = net(X[:, 3:6], state=first.state)
    third = net(X[:, 6:], state=second.state, final=True)
    assert [int(each.lengths[0]) for each in (first, second, third)] == [1, 3, 3]
    parts = [each.outputs["y"][:, : each.lengths[0]] for each in (first, second, third)]
    assert_close(np.concatenate(parts, axis=1), net(X).outputs["y"])
    assert (net.look_ahead(), net.context()) == (2, (2, 0))
    with pytest.raises(ValueError, match=r"cannot be continued.*final=False"):
        net(X, state=net(X).state)


def test_a_packed_bidirectional_lstm():
    net = lstm_network(2, bidirectional=True)
    result = net(valid(X)[None], LENGTHS[None])
    assert_close(result.outputs["y"][0], valid(out(net)))
    with pytest.raises(ValueError, match="'y' needs whole sequences"):
        net(X, final=False)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": False, "stride": 3},
        {"layers": 2, "projection": 2, "bidirectional": True, "peepholes": True, "cell_clip": 0.2},
    ],
)
def test_a_wired_lstm_is_the_lstm(options):
    net = lstm_network(**options)
    wired, weights = net.expand_lstm(), noise(1, 2, 7, net.width("y"))
    assert not wired.find(kind=L.LSTM)

    @nnx.jit
    def trained(net):
        def loss(net, x):
            return (net(x, LENGTHS).outputs["y"] * weights).sum()

        value, (gradients, d_x) = nnx.value_and_grad(loss, argnums=(0, 1))(net, X)
        return value, d_x, nnkit.algebra.add(net, gradients, 0.1)(X, LENGTHS).outputs

    assert_close(trained(wired), trained(net))
    if "stride" not in options:
        assert_close(out(wired), net.layer("y")(X, LENGTHS)[0])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("custom_vjp", [True, False])
@pytest.mark.slow
def test_the_rules_in_a_loop_are_those_of_the_layers_unrolled(custom_vjp):
    g, x = builder()
    joined = g.append(g.past("h"), x)
    settings = {"out_features": 4, "param_dtype": jnp.float64}
    a = g.layer(L.NaturalGradientAffine, joined, name="a", **settings)
    b = g.layer(L.Linear, joined, name="b", **settings)
    tanh = g.layer(L.Tanh, a * b, self_repair_scale=0.05, lower_threshold=0.9, name="tanh")
    g.layer(L.ClipGradient, tanh, threshold=0.5, name="h", tags="output")
    net, x = g.build(custom_vjp=custom_vjp), X.astype(np.float64)

    def unrolled(net):
        a, b, tanh, clip = map(net.layer, ("a", "b", "tanh", "h"))

        def step(h, scanned):
            frame, mask = scanned
            joined = jnp.hstack([h, frame])
            h = clip(tanh(a(joined, mask) * b(joined, mask), mask), mask)
            return h, h

        scanned = x.swapaxes(0, 1), nnkit.frame_mask(LENGTHS, 7).T
        return jnp.square(jax.lax.scan(step, jnp.zeros((2, 4)), scanned)[1]).sum()

    def run(loss):
        model, step = nnx.clone(net), stepper(loss)
        return [step(model) for _ in range(2)], model.layer("tanh").repair.summary()

    found = run(lambda net: jnp.square(net(x, LENGTHS).outputs["h"]).sum())
    assert_close(found, run(unrolled), 1e-6)
    assert found[1]["repaired_proportion"] > 0


def test_optax_trains_it_under_jit():
    net = (
        elman()
        .insert("h", "norm", L.BatchNorm, before="y")
        .insert("norm", "drop", L.InvertedDropout, rate=0.1)
    )
    optimiser = nnx.Optimizer(net, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimiser):
        loss, grads, stats = nnkit.value_and_grad(lambda net: net.loss(BATCH, LENGTHS))(net)
        optimiser.update(net, grads)
        nnkit.apply_stats(net, stats)
        return loss

    losses = [step(net, optimiser) for _ in range(60)]
    assert losses[-1] < losses[0] / 5
    assert net.layer("norm").count[...] > 500
    net.eval()
    assert out(net, "errors").sum() == 0


@pytest.mark.parametrize("kind", [L.InvertedDropout, nnx.Dropout])
def test_dropout_in_a_loop_draws_anew_at_each_step_and_call(kind):
    g, x = builder()
    g["y"] = g.layer(kind, 1 + 0 * (x + g.past("y")), rate=0.5)
    net = g.build()
    first, again = out(net)[0], out(net)[0]
    assert set(first.ravel()) == {0, 2}
    assert len(np.unique(first, axis=0)) > 2
    assert not np.array_equal(first, again)
    assert np.array_equal(out(net, key=jax.random.key(1)), out(net, key=jax.random.key(1)))
    net.eval()
    assert (valid(out(net)) == 1).all()


@pytest.mark.parametrize("kind", [L.BatchNorm, nnx.BatchNorm])
def test_batch_norm_sees_no_padding(kind):
    net = around(kind, epsilon=1e-3)
    frames = valid(X)
    assert_close(valid(out(net)), (frames - frames.mean(0)) / np.sqrt(frames.var(0) + 1e-3))


def test_batch_norm_keeps_its_statistics_in_a_loop():
    g, x = builder()
    g["y"] = g.layer(L.BatchNorm, x + 0 * g.past("y"), time_constant=np.inf)
    net = g.build()
    out(net)
    norm = net.layer("y")
    assert_close([norm.mean[...], norm.variance[...]], [valid(X).mean(0), valid(X).var(0)])


def test_batch_norms_time_constants():
    net = around(L.BatchNorm).set_batch_norm(time_constant=11, blend_time_constant=33)
    first, second = valid(X), 2 * valid(X) + 1
    out(net)
    found = valid(out(net, inputs={"x": 2 * X + 1}))
    pooled = np.concatenate([first, first, first, second])
    assert_close(found, (second - pooled.mean(0)) / np.sqrt(pooled.var(0) + 1e-3))
    assert_close(net.layer("y").mean[...], (first.mean(0) / np.e + second.mean(0)) / (1 + 1 / np.e))


def test_forward_mode_vmap_and_bfloat16():
    net = elman()
    plain = nnkit.Builder(net).build(custom_vjp=False)
    d_x = noise(3, *X.shape)
    _, slope = jax.jvp(lambda x: plain(x, LENGTHS).total("y"), (X,), (d_x,))
    gradient = jax.vmap(jax.grad(lambda x: net(x, LENGTHS).total("y")))(np.stack([X, 2 * X]))
    assert_close(slope, np.vdot(gradient[0], d_x))
    for layer in plain.components.values():
        layer.dtype = jnp.bfloat16
    assert 0 < np.abs(out(plain) - out(net)).max() < 0.05


def test_sequences_of_no_frames():
    result = elman()(X[:, :0])
    assert (result.outputs["y"].shape, result.lengths.tolist()) == ((2, 0, 4), [0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": X[..., :2]}, r"'x' has shape \(2, 7, 2\), expected \(batch, time, 3\)"),
        ({"inputs": {"x": X, "labels": IDS + 1}, "outputs": "loss"}, "'labels' has id 4 at"),
        ({"inputs": {"x": X, "labels": IDS[:1]}, "outputs": "loss"}, "one .batch, time."),
        ({"inputs": {"z": X}}, "no node 'z'"),
        ({"inputs": X, "lengths": [8, 1]}, r"lengths\[0\] is 8"),
        ({"inputs": X, "lengths": [[4, 4], [1, 1]]}, "add up to at most 7"),
        ({"inputs": X, "subsampling": 0}, "subsampling is 0"),
        ({"inputs": X, "final": [1, 0]}, "expected a bool"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(ValueError, match=message):
        elman()(**arguments)


def test_precomputing():
    g, x = builder()
    g["y"] = g.normalised(g.normalised(x, name="once") * 3 + 1)
    net, frames = g.build(), valid(X).astype(np.float64)
    with pytest.raises(ValueError, match="must be precomputed"):
        out(net)
    batches = [(1000 + X[row : row + 1], LENGTHS[row : row + 1]) for row in range(2)]
    expected = (frames - frames.mean(0)) / frames.std(0)
    assert_close(valid(out(net.precompute(batches), inputs={"x": 1000 + X})), expected, 1e-3)
    once = net.prune("once").precompute(iter(batches))
    assert_close(valid(out(once, "once", {"x": 1000 + X})), expected, 1e-3)
    with pytest.raises(ValueError, match="several passes"):
        net.precompute(iter(batches))


@pytest.mark.parametrize("what", [nnx.LayerNorm, nnx.BatchNorm, jnp.log])
def test_padding_gives_a_users_layer_no_nan(what):
    g, x = builder()
    g["y"] = g.layer(what, g.parameter("p", np.ones(3)) * x)
    net = g.build()
    for lengths in (LENGTHS, 0 * LENGTHS):
        gradients = nnx.grad(lambda n, at=lengths: (n(np.abs(X), at, "y").outputs["y"] ** 3).sum())(
            net
        )
        assert np.isfinite(nnkit.algebra.flatten((gradients, nnx.state(net, nnx.BatchStat)))).all()
