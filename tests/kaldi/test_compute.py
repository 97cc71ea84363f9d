import os
import threading

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import formats, inference, tables
from nnkit import layers as L
from tests.graph.examples import around
from tests.helpers import assert_close, noise, run
from tests.kaldi.helpers import (
    archive,
    assert_tables_close,
    chain,
    compute,
    features,
    write_archive,
)

DATA = features(3, 25, 4, 13)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    inputs = "Offset({}, -2), Offset({}, 1), ReplaceIndex(ivector, t, 0), IfDefined(Offset(c1, -1))"
    layers = f"Affine input-dim=12 output-dim=4 <Append({inputs})", "Tanh dim=4"
    (folder / "config").write_text(chain(3, *layers, ivector=2))
    assert run("init", folder / "config", folder / "own") == 0
    assert run("convert", folder / "own", folder / "model", "--to", "kaldi") == 0
    return folder / "model"


@pytest.mark.parametrize(
    "flags",
    [
        "--ivectors=ark:speakers --utt2spk=ark:utt2spk --apply-exp=true "
        "--frame-subsampling-factor=2",
        "--online-ivectors=ark:online --online_ivector_period=5 --frames-per-chunk=8 --utt2spk= "
        "--extra-left-context=3 --extra-left-context-initial=1 --frame-subsampling-factor=3",
    ],
)
@pytest.mark.optimised
def test_kaldis_flags(kaldi, model, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    write_archive("speakers", {"a": noise(0, 2), "b": noise(1, 2)}, "vector")
    write_archive("online", {key: noise(n, 4, 2) for n, key in enumerate(DATA)})
    (tmp_path / "utt2spk").write_text("utt0 b\nutt1 a\nutt2 b\n")
    arguments = "--use-gpu=no", *flags.split(), model, write_archive("in", DATA)
    kaldi("nnet3-compute", *arguments, "ark:kaldi")
    compute(*arguments, "ark,t:ours")
    assert_tables_close("ours", "kaldi")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"utt1": noise(0, 4, 5)}, "Utterance utt1 has features of shape (4, 5)"),
        ({"utt1": np.full((4, 3), np.nan)}, "Utterance utt1 has values that are NaN"),
        ({"new": noise(0, 4, 3)}, "has no entry for new"),
    ],
)
@pytest.mark.optimised
def test_a_fault_names_the_utterance_and_leaves_no_output(model, tmp_path, capsys, change, message):
    vectors = write_archive(tmp_path / "v", {key: noise(0, 2) for key in DATA}, "vector")
    table = write_archive(tmp_path / "in", DATA | change)
    assert run("compute", f"--ivectors={vectors}", model, table, f"ark:{tmp_path}/out") == 1
    assert message in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "v"]


def test_commands_need_permission_and_a_fifo_stays_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    formats.save_kaldi(around(L.Tanh), "model")
    write_archive("in", DATA | {"empty": np.zeros((0, 0))})
    assert run("compute", "touch ran; cat model |", "ark:in", "ark:out") == 1
    assert "--allow-commands" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    os.mkfifo("fifo")
    found = {}
    reader = threading.Thread(target=lambda: found.update(archive("fifo")), daemon=True)
    reader.start()
    compute("--allow-commands", "cat model |", "ark:cat in |", "ark:fifo")
    reader.join(30)
    assert not found.pop("empty").size
    assert_close(found, {key: np.tanh(x) for key, x in DATA.items()})
    assert (tmp_path / "fifo").is_fifo()


def test_a_thousand_lengths_keep_their_order_in_one_shape_and_bounded_memory():
    shapes, read = set(), []
    net = around(lambda x: shapes.add(x.shape) or 2 * x)
    shapes.clear()
    lengths = np.random.default_rng(0).permutation(1000) + 1

    def utterances():
        for index, length in enumerate(lengths):
            read.append(length)
            yield str(index), np.full((length, 3), index, np.float32)

    for index, (key, output) in enumerate(inference.compute(net, utterances())):
        assert (key, output.shape, set(output.ravel())) == (
            str(index),
            (lengths[index], 3),
            {2 * index},
        )
        assert sum(read[index:]) < 100_000 + 1000
    assert index == 999
    assert len(shapes) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_sorted_lengths_take_few_padded_shapes_too(order):
    shapes = set()
    net = around(lambda x: shapes.add(x.shape) or 2 * x)
    shapes.clear()
    lengths = range(10, 10_010, 10)[::order]
    utterances = (("a", np.zeros((length, 3), np.float32)) for length in lengths)
    # Unlike a whole utterance, a chunk is never packed.
    outputs = inference.compute(
        net, utterances, chunking=inference.Chunking(frames_per_chunk=10_000)
    )
    assert [len(output) for _, output in outputs] == [*lengths]
    assert 1 < len(shapes) <= 10


def test_the_network_is_run_as_it_was_at_the_call_and_stays_in_its_mode():
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    affine = g.layer(L.Affine, g.input("input", 3), out_features=4, name="affine")
    g.layer(L.Dropout, affine, proportion=0.5, name="dropout", tags="output")
    net, x = g.build(), DATA["utt0"]
    # In inference mode, Kaldi's dropout scales by the share that it keeps.
    expected = 0.5 * net(x[None], outputs="affine").outputs["affine"][0]
    outputs = inference.compute(net, [("a", x)])
    assert (net(x[None]).outputs["dropout"] == 0).any()
    net.layer("affine").kernel[...] *= 3
    assert_close(dict(outputs), {"a": expected})


def test_python_reads_ivectors_and_writes_blocks_as_the_command_does(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive("speakers", speakers := {"a": noise(0, 2), "b": noise(1, 2)}, "vector")
    (tmp_path / "utt2spk").write_text("utt0 b\nutt1 a\nutt2 b\n")
    network, options = (
        inference.load_model(model),
        {"ivectors": "ark:speakers", "utt2spk": "ark:utt2spk"},
    )
    with (
        inference.open_utterances(write_archive("in", DATA), **options) as utterances,
        tables.open_table("ark:out") as out,
    ):
        for key, blocks in inference.compute_blocks(network, utterances):
            out.write(key, blocks)
    given = [inference.Utterance(k, DATA[k], speakers[s]) for k, s in zip(DATA, "bab", strict=True)]
    assert_close(archive("out"), dict(inference.compute(network, given)), 0)


def test_leaving_the_block_stops_the_features_command_and_refuses_more_reading(tmp_path):
    write_archive(tmp_path / "in", DATA)
    table = f"ark:echo $$ > {tmp_path}/pid; cat {tmp_path}/in; exec sleep 60 |"
    with inference.open_utterances(table, allow_commands=True) as utterances:
        assert next(iter(utterances)).key == "utt0"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    with pytest.raises(ValueError, match="inside the `with` block"):
        dict(inference.compute(around(L.Tanh), utterances))


@pytest.mark.parametrize("bad", [-np.inf, np.nan])
def test_a_log_prior_that_would_spoil_the_scores_is_refused(bad):
    with pytest.raises(ValueError, match="log_priors has NaN or minus infinity"):
        inference.Scores(log_priors=np.array([-1, bad]))


@pytest.mark.optimised
def test_info_and_plot(model, tmp_path, capsys):
    assert run("info", model) == run("plot", model, tmp_path / "a.svg") == 0
    assert "1 loops, 52 parameters\ncontext 2 left, 1 right; 0 priors" in capsys.readouterr().out
    assert nnkit.load(model).context() == (2, 1)


@pytest.mark.optimised
def test_a_node_that_ignores_the_ivector(model, tmp_path):
    net, utterance = nnkit.load(model), inference.Utterance("a", DATA["utt1"], noise(0, 2))
    assert_close(dict(inference.compute(net, [utterance], output="input")), {"a": DATA["utt1"]}, 0)
    formats.save_kaldi(net.connect("output", "input"), tmp_path / "m")
    assert nnkit.load(tmp_path / "m").tagged("feature") == ["input", "ivector"]


@pytest.mark.optimised
def test_kaldis_file_names_get_its_format(model, tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    assert run("factorise", model, "small.raw", "--rank=1") == 0
    capsysbinary.readouterr()
    assert run("init", model.with_name("config"), "-") == 0
    assert (
        capsysbinary.readouterr().out[:9]
        == (tmp_path / "small.raw").read_bytes()[:9]
        == b"\0B<Nnet3>"
    )
    assert run("convert", model, "-", "--to=nnkit") == 1
    assert [each.name for each in tmp_path.iterdir()] == ["small.raw"]
