import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import nnkit
from nnkit import InputError
from nnkit import layers as L
from nnkit.formats import load_recogniser, read_network_config, save_recogniser
from nnkit.layers import nnet1
from nnkit.optim import UpdateOptions
from tests.components.catalogue import LAYERS
from tests.decoding.models import small_recogniser
from tests.graph.examples import BATCH, LENGTHS, X, around, builder, elman, out
from tests.helpers import assert_close, noise, run

STORED = Path(__file__).parent / "stored"
ELMAN = """\
nodes:
  x: {type: input, features: 3}
  old: {type: past, inputs: h}
  joined: {type: append, inputs: [x, old]}
  a: {type: Affine, inputs: joined, out_features: 5}
  h: {type: Tanh, inputs: a}
  y: {type: Affine, inputs: h, out_features: 4, tags: output}
  labels: {type: label, features: 4}
  loss: {type: cross_entropy, inputs: [labels, y], tags: [criterion]}
  errors: {type: classification_error, inputs: [labels, y], tags: evaluation}
"""


def every_layer():
    rngs, update = nnx.Rngs(0), UpdateOptions(max_change=0.5, learning_rate_factor=2)
    gradient = L.NaturalGradient(rank_in=2, alpha=1)
    more = [
        L.BatchNorm(6, block_features=3, time_constant=np.inf),
        L.Clip(6, 0.5),
        L.Hardmax(6),
        L.Dropout(6, 0.2, per_frame=True, rngs=rngs),
        L.InvertedDropout(6, 0.3),
        L.Affine(6, 2, natural_gradient=gradient, update=update, precision="highest", rngs=rngs),
        L.Linear(6, 2, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=rngs),
        L.LSTM(6, 2, projection=1, layers=2, dropout=0.1, natural_gradient=gradient, rngs=rngs),
        L.Normalize(6, block_features=3, add_log_stddev=True),
        L.BackpropTruncation(6, scale=0.5),
        L.GeneralDropout(6, 0.1, block_features=3, continuous=True),
        L.DropoutMask(6, 3, 0.1),
        L.SpecAugmentTimeMask(6, 0.1),
        L.GruNonlinearity(3, recurrent_features=1, rngs=rngs),
        L.OutputGruNonlinearity(2, rngs=rngs),
        L.LstmNonlinearity(1, rngs=rngs),
        L.Splice(6, [1, -1]),
        L.Tdnn(6, 2, [0, 2], use_bias=False, rngs=rngs),
        L.TimeHeightConvolution(2, 1, 3, 2, [(0, 0), (1, 1)], required_time_offsets=[0], rngs=rngs),
        L.RestrictedAttention(1, 2, 1, 0),
        L.StatisticsExtraction(6, output_period=2),
        L.StatisticsPooling(6, 1, 2, log_count_features=1),
        nnet1.ParametricRelu(6, beta=0.1),
        nnet1.HiddenSoftmax(6),
        nnet1.ClippedTanh(6, diff_clip=0.5),
        nnet1.BlockSoftmax([2, 4]),
        nnet1.Copy(6, [1, 1, 4]),
        nnet1.PatchConvolution(6, 4, 2, 1, 3, rngs=rngs),
        nnet1.MaxPooling(6, 2, 1, 2),
        nnet1.AveragePooling(6, 2, 1, 2),
    ]
    g = nnkit.Builder()
    x = g.input("x", 6)
    for layer in [*(layer for layer, _ in LAYERS.values()), *more]:
        g.layer(nnx.clone(layer), g.append(x, x)[: getattr(layer, "in_features", 6)], tags="output")
    g.parameter("p", 2, stddev=1.0)
    return g.build(subsampling=2, metadata={"é": [1]})


def round_trip(net, path, **options):
    nnkit.save(net, path)
    return nnkit.load(path, **options)


def test_every_layer_keeps_its_settings_weights_and_state(tmp_path):
    net = nnkit.algebra.freeze_natural_gradient(every_layer())
    assert {type(each) for each in net.components.values()} == set(L.builtin_layers().values())
    arrays = nnx.Not(nnx.RngState)
    nnx.update(
        net,
        jax.tree.map(
            lambda x: np.asarray(x) ^ True if x.dtype == bool else np.asarray(x) + x.dtype.type(1),
            nnx.state(net, arrays),
        ),
    )
    loaded = round_trip(net, tmp_path / "m")
    net.eval()
    assert (loaded.topology, loaded.metadata, loaded.subsampling) == (net.topology, {"é": [1]}, 2)
    assert_close(nnx.state(loaded, arrays), nnx.state(net, arrays), 0)

    def settings(net):
        found = nnx.iter_modules(net)
        plain = (int, float, str, tuple, UpdateOptions, L.NaturalGradient)
        return {
            (path, name): value
            for path, module in found
            for name, value in vars(module).items()
            if (isinstance(value, plain) or name in ("options", "spec"))
            and name[0] != "_"
            and name != "mean"
        }

    assert settings(loaded) == settings(net)
    assert loaded.layer(loaded.find(kind=L.Linear)[-1]).kernel.dtype == jnp.bfloat16


def test_training_goes_on_as_if_it_had_not_been_saved(tmp_path):
    net = elman().replace("a", L.NaturalGradientAffine, out_features=5)
    net = net.insert("h", "drop", L.Dropout, proportion=0.3)

    @nnx.jit
    def step(net):
        _, gradients, stats = nnkit.value_and_grad(lambda net: net.loss(BATCH, LENGTHS))(net)
        nnkit.apply_stats(net, stats)
        return gradients

    step(net)
    loaded = round_trip(net, tmp_path / "m")
    loaded.train()
    assert_close(step(loaded), step(net), 0)


def test_a_users_own_components_and_tied_weights(tmp_path, capsys):
    def own(seed):
        return {"dense": nnx.Linear(3, 3, rngs=nnx.Rngs(seed)), "wave": jnp.sin}

    g, x = builder()
    first, second = L.Affine(3, 3, rngs=nnx.Rngs(1)), L.Affine(3, 3, rngs=nnx.Rngs(2))
    second.kernel = first.kernel
    for name, what in {**own(0), "first": first, "y": second}.items():
        x = g.layer(what, x, name=name)
    net, path = g.build().set_learning_rate_multiplier(0.5, "dense"), tmp_path / "m"
    loaded = round_trip(net, path, custom=own(1))
    assert_close(out(loaded), out(net), 0)
    assert loaded.layer("y").kernel is loaded.layer("first").kernel
    assert loaded.layer("dense").update.learning_rate_factor == 0.5
    with pytest.raises(InputError, match=r"custom={'dense': <Linear>, 'wave': <sin>}"):
        nnkit.load(path)
    with pytest.raises(InputError, match="'dense/kernel' has shape"):
        nnkit.load(path, custom={"dense": nnx.Linear(4, 3, rngs=nnx.Rngs(0)), "wave": jnp.sin})
    assert run("info", path) == 0
    assert capsys.readouterr().out.split() == str(net.summary()).split()


def test_a_version_1_network_gives_the_outputs_it_always_did():
    net = nnkit.load(STORED / "network_version_1.safetensors")
    expected = np.load(STORED / "network_version_1.npz")
    outputs = net(np.abs(noise(0, 2, 5, 6)), np.array([5, 3])).outputs
    assert outputs.keys() == expected.keys()
    for name, frames in outputs.items():
        assert_close(frames, expected[name], 1e-2 if frames.dtype == jnp.bfloat16 else 1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda h, t: h.update(version=2), "format version 2.*upgrade nnkit"),
        (lambda h, t: h["nodes"][1].update(op="Warp"), "the op 'Warp'; upgrade nnkit"),
        (lambda h, t: h["nodes"][1].update(inputs=["gone"]), "'old': There is no node 'gone'"),
        (lambda h, t: h["nodes"][1]["arguments"].update(shift="a"), "node 'old': shift is 'a'"),
        (lambda h, t: h["components"][0]["layer"].update(type="os.system"), "no type 'os.system'"),
        (lambda h, t: h["components"][0]["layer"].update(in_features=10**12), "in_features is"),
        (lambda h, t: t.pop("y/bias"), "'y/bias' is missing"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    nnkit.save(elman(), path := tmp_path / "m")
    with safetensors.safe_open(path, "numpy") as file:
        header, tensors = json.loads(file.metadata()["nnkit"]), file.get_tensors()
    damage(header, tensors)
    safetensors.numpy.save_file(tensors, path, {"nnkit": json.dumps(header)})
    with pytest.raises(InputError, match=f"m: .*{message}"):
        nnkit.load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="m: not an nnkit model, or a damaged one"):
        nnkit.load(path)


def test_a_recogniser_is_a_network_too(tmp_path):
    recogniser = small_recogniser()
    recogniser.model.eval()
    save_recogniser(recogniser, tmp_path / "ctc")
    nnkit.save(nnkit.load(tmp_path / "ctc"), tmp_path / "network")
    again = load_recogniser(tmp_path / "network")
    (found, steps), (expected, _) = (each.model(X, LENGTHS) for each in (again, recogniser))
    assert (steps.tolist(), again.vocabulary) == ([4, 2], recogniser.vocabulary)
    assert_close([found[0], found[1, :2]], [expected[0], expected[1, :2]])
    nnkit.save(around(L.Tanh), tmp_path / "plain")
    with pytest.raises(InputError, match="plain: The network is not a recogniser"):
        load_recogniser(tmp_path / "plain")


@pytest.mark.parametrize("text", [ELMAN, "\ufeff" + ELMAN.replace("\n", " \r\n\r\n")])
def test_a_config_builds_what_the_builder_does(tmp_path, capsys, text):
    config, model = tmp_path / "my net.yaml", tmp_path / "my model"
    config.write_bytes(text.encode())
    assert run("init", config, model) == 0
    assert nnkit.load(model).topology == elman().topology
    assert_close(out(nnkit.load(model)), out(elman()), 0)
    assert run("plot", model, tmp_path / "a.svg") == run("info", model, "--nodes", "a") == 0
    assert "kernel (5, 8)" in capsys.readouterr().out
    assert "loop 1" in (tmp_path / "a.svg").read_text()
    assert run("init", config, model) == run("plot", model, tmp_path / "a.txt") == 1


def test_a_config_with_shared_nested_and_own_nodes(tmp_path):
    (tmp_path / "c").write_text("""
components:
  w: {type: Linear, out_features: 3, natural_gradient: {rank_in: 1}, update: {l2: 1e-3}}
nodes:
  x: {type: input, features: 3}
  y:
    type: sum
    inputs:
      - {component: w, inputs: {component: w, inputs: {component: wave, inputs: x}}}
      - {type: future, inputs: x, delay: 9, fill: 2}
      - {type: parameter, values: [1, 2, 3]}
      - {type: constant, values: 10}
      - {type: Composite, inputs: x, components: [{type: FixedScale, scales: [1, 0, 1]}]}
""")
    net = read_network_config(tmp_path / "c", custom={"wave": jnp.sin})
    w = net.components["w"]
    assert (w.update.l2, w.preconditioner.inputs.options.rank) == (1e-3, 1)
    assert_close(out(net)[0], np.asarray(w(w(np.sin(X[0])))) + [13, 14, 15] + X[0] * [1, 0, 1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: Tanh", "type: Tahn", "node 'h': there is no type 'Tahn'; did you mean 'Tanh'"),
        (
            "out_features: 5",
            "out_feature: 5",
            "node 'a': out_feature .*did you mean 'out_features'",
        ),
        ("out_features: 5", "out_features: five", "node 'a': out_features is 'five'"),
        ("inputs: h}", "inputs: [h, x]}", "node 'old': has 2 inputs, expected 1"),
        ("inputs: h}", "inputs: h, delay: 0}", "node 'old': delay is 0"),
        ("  y:", "  h:", "7: not valid YAML: h is repeated"),
        (", features: 3", "", "node 'x': .*features"),
        ("[x, old]", "[x, h]", "has no delay"),
        ("[x, old]", "&r [{type: sum, inputs: *r}]", "nested too deeply"),
    ],
)
def test_a_faulty_config_is_named(tmp_path, old, new, message):
    (tmp_path / "c.yaml").write_text(ELMAN.replace(old, new))
    with pytest.raises(InputError, match=rf"c\.yaml:.*{message}"):
        read_network_config(tmp_path / "c.yaml")


def test_numpy_numbers_and_a_users_dropout_rate_are_saved(tmp_path):
    dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    net = around(L.Affine, out_features=np.int64(2)).insert("y", "z", dropout).set_dropout(0.5)
    loaded = round_trip(net.with_metadata(wer=np.float32(1)), tmp_path / "m", custom={"z": dropout})
    assert (loaded.width("z"), loaded.layer("z").rate, loaded.metadata) == (2, 0.5, {"wer": 1})
