"""nnet3's components, descriptors and updates, beside live Kaldi."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import InputError, algebra, formats, inference
from nnkit.formats.nnet3.table import TYPES
from nnkit.training.step import Trainer
from tests.helpers import assert_close, noise, run
from tests.kaldi.helpers import archive, assert_kaldi_agrees, chain, features, write_archive

CONVOLUTION = "TimeHeightConvolution num-filters-in=2 num-filters-out=2 height-in=6"
ATTENTION = (
    "RestrictedAttention key-dim=2 value-dim=1 num-heads=2 num-left-inputs=1 num-right-inputs=1"
)
SIMPLE = (
    "FixedAffine input-dim=12 output-dim=12",
    "FixedScale dim=12 scale=0.3",
    "FixedBias dim=12",
    "Affine input-dim=12 output-dim=12 learning-rate-factor=0.5 orthonormal-constraint=1",
    "Tanh dim=12 self-repair-scale=1e-5 self-repair-lower-threshold=0.1",
    "Linear input-dim=12 output-dim=12 rank-in=3 alpha=2 l2-regularize=0.01 max-change=0.7",
    "RectifiedLinear dim=12 block-dim=4 self-repair-upper-threshold=0.9",
    "RepeatedAffine input-dim=12 output-dim=12 num-repeats=3",
    "NaturalGradientRepeatedAffine input-dim=12 output-dim=12 num-repeats=2",
    "BlockAffine input-dim=12 output-dim=12 num-blocks=2",
    "PerElementScale dim=12 param-stddev=0.2",
    "NaturalGradientPerElementScale dim=12 param-stddev=0.2 rank=3",
    "PerElementOffset dim=12 block-dim=4 param-stddev=1 use-natural-gradient=false",
    "ScaleAndOffset dim=12 block-dim=6",
    "Permute column-map=1,2,3,4,5,0,11,10,9,8,7,6",
    "ClipGradient dim=12 norm-based-clipping=true",
    "Dropout dim=12 dropout-proportion=0.1 dropout-per-frame=true",
    "GeneralDropout dim=12 block-dim=6 time-period=2 continuous=true",
    "GeneralDropout dim=12 specaugment-max-proportion=0.5 specaugment-max-regions=2",
    "SpecAugmentTimeMask dim=12",
    "BackpropTruncation dim=12 scale=0.9",
    "Composite num-components=2 component1='type=SigmoidComponent dim=12' "
    "component2='type=NaturalGradientAffineComponent input-dim=12 output-dim=16'",
    "Normalize dim=16 block-dim=8 add-log-stddev=true target-rms=0.5",
    "SumGroup sizes=1,1,1,1,1,1,2,2,2,2,2,2",
    "ElementwiseProduct input-dim=24 output-dim=12 <Append({}, c4)",
    "Pnorm input-dim=12 output-dim=6",
    "ConstantFunction input-dim=6 output-dim=6 output-stddev=1",
    "Constant output-dim=6 output-stddev=1 <c27",
    "DropoutMask output-dim=6 dropout-proportion=0.25 <c28",
    "SumBlock input-dim=24 output-dim=6 scale=0.5 <Append(c25, c26, c27, c28)",
    "Softmax dim=6",
    "NoOp dim=6 backprop-scale=0.5",
    "LogSoftmax dim=6 <Scale(20, {})",
)
TRAINED = {
    "convolution": (
        f"{CONVOLUTION} height-out=6 offsets=-1,-2;-1,0;0,0;2,2 required-time-offsets=0",
        f"{CONVOLUTION} height-out=3 height-subsample-out=2 time-offsets=-2,0 "
        "height-offsets=-1,0,1",
        "BatchNorm dim=6 block-dim=2",
    ),
    "tdnn": (
        "Tdnn input-dim=12 output-dim=8 time-offsets=1,-1 use-bias=false alpha-out=2",
        "Tdnn input-dim=8 output-dim=6 time-offsets=0,3",
    ),
    # Plain gradients: on either side of attention, natural gradient agrees only to a few percent.
    "attention": (
        "Affine input-dim=12 output-dim=16",
        f"{ATTENTION} time-stride=2 num-left-inputs-required=0",
        "Tdnn input-dim=8 output-dim=6 time-offsets=0,3 use-natural-gradient=false",
    ),
    "statistics": (
        "NaturalGradientAffine input-dim=12 output-dim=6",
        "StatisticsExtraction input-dim=6 input-period=1 output-period=2",
        "StatisticsPooling input-dim=13 input-period=2 left-context=4 right-context=80 "
        "num-log-count-features=1 output-stddevs=true variance-floor=1e-4",
        "NaturalGradientAffine input-dim=19 output-dim=6 <Append(c0, Round({}, 2))",
    ),
    "gates": (
        "NaturalGradientAffine input-dim=12 output-dim=22",
        "GruNonlinearity cell-dim=6 recurrent-dim=2 self-repair-scale=0",
        "NaturalGradientAffine input-dim=12 output-dim=18 param-stddev=0.05",
        "OutputGruNonlinearity cell-dim=6 self-repair-scale=0",
        "NaturalGradientAffine input-dim=18 output-dim=15 param-stddev=0.1 "
        "<Append({}, IfDefined(Offset(c6, -2)))",
        "LstmNonlinearity cell-dim=3 use-dropout=true self-repair-scale=0 "
        "<Append({}, Const(0.9, 1), Const(0.8, 1), Const(0.7, 1))",
        "BackpropTruncation dim=6 scale=0.9 clipping-threshold=0.7 zeroing-threshold=0.8 "
        "zeroing-interval=5 recurrence-interval=2",
    ),
}


def initialised(kaldi, tmp_path, config):
    (tmp_path / "config").write_text(config)
    kaldi("nnet3-init", tmp_path / "config", tmp_path / "0.raw")
    return tmp_path / "0.raw"


def trained(net, data, labels, steps, rate=0.001):
    """As nnet3-train does it, with no max-change, on one minibatch of whole utterances."""

    def loss(net, batch, key):
        return -(
            net(batch).outputs["output"] * jax.nn.one_hot(labels, net.width("output"))
        ).sum(), 0

    net.train()
    optimiser = partial(nnkit.optim.kaldi_sgd, components=nnkit.update_options(net), max_change=0)
    trainer = Trainer(net, loss, optimiser, 0)
    for number in range(steps):
        trainer.step(np.stack(list(data.values())), number, rate, len(data))
    return trainer.model()


def assert_same_update(found, before, after):
    start, end = algebra.flatten(before), algebra.flatten(after)
    assert np.linalg.norm(algebra.flatten(found) - end) < 1e-3 * np.linalg.norm(end - start)


def numbers_and_words(text):
    number = re.compile(r"(?<= )-?[\d.]+(?:e[-+]\d+)?(?= )")
    return list(map(float, number.findall(text))), number.sub("0", text).split()


def test_these_tests_have_every_type():
    used = {
        f"{each.split()[0]}Component" for group in (SIMPLE, *TRAINED.values()) for each in group
    }
    assert used | {"SigmoidComponent"} == set(TYPES)


@pytest.mark.optimised
def test_the_simple_components(kaldi, tmp_path):
    model = initialised(kaldi, tmp_path, chain(12, *SIMPLE))
    net = nnkit.load(model)
    assert_kaldi_agrees(kaldi, tmp_path, net, model, features(12, 5))
    nnkit.save(net, tmp_path / "own")
    formats.save_kaldi(nnkit.load(tmp_path / "own"), tmp_path / "back", binary=False)
    texts = []
    for path in (model, tmp_path / "back"):
        kaldi("nnet3-copy", "--binary=false", path, tmp_path / "text")
        # Kaldi leaves the statistics empty until it has some.
        texts.append(re.sub(r"(Avg>|Rms>)  \[[ 0]*\]", r"\1", (tmp_path / "text").read_text()))
    (numbers, words), (our_numbers, our_words) = map(numbers_and_words, texts)
    assert our_words == words
    assert our_numbers == pytest.approx(numbers, rel=1e-5)
    made = formats.read_definition(tmp_path / "config")
    assert made.topology == net.topology


@pytest.mark.parametrize("case", TRAINED)
def test_three_steps_of_nnet3_train(kaldi, tmp_path, case):
    model = initialised(kaldi, tmp_path, chain(12, *TRAINED[case], "LogSoftmax dim=6"))
    data, labels = features(12, 24, 24, 24), np.random.default_rng(0).integers(6, size=(3, 24))
    before = nnkit.load(model)
    left, right = before.context()
    alignments = write_archive(tmp_path / "ali", dict(zip(data, labels, strict=True)), "integers")
    kaldi("ali-to-post", alignments, f"ark:{tmp_path}/post")
    kaldi(
        *("nnet3-get-egs", "--compress=false", "--num-pdfs=6", "--num-frames=24"),
        *(f"--left-context={left}", f"--right-context={right}"),
        *(write_archive(tmp_path / "feats", data), f"ark:{tmp_path}/post", f"ark:{tmp_path}/egs"),
    )
    kaldi("nnet3-merge-egs", "--minibatch-size=3", f"ark:{tmp_path}/egs", f"ark:{tmp_path}/one")
    (tmp_path / "three").write_bytes(3 * (tmp_path / "one").read_bytes())
    kaldi(
        "nnet3-train",
        "--use-gpu=no",
        "--max-param-change=0",
        model,
        f"ark:{tmp_path}/three",
        tmp_path / "3.raw",
    )
    found = trained(nnkit.load(model), data, labels, 3)
    assert_same_update(found, before, nnkit.load(tmp_path / "3.raw"))
    formats.save_kaldi(found, tmp_path / "back")
    assert_kaldi_agrees(kaldi, tmp_path, found, tmp_path / "back", features(12, 1, 9, 90))


@pytest.mark.parametrize("case", ["nnet3_tdnn_batchnorm", "nnet3_tdnn_fast_lstmp"])
@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [
        pytest.param("sgd", "sgd", 1, marks=pytest.mark.slow),
        pytest.param("ng", "ng", 1, marks=pytest.mark.slow),
        ("ng", "ng_3steps", 3),
    ],
)
@pytest.mark.optimised
def test_the_stored_updates(shared, case, before, after, steps):
    folder = shared / "kaldi/one_step" / case
    labels = np.stack(list(archive(folder / "ali.txt", "integers").values()))
    before = nnkit.load(folder / f"before_{before}.raw")
    found = trained(before, archive(folder / "feats.ark"), labels, steps)
    assert_same_update(found, before, nnkit.load(folder / f"after_{after}.raw"))


@pytest.mark.optimised
def test_every_descriptor(kaldi, tmp_path):
    descriptors = (
        "Switch(Offset({}, -1), Offset({}, 2), {}), Round(Offset({}, 1), 3), {}, "
        "Sum(Scale(-0.5, {}), Const(1.5, 4), "
        "Offset(Sum(input, IfDefined(Offset(input, 9))), -1, 0)), "
        "Failover(Offset({}, -6), Offset(input, 1))"
    )
    loop = "Append({}, IfDefined(Offset(Append({}, Offset(c0, -1)), -3)))"
    config = chain(
        4, f"Affine input-dim=12 output-dim=4 <{loop}", f"Tanh dim=20 <Append({descriptors})"
    )
    model = initialised(kaldi, tmp_path, config)
    net = nnkit.load(model)
    assert_kaldi_agrees(kaldi, tmp_path, net, model, features(4, 1, 2, 3, 14))
    made = formats.read_definition(tmp_path / "config")
    formats.save_kaldi(made, tmp_path / "back")
    assert_kaldi_agrees(kaldi, tmp_path, made, tmp_path / "back", features(4, 1, 14))
    # Kaldi's programs cannot find the context of a network that always reads one time.
    (tmp_path / "config").write_text(chain(4, "NoOp dim=4 <ReplaceIndex(Offset({}, 1), t, 2)"))
    x = noise(0, 1, 6, 4)
    assert_close(
        formats.read_definition(tmp_path / "config")(x).outputs["output"], x[:, [3] * 6], 0
    )


@pytest.mark.optimised
def test_an_optional_switch_is_kaldis_or_is_refused(kaldi, tmp_path):
    switch = "Switch(Offset({}, 3), {}, Offset({}, -2))"
    optional = f"NoOp dim=2 <Sum({{}}, IfDefined({switch}), Failover({switch}, Offset({{}}, 1)))"
    model = initialised(kaldi, tmp_path, chain(2, optional))
    assert_kaldi_agrees(kaldi, tmp_path, nnkit.load(model), model, features(2, 2, 7))
    formats.save_kaldi(nnkit.load(model), tmp_path / "back")
    assert_kaldi_agrees(kaldi, tmp_path, nnkit.load(model), tmp_path / "back", features(2, 2, 7))
    model = initialised(
        kaldi, tmp_path, chain(2, f"Tanh dim=2 <{switch}", "NoOp dim=2 <Sum(input, IfDefined({}))")
    )
    with pytest.raises(InputError, match="asks where the Switch"):
        nnkit.load(model)


def test_info_ends_with_what_kaldis_file_adds(small_model, tmp_path, capsys):
    for raw, transitions in (False, "a"), (True, "no"):
        formats.save_kaldi(small_model, tmp_path / "model", raw=raw)
        assert run("info", tmp_path / "model") == 0
        last = capsys.readouterr().out.splitlines()[-1]
        assert last == f"context 0 left, 1 right; 0 priors; {transitions} transition model"


def test_a_chain_model_has_no_priors_to_subtract(small_model):
    assert inference.stored_log_priors(small_model) is None


@pytest.mark.optimised
def test_older_layouts(kaldi, tmp_path):
    components = {
        "a": "<NaturalGradientAffineComponent> <LearningRate> 0.1 <LinearParams> [\n 1 2\n 3 -4 ]\n"
        "<BiasParams> [ 1 0 ]\n<RankIn> 1 <RankOut> 1 <UpdatePeriod> 4 <NumSamplesHistory> 2000 "
        "<Alpha> 4 <MaxChangePerSample> 0 <IsGradient> F <UpdateCount> 1 <ActiveScalingCount> 0 "
        "<MaxChangeScaleStats> 1 <NaturalGradientAffineComponent>",
        "b": "<TanhComponent> <Dim> 2 <ValueAvg> [ 0 1 ]\n<DerivAvg> [ 1 0 ]\n<Count> 5 "
        "</TanhComponent>",
        "c": "<NormalizeComponent> <Dim> 2 <TargetRms> 1 "
        "<ValueAvg> [ ]\n<DerivAvg> [ ]\n<Count> 0 "
        "</NormalizeComponent>",
        "d": "<NoOpComponent> <Dim> 2 <ValueAvg> [ ]\n<DerivAvg> [ ]\n<Count> 0 </NoOpComponent>",
        "e": "<ClipGradientComponent> <Dim> 2 <ClippingThreshold> 30 <NormBasedClipping> T "
        "<NumElementsClipped> 1 <NumElementsProcessed> 4 </ClipGradientComponent>",
        "f": "<PerElementOffsetComponent> <LearningRate> 0.1 <Offsets> [ 1 2 ]\n<IsGradient> F "
        "</PerElementOffsetComponent>",
        "g": "<DropoutComponent> <Dim> 2 <DropoutProportion> 0.5 </DropoutComponent>",
    }
    names = ["input", *components]
    nodes = [
        f"component-node name={b} component={b} input={a}"
        for a, b in zip(names, components, strict=False)
    ]
    lines = [
        "<Nnet3> ",
        "input-node name=input dim=2",
        *nodes,
        "output-node name=output input=g",
        "",
    ]
    lines += [
        "<NumComponents> 7",
        *(f"<ComponentName> {n} {c}" for n, c in components.items()),
        "</Nnet3> ",
    ]
    (tmp_path / "old").write_text("\n".join(lines))
    (tmp_path / "windows").write_bytes(("\ufeff" + "\n".join(lines)).replace("\n", "\r\n").encode())
    assert_kaldi_agrees(
        kaldi, tmp_path, nnkit.load(tmp_path / "windows"), tmp_path / "old", features(2, 3)
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", TRAINED)
def test_streams_and_packing_give_what_whole_sequences_do(tmp_path, case):
    (tmp_path / "config").write_text(chain(12, *TRAINED[case]))
    net, x, lengths = (
        formats.read_definition(tmp_path / "config"),
        noise(0, 2, 11, 12),
        np.array([11, 4]),
    )
    net.eval()
    whole = net(x, lengths).outputs["output"]
    packed = net(np.concatenate([x[1, :4], x[0]])[None], [[4, 11]]).outputs["output"][0]
    assert_close([packed[:4], packed[4:]], [whole[1, :4], whole[0]], 1e-4)
    state, parts = net.initial_state(x[:1, :4]), []
    step = nnx.jit(lambda net, x, n, state, final: net(x, n, state=state, final=final))
    for start in (0, 4, 8):
        chunk = np.resize(x[0, start : start + 4], (1, 4, 12))
        outputs, counts, state = step(net, chunk, np.array([min(4, 11 - start)]), state, start == 8)
        parts.append(np.asarray(outputs["output"])[0, : counts[0]])
    assert_close(np.concatenate(parts), whole[0], 1e-4)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    parts = (
        "Tdnn input-dim=2 output-dim=2 time-offsets=0,1",
        "BatchNorm dim=2",
        "Permute column-map=1,0",
    )
    (folder / "config").write_text(chain(2, *parts, "Tanh dim=2 <Sum({}, Offset(input, 1))"))
    net = formats.read_definition(folder / "config")
    states = [[0, 0, [[0, 0.5], [1, 0.5]]], [-1, -1, []]]
    transitions = {
        "entries": [{"phones": [1], "states": states}],
        "tuples": [[1, 0, 1, 1]],
        "log_probs": [0, -1, -1],
    }
    return net.with_metadata(**replace(net.kaldi, transition_model=transitions).into({}))


@pytest.mark.parametrize("binary", [True, False])
def test_a_mutated_file_gives_only_our_own_error(small_model, tmp_path, binary):
    formats.save_kaldi(small_model, path := tmp_path / "m", binary)
    content, rng, failures = path.read_bytes(), np.random.default_rng(0), 0
    for index in range(240):
        at = rng.integers(len(content) - 3)
        inserted = [b"", bytes([rng.integers(256)]), b"\xff\xff\xff\x7f", b"0", b"-", b"99999999"][
            index % 6
        ]
        path.write_bytes(
            content[:at] + (inserted + content[at + len(inserted) :] if inserted else b"")
        )
        try:
            nnkit.load(path)
            assert inserted
        except InputError as error:
            failures += str(error).startswith(str(path))
    assert failures > 180


def test_unsupported_components_are_listed_together(small_model, tmp_path):
    formats.save_kaldi(small_model, path := tmp_path / "m")
    content = path.read_bytes().replace(b"TdnnComponent", b"OldComponent")
    path.write_bytes(content.replace(b"TanhComponent", b"MaxpoolingComponent"))
    with pytest.raises(InputError, match=r"OldComponent \(c0\); MaxpoolingComponent \(c3\)"):
        nnkit.load(path)
    path.write_bytes(content[:-200])
    with pytest.raises(InputError, match=r"m: at byte \d+, expected .*found the end of the file"):
        nnkit.load(path)


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ("Affine input-dim=2", ":2: output-dim= is missing"),
        ("Affine input-dim=2 output-dim=2 max-chang=1", ":2: max-chang .* did you mean max-change"),
        ("Affine input-dim=two output-dim=2", ":2: input-dim=two is not valid"),
        ("FixedAffine matrix=gone.mat", ":2: gone.mat: No such file"),
        ("Maxpooling dim=2", ":2: MaxpoolingComponent is not a supported"),
        ("Composite max-rows-process=8", ":2: num-components= is missing"),
        ("Tanh dim=3", "'c0': takes 3 features"),
        ("Tanh dim=2 <Offset({} -1)", ":3: input=.*expected ',', found '-1'"),
        ("Tanh dim=2 <Offset({}, 0, 1)", ":3: .*no x index"),
    ],
)
def test_a_faulty_config_is_named(tmp_path, component, message):
    (tmp_path / "config").write_text(chain(2, component))
    with pytest.raises(InputError, match=f"config.*{message}"):
        formats.read_definition(tmp_path / "config")
