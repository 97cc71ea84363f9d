"""A few bytes that ask for gigabytes are refused in one line, before anything large is made."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit._core import budget
from nnkit.formats import read_definition
from nnkit.functional import FisherOptions, natural_gradient
from nnkit.training import read_config
from tests.graph.examples import around, builder
from tests.helpers import assert_close


def yaml_chain(width, *specs):
    nodes = (f"  n{n + 1}: {{inputs: n{n}, {spec}}}\n" for n, spec in enumerate(specs))
    return f"nodes:\n  n0: {{type: input, features: {width}}}\n{''.join(nodes)}"


def nnet3_chain(width, *specs):
    lines = [f"input-node name=n0 dim={width}"]
    for n, spec in enumerate(specs):
        lines.append(f"component name=c{n} type={spec}")
        lines.append(f"component-node name=n{n + 1} component=c{n} input=n{n}")
    return "\n".join([*lines, f"output-node name=output input=n{len(specs)}"])


def numbers(count):
    return ",".join(map(str, range(count)))


def dims(size):
    return f"input-dim={size} output-dim={size}"


CONVOLUTION = "TimeHeightConvolutionComponent height-in=1 height-out=1 num-filters-in={0} "
CONVOLUTION += "num-filters-out={0} time-offsets={1} height-offsets={2} init-unit=true"
DOUBLING = "".join(f"  n{n + 1}: {{type: append, inputs: [n{n}, n{n}]}}\n" for n in range(40))
DEFINITIONS = {
    "affine": yaml_chain(100_000, "type: Affine, out_features: 100000"),
    "lstm": yaml_chain(40, "type: LSTM, hidden_features: 30000"),
    "deep lstm": yaml_chain(40, "type: LSTM, hidden_features: 2000, layers: 100"),
    "many": yaml_chain(8000, *["type: Affine, out_features: 8000"] * 20),
    "estimates": yaml_chain(
        10**6, "type: Affine, out_features: 1, natural_gradient: {rank_in: 100000}"
    ),
    "statistics": yaml_chain(4 * 10**6, *["type: Tanh"] * 100),
    "shape": yaml_chain(99_999, "type: FixedAffine, matrix: {shape: [100000, 100000]}"),
    "gmm": yaml_chain(4000, "type: GMMLogLikelihood, components: 4000000"),
    "composite": yaml_chain(
        10**5,
        "type: Composite, components: [{type: Affine, in_features: 100000, out_features: 100000}]",
    ),
    "groups": nnet3_chain(4 * 10**6, f"SumGroupComponent {dims(4 * 10**6)}"),
    "doubling": yaml_chain(1) + DOUBLING,
    "tdnn": nnet3_chain(8000, f"TdnnComponent {dims(8000)} time-offsets={numbers(200)}"),
    "many nnet3": nnet3_chain(8000, *[f"NaturalGradientAffineComponent {dims(8000)}"] * 20),
    "fixed": nnet3_chain(10**5, f"FixedAffineComponent {dims(10**5)}"),
    "block": nnet3_chain(10**6, f"BlockAffineComponent {dims(10**6)} num-blocks=100"),
    "repeated": nnet3_chain(10**6, f"RepeatedAffineComponent {dims(10**6)} num-repeats=10"),
    "unit": nnet3_chain(16_000, CONVOLUTION.format(16_000, numbers(20), 0)),
    "taps": nnet3_chain(1, CONVOLUTION.format(1, numbers(9000), numbers(9000))),
    "prototype": "<AffineTransform> <InputDim> 8000 <OutputDim> 8000\n" * 20,
}


def refusal(call, *arguments):
    """Its message. Neither NumPy nor JAX holds much memory by the time that it is raised."""
    before = sum(each.nbytes for each in jax.live_arrays())
    tracemalloc.start()
    try:
        with pytest.raises(nnkit.InputError) as raised:
            call(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + sum(each.nbytes for each in jax.live_arrays()) - before < 100e6
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_huge_definition(tmp_path, name):
    (path := tmp_path / "definition").write_text(DEFINITIONS[name])
    message = refusal(read_definition, path)
    assert str(path) in message
    assert ("[1, 10000]" if name == "taps" else "the limit is") in message


def test_the_limit_is_on_the_sum_and_spares_a_programs_own_layers(tmp_path):
    layer = "type: Affine, out_features: 13000, natural_gradient: false"
    (tmp_path / "five").write_text(yaml_chain(13_000, *[layer] * 5))
    assert "at least 845,0" in refusal(read_definition, tmp_path / "five")
    assert nnx.eval_shape(lambda: around(L.Affine, out_features=300_000_000)).width("y") > 0


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "Affine", "in_features": 4 * 10**6, "out_features": 4 * 10**6},
        {"type": "Linear", "in_features": 10**6, "out_features": 10**6},
        {
            "type": "Linear",
            "in_features": 10**6,
            "out_features": 2,
            "natural_gradient": {"rank_in": 10**6},
        },
        {"type": "LSTM", "in_features": 3, "hidden_features": 10**6, "natural_gradient": True},
        {"type": "FixedAffine", "matrix": {"shape": [10**6, 10**6]}},
    ],
)
def test_a_header_that_promises_a_huge_layer(tmp_path, layer):
    nnkit.save(around(L.NoOp), path := tmp_path / "model")
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["nnkit"])
    header["components"][0]["layer"] = layer
    safetensors.numpy.save_file({}, path, {"nnkit": json.dumps(header)})

    def load():
        try:
            nnkit.load(path)
        except nnkit.InputError as error:
            raise nnkit.InputError(str(error).splitlines()[0]) from None

    assert "limit is" in (message := refusal(load)) or "is missing" in message


@pytest.mark.parametrize("layer", [L.Tanh(3), L.BatchNorm(3), L.Linear.from_matrix(np.eye(3))])
def test_a_kaldi_model_whose_settings_ask_for_more_than_it_holds(tmp_path, monkeypatch, layer):
    net = around(layer)
    nnkit.formats.save_kaldi(net, path := tmp_path / "model")
    nnkit.load(path)
    monkeypatch.setattr(budget, "MAX_UNSTORED_VALUES", 5000)
    assert "the limit is 5,000" in refusal(nnkit.load, path)


def far(g, x):
    return g.offset(g.offset(x, 100_000), 100_000) + x


def delayed(g, x):
    return g.sum(x, g.past("sum", 100_000), g.past("sum"), name="sum")


@pytest.mark.parametrize(
    "wire",
    [
        far,
        delayed,
        lambda g, x: x + g.past(x, 100_000),
        lambda g, x: g.layer(L.LSTM, x, hidden_features=1, stride=100_000),
    ],
)
def test_offsets_delays_and_strides_that_would_keep_gigabytes(wire):
    g, x = builder()
    g["y"] = wire(g, g.layer(L.Affine, x, out_features=4000))
    with pytest.raises(ValueError, match="the limit is 200,000,000"):
        g.build()(np.zeros((1, 2, 3)), outputs="y")


@pytest.mark.parametrize(
    "text",
    [
        "model: {hidden_features: 16000}",
        "model: {hidden_features: 2000, layers: 64}",
        "task: transducer\npredictor: {features: 16000}",
        "task: transducer\npredictor: {features: 2000, layers: 64}",
    ],
)
def test_a_training_config(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    assert "the limit is 800,000,000" in refusal(read_config, path)


def test_a_large_training_config_is_read(tmp_path):
    (path := tmp_path / "config.yaml").write_text("model: {hidden_features: 2048, layers: 6}")
    assert read_config(path).model.hidden_features == 2048


def test_a_large_estimate_starts_alike_when_traced():
    def start():
        return natural_gradient.init_fisher(3001, FisherOptions(40))

    assert_close(nnx.jit(start)(), start())
