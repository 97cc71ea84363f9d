"""A command line of Kaldi's gives Kaldi's numbers."""

import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import formats, inference
from tests.helpers import assert_close, noise, run
from tests.kaldi.helpers import (
    archive,
    assert_tables_close,
    chain,
    compute,
    features,
    write_archive,
)

DATA = features(3, 131, 4, 50, 77)
ONLINE = "--online-ivectors=ark:online --online-ivector-period=2 "
VECTORS = "--ivectors=ark:vectors "
# Two directions, so that a chunk's every edge shows. Nothing needs the node that is rounded.
BOTH_WAYS = chain(
    3,
    "Affine input-dim=12 output-dim=4 param-stddev=0.4 <Append(Offset({}, -2), Offset({}, 1), "
    "ReplaceIndex(ivector, t, 0), IfDefined(Offset(c1, -1)))",
    "Tanh dim=4",
    "Affine input-dim=8 output-dim=4 param-stddev=0.5 <Append({}, IfDefined(Offset(c3, 1)))",
    "Tanh dim=4",
    ivector=2,
)
XVECTOR = chain(
    3,
    "Affine input-dim=6 output-dim=4 <Append(Offset({}, -2), Offset({}, 1))",
    "StatisticsExtraction input-dim=4 include-variance=true",
    "StatisticsPooling input-dim=9 left-context=0 right-context=100 output-stddevs=true",
    "Affine input-dim=8 output-dim=5 <Round({}, 1)",
)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive("in", DATA)
    write_archive("vectors", {key: noise(n, 2) for n, key in enumerate(DATA)}, "vector")
    write_archive("online", {k: noise(len(x), (len(x) + 1) // 2, 2) for k, x in DATA.items()})


def made(config, name="model"):
    Path("definition").write_text(config)
    formats.save_kaldi(formats.read_definition("definition"), name)
    return name


def assert_same(kaldi, program, flags, model, *own, kind="matrix"):
    arguments = "--use-gpu=no", *flags.split(), model, "ark:in"
    kaldi(program, *arguments, "ark:kaldi")
    compute(*own, *arguments, "ark:ours")
    assert_tables_close("ours", "kaldi", kind)


@pytest.mark.parametrize(
    "flags",
    [
        ONLINE + "--acoustic-scale=0.3 --apply-exp",
        ONLINE + "--frame-subsampling-factor=3 --utt2spk=ark:/dev/null",
        VECTORS + "--extra-left-context=0 --online-ivector-period=10",
        VECTORS + "--extra-right-context=2 --extra-right-context-final=0 --frames-per-chunk=20",
        VECTORS + "--extra-left-context-initial=3 --extra-right-context-final=-2",
    ],
)
def test_nnet3_compute(kaldi, flags):
    assert_same(kaldi, "nnet3-compute", flags, made(BOTH_WAYS))


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        (ONLINE + "--minibatch-size=4 --frame-subsampling-factor=3 --acoustic-scale=2", []),
        (VECTORS + "--ensure-exact-final-context --frame-subsampling-factor=2", []),
        (ONLINE + "--extra-left-context=2 --extra-left-context-initial=0", ["--batch"]),
    ],
)
def test_nnet3_compute_batch(kaldi, flags, own):
    assert_same(kaldi, "nnet3-compute-batch", flags, made(BOTH_WAYS), *own)


def test_a_chunk_is_rounded_to_the_modulus_of_the_whole_model(kaldi):
    model = made(BOTH_WAYS + "output-node name=other input=Round(c1, 4)\n")
    assert_same(kaldi, "nnet3-compute", ONLINE + "--frames-per-chunk=17", model)


def test_python_has_the_same_default_for_online_ivectors(kaldi, caplog):
    """Even among utterances that are whole, and packed."""
    caplog.set_level("DEBUG", "nnkit.inference")
    kaldi("nnet3-compute", *ONLINE.split(), "--use-gpu=no", made(BOTH_WAYS), "ark:in", "ark:kaldi")
    online = archive("online")
    whole = [inference.Utterance("whole", noise(0, n, 3), noise(0, 2)) for n in range(150, 3, -1)]
    utterances = [inference.Utterance(key, x, online[key], 2) for key, x in DATA.items()]
    found = dict(inference.compute(nnkit.load("model"), [*whole, *utterances]))
    assert found.pop("whole").shape == (4, 4)
    assert "packed shape" in caplog.text
    assert_close(found, archive("kaldi"), 1e-4)


@pytest.mark.parametrize("program", ["nnet3-compute", "nnet3-compute-batch"])
def test_an_lstm_node_reads_the_extra_context(kaldi, program):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    options = {"hidden_features": 4, "bidirectional": True, "name": "output", "tags": "output"}
    g.layer(nnkit.LSTM, g.input("input", 3), **options)
    nnkit.save(network := g.build(), "own")
    formats.save_kaldi(network, "model")
    flags = "--use-gpu=no", "--extra-left-context=3", "--extra-right-context=2"
    kaldi(program, *flags, "model", "ark:in", "ark:kaldi")
    compute(*flags, f"--batch={program.endswith('batch')}", "own", "ark:in", "ark:ours")
    assert_tables_close("ours", "kaldi")


def test_the_acoustic_scale_comes_between_the_priors_and_exp(kaldi, shared):
    model = shared / "kaldi/fsdd_hybrid/nnet3/final.mdl"
    write_archive("in", features(nnkit.load(model).width("input"), 9))
    flags = "--use-priors --acoustic-scale=0.1 --apply-exp=T --frames-per-chunk=99"
    assert_same(kaldi, "nnet3-compute", flags, model)


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        ("--acoustic-scale=3 --frames-per-chunk=7 --frame-subsampling-factor=2", ["--xvector"]),
        ("--chunk-size=40 --min-chunk-size=25 --cache-capacity=64 --pad-input", []),
        ("--chunk-size=40 --min-chunk-size=11 --pad-input=false", []),
    ],
)
def test_nnet3_xvector_compute(kaldi, flags, own):
    assert_same(kaldi, "nnet3-xvector-compute", flags, made(XVECTOR), *own, kind="vector")


@pytest.mark.parametrize("flag", ["--apply-log=true", "--no-softmax"])
def test_nnet_forward(kaldi, flag):
    made("<Splice> <InputDim> 3 <OutputDim> 6 <BuildVector> -1 2 </BuildVector>", "transform")
    made("<AffineTransform> <InputDim> 6 <OutputDim> 4\n<Softmax> <InputDim> 4 <OutputDim> 4")
    Path("counts").write_text("[ 0 1 3 6 ]\n")
    flags = f"{flag} --feature-transform=transform --class-frame-counts=counts --prior-scale=0.5"
    assert_same(kaldi, "nnet-forward", f"{flags} --prior-floor=0.1", "model")
    # The pdfs that are ruled out would hide any error in the others.
    ours, theirs = (archive(name)["utt0"] for name in ("ours", "kaldi"))
    assert (theirs[:, :2] < -1e18).all()
    assert_close(ours[:, 2:], theirs[:, 2:])


def test_configs_and_repeats(kaldi):
    Path("a.conf").write_text("# scores\n\n--acoustic_scale= 0.5 # half\n--apply-exp\r\n")
    Path("b.conf").write_text("--Acoustic-Scale=0.25\n--frames-per-chunk=9\n--config=absent\n")
    flags = (
        "--frames-per-chunk=7 --apply-exp=true --apply-exp=f --config=a.conf --config=b.conf "
        f"{ONLINE} --online-ivectors= {VECTORS} --frames-per-chunk=30 --"
    )
    assert_same(kaldi, "nnet3-compute", flags, made(BOTH_WAYS, "--model"))


@pytest.mark.parametrize(
    "program", ["nnet3-compute", "nnet3-compute-batch", "nnet3-xvector-compute", "nnet-forward"]
)
def test_every_flag_is_taken_with_its_default(kaldi, program):
    usage = kaldi(program, "--help")
    flags = re.findall(r'^  (--\S+) +: .*\(\w+, default = "?(.*?)"?\)$', usage, re.MULTILINE)
    assert len(flags) == usage.count("\n  --") >= 11
    line = " ".join(
        f"{name}={value}" for name, value in flags if name not in ("--config", "--help")
    )
    if program == "nnet-forward":
        model, kind = made("<Sigmoid> <InputDim> 3 <OutputDim> 3"), "matrix"
    elif "xvector" in program:
        model, kind = made(XVECTOR), "vector"
    else:
        model, kind, line = made(BOTH_WAYS), "matrix", f"{line} {VECTORS}"
    assert_same(kaldi, program, f"{line} --use-gpu=no", model, kind=kind)


@pytest.mark.parametrize("softmax", ["Softmax", "LogSoftmax"])
def test_no_softmax_gives_the_logits_of_the_chosen_node(softmax):
    config = chain(3, "Tanh dim=3", f"{softmax} dim=3")
    made("output-node name=delayed input=Offset(c1, 1)\n" + config)
    logits = np.tanh(DATA["utt1"])
    write_archive("in", {"a": DATA["utt1"]})
    for flags, expected in ([], logits), (["--output-node=delayed"], logits[[1, 2, 3, 3]]):
        compute("--no-softmax", *flags, "model", "ark:in", "ark:out")
        assert_close(archive("out")["a"], expected)


def test_a_config_as_windows_saves_it():
    Path("my flags").write_bytes("\ufeff--acoustic-scale=2\r\n\r\n\t--apply-exp=true \t".encode())
    compute("--config", "my flags", made(chain(3, "Tanh dim=3")), "ark:in", "ark:out")
    assert_close(archive("out"), {key: np.exp(2 * np.tanh(x)) for key, x in DATA.items()})


def test_a_spaced_value_and_options_after_the_names(caplog):
    model = made(chain(3, "Tanh dim=3"))
    compute(model, "ark:in", "--acoustic-scale", "-2", "--verbose", "1", "ark:out", "--no-softmax")
    assert_close(archive("out"), {key: -2 * np.tanh(x) for key, x in DATA.items()})
    assert "--no-softmax changes nothing" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--apply-exp --acoustic-scale=100", "utt0 has a score of .* overflows"),
        ("--acoustic-scale=1e39", "utt0 overflow"),
        ("--acoustic-scale=nan", "acoustic_scale is nan"),
        ("--apply-exp=", "--apply-exp is '', expected true or false"),
        ("--frames-per-chunk=", "--frames-per-chunk"),
        ("--frames-per-chunks=5", "--frames-per-chunks"),
        ("--config=absent", "absent: No such file"),
        ("--config=unknown", "unknown:2: there is no option --beam"),
        ("--config=shell", "shell:1: expected --name=value"),
        ("--config=commands", "only the command line can have --allow-commands"),
        ("--online-ivectors=ark:online", "needs --online-ivector-period"),
        ("--chunk-size=20 --pad-input=false", "all below the minimum chunk size"),
        ("--min-chunk-size=200 --pad-input=false", "no utterances of --min-chunk-size"),
        ("--min-chunk-size=1000000", r"min_chunk_size .*10000\]"),
        ("--extra-left-context=100000", r"extra_left .*10000\]"),
        ("--batch --frames-per-chunk=1000000000", r"frames_per_chunk .*10000\]"),
        ("--frame-subsampling-factor=1000000000", r"subsampling .*10000\]"),
    ],
)
def test_refusals(capsys, flags, message):
    Path("unknown").write_text("--verbose=1\n--beam=3\n")
    Path("shell").write_text("beam=3\n")
    Path("commands").write_text("--allow_commands=true\n")
    assert run("compute", *flags.split(), made(chain(3, "Tanh dim=3")), "ark:in", "ark:out")
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()
