"""nnet1 models and prototypes, against Kaldi itself and its stored results."""

import functools
import re

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import InputError, layers
from nnkit.formats import nnet1
from nnkit.formats.nnet1.table import TYPES
from tests.helpers import assert_close, kaldi_arrays, pad
from tests.kaldi.nnet1_helpers import (
    exported,
    layout,
    matrices,
    nested,
    read,
    records,
    reloaded,
    run,
    run_kaldi,
    utterances,
    weights,
    write,
    written,
)

MODELS = [
    "cnn_maxpool",
    "dnn_bottleneck_prelu_dropout",
    "dnn_sigmoid",
    "legacy_blstm_streams_concat",
    "legacy_blstm_streams_sum",
    "lstm_projected",
    "parallel_recurrent",
]
EVERY_TYPE = """\
<NnetProto>
<Splice> <InputDim> 4 <OutputDim> 12 <BuildVector> -2:2:0 3 </BuildVector>
<AddShift> <InputDim> 12 <OutputDim> 12 <InitParam> 0.5 <LearnRateCoef> 0
<Rescale> <InputDim> 12 <OutputDim> 12 <InitParam> 2
<ConvolutionalComponent> <InputDim> 12 <OutputDim> 12 <PatchDim> 2 <PatchStep> 2 <PatchStride> 4 \
<ParamStddev> 0.5 <BiasMean> 0 <MaxNorm> 30
<MaxPoolingComponent> <InputDim> 12 <OutputDim> 10 <PoolSize> 2 <PoolStep> 1 <PoolStride> 2
<AveragePoolingComponent> <InputDim> 10 <OutputDim> 4 <PoolSize> 3 <PoolStep> 2 <PoolStride> 2
<Copy> <InputDim> 4 <OutputDim> 5 <ReadVector> [ 4 1 1 2 3 ]
<ParallelComponent> <InputDim> 5 <OutputDim> 6 <NestedNnetProto> {0}/a {0}/b </NestedNnetProto>
<RecurrentComponent> <InputDim> 6 <OutputDim> 6 <ParamScale> 1 <GradClip> 4 <DiffClip> 3
<ParametricRelu> <InputDim> 6 <OutputDim> 6 <Alpha> 1.5 <Beta> 0.5 <BetaLearnRateCoef> 0.25
<Dropout> <InputDim> 6 <OutputDim> 6 <DropoutRate> 0.25
<LengthNormComponent> <InputDim> 6 <OutputDim> 6
<AffineTransform> <InputDim> 6 <OutputDim> 6 <ParamStddev> 2 <BiasLearnRateCoef> 0.125
<BlockSoftmax> <InputDim> 6 <OutputDim> 6 <BlockDims> 4,2
</NnetProto>
"""
BRANCHES = {
    "a": """<LstmProjected> <InputDim> 2 <OutputDim> 2 <CellDim> 2 <ParamRange> 1 <CellClip> 0.25
        <HiddenSoftmax> <InputDim> 2 <OutputDim> 2
        <Tanh> <InputDim> 2 <OutputDim> 2""",
    "b": """<BlstmProjected> <InputDim> 3 <OutputDim> 4 <CellDim> 2 <ParamRange> 1 <GradClip> 7
        <LinearTransform> <InputDim> 4 <OutputDim> 4 <ParamStddev> 3 <LearnRateCoef> 0.5
        <Sigmoid> <InputDim> 4 <OutputDim> 4
        <Softmax> <InputDim> 4 <OutputDim> 4""",
}


@functools.cache
def stored(folder, suffix):
    network, transform = read(folder / f"model.{suffix}"), folder / f"feature_transform.{suffix}"
    return nnet1.with_transform(network, read(transform)) if transform.exists() else network


@pytest.fixture(scope="module")
def prototype(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prototype")
    for name, text in BRANCHES.items():
        written(folder / name, text)
    return written(folder / "nnet.proto", EVERY_TYPE.format(folder))


@pytest.fixture(scope="module")
def every_type(prototype):
    return nnet1.read_prototype(prototype)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.optimised
def test_stored_outputs(shared, name):
    folder = shared / "kaldi/nnet1" / name
    x, expected = matrices(folder / "feats.ark"), matrices(folder / "expected.ark")
    for suffix in ("nnet", "txt"):
        assert_close(run(stored(folder, suffix), x), expected, 1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.optimised
def test_kaldi_runs_a_model_that_has_been_saved_and_written_back(shared, kaldi, tmp_path, name):
    folder = shared / "kaldi/nnet1" / name
    network = reloaded(stored(folder, "nnet"), tmp_path)
    x, expected = matrices(folder / "feats.ark"), matrices(folder / "expected.ark")
    for binary in (True, False):
        model = write(network, tmp_path / "model", binary)
        assert_close(run_kaldi(kaldi, model, x), expected, 1e-4)


@pytest.mark.optimised
def test_the_hybrid_s_posteriors(shared):
    folder = shared / "kaldi/fsdd_hybrid"
    model, transform = (read(folder / f"nnet1/{n}.nnet") for n in ("final", "feature_transform"))
    network = nnet1.with_transform(model, transform)
    x = matrices(folder / "test5/feats_uncompressed.ark")
    assert_close(run(network, x), matrices(folder / "test5/nnet1_post.ark"), 1e-4)


@pytest.mark.parametrize("name", ["nnet1_lstm", "nnet1_blstm"])
@pytest.mark.optimised
def test_one_update(shared, name):
    folder, rate = shared / "kaldi/one_step" / name, 0.01
    network = nnet1.without_softmax(read(folder / "before.nnet"))
    x, lengths = pad([each for each in matrices(folder / "feats.ark") if len(each) > 1])
    labels = np.zeros(x.shape[:2], int)
    for row, line in zip(labels, (folder / "ali.txt").read_text().splitlines(), strict=False):
        ids = line.split()[1:]
        row[: len(ids)] = list(map(int, ids))
    g = nnkit.Builder(network)
    g.cross_entropy(g.label("labels", network.width("output")), "output", tags="criterion")
    network = g.build()
    loss = nnx.grad(lambda network: network.loss({"input": x, "labels": labels}, lengths))
    # Writing only rearranges weights, so it does the same for their gradients.
    nnx.update(network, nnx.jit(loss)(network))
    if name == "nnet1_blstm":
        expected = kaldi_arrays(folder / "true_gradient.ark")
    else:
        steps = (kaldi_arrays(folder / f"{when}.nnet") for when in ("before", "after"))
        expected = [(before - after) / rate for before, after in zip(*steps, strict=True)]
    for ours, theirs in zip(weights(exported(network)), expected, strict=True):
        assert np.linalg.norm(ours.ravel() - theirs.ravel()) < 1e-3 * np.linalg.norm(theirs)


@pytest.mark.optimised
def test_every_type_as_kaldi_initialises_runs_and_rewrites_it(
    kaldi, prototype, every_type, tmp_path
):
    theirs, x = tmp_path / "theirs", utterances(4)
    kaldi("nnet-initialize", prototype, theirs)
    assert {record.kind for record in nested(records(theirs))} == set(TYPES)
    assert layout(exported(every_type)) == layout(records(theirs))
    network = read(theirs)
    assert_close(run(network, x), run_kaldi(kaldi, theirs, x), 1e-4)
    ours = write(reloaded(network, tmp_path), tmp_path / "ours")
    assert ours.read_bytes() == theirs.read_bytes()
    logits = write(nnet1.without_softmax(network), tmp_path / "logits", binary=False)
    assert_close(run_kaldi(kaldi, logits, x), run_kaldi(kaldi, theirs, x, "--no-softmax=true"))


@pytest.mark.optimised
def test_initial_weights_are_spread_like_kaldi_s(kaldi, tmp_path):
    kinds = ["AffineTransform", "LinearTransform", "RecurrentComponent", "ParametricRelu"]
    lines = [f"<{kind}> <InputDim> 400 <OutputDim> 400" for kind in kinds]
    lines += [
        f"<{n}stmProjected> <InputDim> 400 <OutputDim> 400 <CellDim> 400" for n in ("L", "Bl")
    ]
    prototype = written(tmp_path / "proto", "\n".join(lines))
    kaldi("nnet-initialize", prototype, tmp_path / "theirs")
    ours, theirs = exported(nnet1.read_prototype(prototype)), records(tmp_path / "theirs")
    for pair in zip(weights(ours), weights(theirs), strict=True):
        # By quarters, which are an LSTM's gates. A mean of 100 has a tenth of their deviation.
        means = [each.reshape(4, -1).mean(axis=1) for each in pair]
        assert np.abs(means[0] - means[1]).max() <= 0.5 * pair[1].std()
        assert pair[0].std() == pytest.approx(pair[1].std(), rel=0.1)


@pytest.mark.optimised
def test_kaldi_runs_an_edited_model(kaldi, every_type, tmp_path):
    edited = nnet1.without_softmax(every_type).replace("output", layers.Affine, out_features=9)
    edited, report = edited.factorise("recurrent*", rank=2)
    edited, second = edited.factorise("output", rank=2)
    assert report.saved
    assert second.saved
    x = utterances(4)
    assert_close(run_kaldi(kaldi, write(edited, tmp_path / "model"), x), run(edited, x), 1e-4)


@pytest.mark.optimised
def test_kaldi_runs_a_network_from_the_builder(kaldi, tmp_path):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    options = {"bidirectional": True, "merge": "sum", "dropout": 0.5, "recurrent_bias": True}
    h = g.layer(nnkit.LSTM, g.input("input", 3), hidden_features=4, layers=2, **options)
    h = g.append(g.layer(layers.ReLU, h[1:]), h[:2])
    g.layer(layers.Normalize, h[1:], target_rms=2.0, name="output", tags="output")
    network, x = g.build(), utterances(3)
    network.eval()
    assert_close(run_kaldi(kaldi, write(network, tmp_path / "model"), x), run(network, x), 1e-4)


def test_settings_reach_the_layers_or_the_metadata(every_type):
    assert every_type.deterministic
    assert every_type.layer("dropout11").deterministic
    assert every_type.tagged("output") == ["output"]
    assert every_type.tagged("feature") == ["input"]
    assert every_type.layer("parallel8.2.linear2").update.learning_rate_factor == 0.5
    slopes = every_type.layer("parametricrelu10")
    assert [v.update.learning_rate_factor for v in (slopes.alphas, slopes.betas)] == [0, 0.25]
    assert every_type.kaldi.format == "nnet1"
    assert every_type.kaldi.components["affine13"] == {"BiasLearnRateCoef": 0.125}
    assert every_type.layer("convolutional4").update.max_norm == 30
    assert every_type.layer("recurrent9").diff_clip == 3
    assert every_type.layer("parallel8.1.lstm1").options.diff_clip == 1


def test_a_transform_is_frozen_for_kaldi_too_and_must_fit(every_type, tmp_path):
    line = "<AffineTransform> <InputDim> 3 <OutputDim> 4 <MaxNorm> 9"
    transform = nnet1.read_prototype(written(tmp_path / "proto", line))
    first, *rest = exported(nnet1.with_transform(every_type, transform))
    assert first.settings == {"LearnRateCoef": 0, "BiasLearnRateCoef": 0, "MaxNorm": 9}
    assert layout(rest) == layout(exported(every_type))
    with pytest.raises(InputError, match="gives 4 features, but the model takes 3"):
        nnet1.with_transform(transform, transform)


def test_a_transform_goes_before_the_features_and_not_the_ivector(tmp_path):
    transform = read(written(tmp_path / "transform", "<Splice> 4 2 [ 0 1 ]"))
    for tags in "output", ():
        g = nnkit.Builder()
        ivector, x = g.input("ivector", 3, per_sequence=True), g.input("x", 4)
        g.append(ivector, x, name="y", tags=tags)
        network = nnet1.with_transform(g.build(), transform)
        assert [network.width(name) for name in ("ivector", "x", "y")] == [3, 2, 7]
    g = nnkit.Builder()
    g.append(g.input("x", 4), g.input("other", 4), tags="output")
    with pytest.raises(InputError, match=r"The model: .*'x', 'other'.*expected one of frames"):
        nnet1.with_transform(g.build(), transform)


@pytest.mark.parametrize(("last", "left"), [("Softmax", 1), ("HiddenSoftmax", 2), ("Tanh", 2)])
def test_only_a_final_softmax_is_removed(tmp_path, last, left):
    network = read(written(tmp_path / "model", f"<Nnet> <Softmax> 2 2 <{last}> 2 2 </Nnet>"))
    assert len(exported(nnet1.without_softmax(network))) == left


def test_old_spellings_in_a_file_without_brackets(tmp_path):
    text = "<splice> 4 2\n[ -1 1 ]\n<dropout> 4 4 <DropoutRetention> 0.75\n"
    splice, dropout = exported(read(written(tmp_path / "model", text)))
    assert splice.integers == (-1, 1)
    assert dropout.settings == {"DropoutRate": 0.25}


def test_what_nnet1_lacks_is_refused_by_name_before_any_writing(every_type):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    x = g.input("input", 2)
    h = g.layer(nnkit.LSTM, x, hidden_features=2, layer_norm=True, name="normed")
    g.layer(layers.LogSoftmax, g.sum(x, h, name="residual"), name="output", tags="output")
    faulty = {
        "'normed'.*layer norm.*'residual'.*'output'": g.build(),
        "'recurrent9.previous'": every_type.connect("recurrent9.previous", "parallel8"),
        "'parallel8'": every_type.connect("parallel8.1.input", "rescale3"),
        "'late'": every_type.insert("input", "late", nnkit.graph.ops.past()),
        "'output', 'copy7'|'copy7', 'output'": every_type.retag("copy7", add="output"),
    }
    assert nnet1.is_expressible(every_type)
    for message, network in faulty.items():
        assert not nnet1.is_expressible(network)
        with pytest.raises(nnet1.NotNnet1, match=message):
            nnet1.write_nnet1(network, None)


def test_a_prototype_as_people_type_it(tmp_path):
    written(tmp_path / "matrix", "[ 1 2\n 3 4 ]")
    written(tmp_path / "inner", "<Nnet> <Tanh> 1 1 </Nnet>")
    written(tmp_path / "branch", "<AffineTransform> <InputDim> 1 <OutputDim> 3")
    text = (
        "\ufeff# A comment\r\n\r\n"
        "  <lineartransform>\t<InputDim> 2 <OutputDim> 2 <ReadMatrix> matrix  # Another\r\n"
        "<ParallelComponent> <InputDim> 2 <OutputDim> 4 <NestedNnetProto> branch "
        "</NestedNnetProto> <NestedNnet> inner </NestedNnet>"
    )
    path = written(tmp_path / "proto", text)
    first, again, other = (exported(nnet1.read_prototype(path, seed)) for seed in (0, 0, 1))
    assert [record.kind for record in nested(first)][2:] == ["Tanh", "AffineTransform"]
    assert weights(first)[0].tolist() == [[1, 2], [3, 4]]
    assert (weights(first)[1] == weights(again)[1]).all()
    assert (weights(first)[1] != weights(other)[1]).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("<Tanh> <InputDim> 3 <OutputDim> 3", "line 2: The input width is 3, expected 2"),
        ("<AffineTransform> <InputDim> 2 <OutputDim> 2 <Stddev> 1", "line 2: .*<ParamStddev>"),
        ("<LstmProjected> <InputDim> 2 <OutputDim> 2", "line 2: expected <CellDim>"),
        (
            "<LstmProjected> <InputDim> 2 <OutputDim> 99999 <CellDim> 9999",
            "fewer weights",
        ),
        ("<BlstmProjected> <InputDim> 2 <OutputDim> 3 <CellDim> 2", "width is 3, expected 2"),
        ("<Splice> <InputDim> 2 <OutputDim> 4 <BuildVector> 0:2000000000", "width is 4"),
        ("<Copy> <InputDim> 2 <OutputDim> 1 <ReadVector> [ 0 ]", "An entry is 0"),
        ("<ParallelComponent> <InputDim> 2 <OutputDim> 2 <NestedNnetProto> proto", "nested"),
        ("<Rbm> <InputDim> 2 <OutputDim> 2\n<KlHmm> <InputDim> 2", "<Rbm>, <KlHmm>"),
    ],
)
def test_a_faulty_prototype(tmp_path, line, message):
    path = written(tmp_path / "proto", f"<Tanh> <InputDim> 2 <OutputDim> 2\n{line}")
    with pytest.raises(InputError, match=message):
        nnet1.read_prototype(path)


@pytest.mark.parametrize("binary", [True, False])
def test_unsupported_components_are_all_listed(every_type, tmp_path, binary):
    path = write(every_type, tmp_path / "model", binary)
    content = path.read_bytes().replace(b"<Rescale>", b"<Rbm>").replace(b"<Sigmoid>", b"<KlHmm>")
    path.write_bytes(content)
    offset = content.index(b"<Rbm>")
    with pytest.raises(InputError, match=rf"at byte {offset}, .* found <Rbm>, <KlHmm>\.$"):
        read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected <Nnet>, found the end"),
        ("<Nnet3>\ninput-node name=input dim=2", "at byte 0, expected <Nnet>"),
        ("<Nnet> <Tanh> 2 2 <!EndOfComponent>", "expected a component or </Nnet>"),
        ("<Nnet> <Tanh> 2000000000 2000000000 </Nnet>", "at byte 7, in <Tanh>"),
        ("<Nnet> <AddShift> 2 2 [ 1 ] </Nnet>", r"shape \(1,\), expected \(2,\)"),
        ("<Nnet> <AddShift> 1 1 [ nan ] </Nnet>", "expected finite"),
        ("<Nnet> <ParallelComponent> 1 1 <NestedNnetCount> 1 <NestedNnet> 1 " * 999, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_model(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path / "model", text))


@pytest.mark.parametrize("binary", [True, False])
def test_a_mutated_file_is_read_or_refused_with_its_place(every_type, tmp_path, binary):
    path, rng = tmp_path / "model", np.random.default_rng(0)
    content = write(every_type, path, binary).read_bytes()
    place, original = rf"^{re.escape(str(path))}: at byte \d+", layout(records(path))
    for end in rng.integers(len(content.rstrip()), size=100):
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match=place):
            read(path)
    patches = [b"", b"\xff\xff\xff\x7f", b"\xff" * 4, b"\0", b"-", b"9999999999", b" ", b"<", b"]"]
    errors, changed = [], []
    for start in rng.integers(len(content), size=400):
        patch = patches[rng.integers(len(patches))] if rng.integers(2) else rng.bytes(1)
        path.write_bytes(content[:start] + patch + content[start + (len(patch) or 3) :])
        try:
            if layout(records(path)) != original:
                changed.append(path.read_bytes())
        except InputError as error:
            errors.append(str(error))
    assert len(errors) > 150
    assert [error for error in errors if not re.match(place, error)] == []
    # Building is the slow part, and other weights alone cannot trouble it.
    for mutant in changed[:5]:
        path.write_bytes(mutant)
        assert read(path).width("output") == 6
