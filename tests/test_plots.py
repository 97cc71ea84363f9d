"""A plot shows the numbers that it was given, and a user's text as it is."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure

import nnkit
from nnkit import layers as L
from nnkit import plots
from nnkit.functional import moments
from nnkit.graph.inspect.diagnosis import Traced
from nnkit.transducer import Alignment, Hypothesis
from nnkit.transducer.lattice import Edges
from tests.helpers import assert_close, failure, noise

RECORDS = [
    {"kind": "epoch", "epoch": 0, "valid_loss": 9.0, "valid_wer": 1.0},
    {"kind": "step", "step": 1, "loss": 8.0, "gradient_norm": 2.0, "learning_rate": 0.1},
    {"kind": "step", "step": 2, "loss": None, "gradient_norm": None, "learning_rate": 0.1},
    {"kind": "step", "step": 3, "loss": 7.0, "gradient_norm": 3.0, "learning_rate": 0.1},
    {"kind": "step", "step": 3, "loss": 6.0, "gradient_norm": 1.0, "learning_rate": 0.1},
    {"kind": "epoch", "step": 3, "loss": 7.0, "valid_wer": 0.5, "best": True},
    {"kind": "epoch", "step": 6, "loss": 5.0, "valid_wer": 0.25, "best": True},
    {"kind": "epoch", "step": 9, "loss": 4.0, "valid_wer": 0.75, "best": False, "reverted": True},
    {"kind": "note", "text": "of a later version"},
]
# Two paths emit one label in three frames: at frame 0, or at frame 1. The rest is padding.
OCCUPANCY = Edges(
    np.pad([[[0.75, 0.25], [0, 1], [0, 1]]], [(1, 0), (0, 2), (0, 1)]),
    np.pad([[[0.25, 0], [0.75, 0], [0, 0]]], [(1, 0), (0, 2), (0, 1)]),
)


def lines_of(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def row_names(axes):
    return [each.get_text() for each in axes.get_yticklabels()]


@pytest.fixture
def run(tmp_path):
    lines = "".join(json.dumps(each) + "\n" for each in RECORDS)
    (tmp_path / "metrics.jsonl").write_text(lines + '{"kind": "step", "st')
    return tmp_path


def test_curves_from_a_folder_a_file_or_records(run):
    for metrics in (run, str(run / "metrics.jsonl"), RECORDS):
        panels = {axes.get_title(): lines_of(axes) for axes in plots.curves(metrics).axes}
        assert [*panels] == ["loss", "validation word error, %", "learning rate", "gradient norm"]
        loss, errors = panels["loss"], panels["validation word error, %"]
        np.testing.assert_array_equal(loss["steps"], [[1, 8], [2, np.nan], [3, 6]])
        assert loss["training"].tolist() == [[3, 7], [6, 5], [9, 4]]
        assert errors["validation"].tolist() == [[0, 100], [3, 50], [6, 25], [9, 75]]
        assert (loss["best"][0, 0], loss["went back"][0, 0]) == (6, 9)


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("SVG", b"<?xml"), ("pdf", b"%PDF")]
)
def test_the_command_writes_each_format(run, suffix, start):
    with pytest.raises(SystemExit, match="0"):
        nnkit.cli.main(["plot", str(run), str(run / f"curves.{suffix}")])
    assert (run / f"curves.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        (None, "a.png", "metrics.jsonl: No such file"),
        (b"", "a.png", "no metrics to plot yet"),
        (b'{"kind": "step", "loss": null}\n', "a.png", "no metrics to plot yet"),
        (b"{}\n\xff{\n{}\n", "a.png", "metrics.jsonl:2: not a line of JSON"),
        (b"[1]\n", "a.png", "metrics.jsonl:1: expected an object"),
        (b'{"loss": "high"}\n', "a.png", "metrics.jsonl:1: loss is 'high'"),
        (b'{"loss": 1}\n', "a.dot", "expected a name ending in"),
        (b'{"loss": 1}\n', "absent/a.png", "cannot be written"),
    ],
)
def test_a_fault_is_named(tmp_path, capsys, content, out, message):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_bytes(content)
    assert message in failure(capsys, "plot", tmp_path, tmp_path / out)[1]
    assert {each.name for each in tmp_path.iterdir()} <= {"metrics.jsonl"}


def test_without_matplotlib_the_error_names_the_extra(run):
    code = "import sys, nnkit.cli; sys.modules['matplotlib'] = None; nnkit.cli.main()"
    command = [sys.executable, "-c", code, "plot", run, run / "curves.png"]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    assert report == "nnkit: error: Plots need matplotlib: install nnkit's plot extra.\n"


def test_a_figure_that_cannot_be_drawn_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.png").write_text("old")
    figure = Figure()
    figure.suptitle(r"$\nonsense$")
    with pytest.raises(ValueError, match="nonsense"):
        plots.save(figure, path)
    assert path.read_text() == "old"


def test_a_users_text_is_shown_as_it_is(tmp_path):
    text, figure = r"_a $\nonsense$ <é>", Figure()
    table, axes = {text: moments(np.arange(3.0))}, figure.subplots(5)
    assert plots.moments(table, axes=axes[0]) is figure
    plots.history([table], "*", axes=axes[1])
    plots.saturation({text: np.ones((2, 2))}, axes=axes[2])
    plots.lattice(OCCUPANCY, row=1, labels=[text], axes=axes[3])
    plots.nbest([Hypothesis((1,), (0,), 0, 1)], lambda _: [text], axes=axes[4])
    plots.save(figure, tmp_path / "a.svg")
    assert [each.text for each in ElementTree.parse(tmp_path / "a.svg").iter()].count(text) == 5


def test_gates_show_each_mean_and_range():
    lstm = nnkit.LSTM(3, 4, rngs=nnx.Rngs(0))
    statistics = lstm.statistics(noise(0, 2, 5, 3))
    (axes,) = plots.gates(statistics).axes
    shown = [statistics.activations[name] for name in row_names(axes)]
    assert len(shown) == 5
    assert axes.lines[0].get_xdata().tolist() == [each.mean for each in shown]
    ranges = np.array(axes.collections[0].get_segments())[:, :, 0]
    assert ranges.tolist() == [[each.min, each.max] for each in shown]
    with pytest.raises(ValueError, match="pass x"):
        plots.gates(lstm.statistics())


def test_saturation_leaves_padding_out():
    values = np.array([[[0.05, 0.95], [0.5, 0.95], [0, 0]]])
    traced = Traced(values, np.arange(3)[None], np.array([[True, True, False]]))
    (axes,) = plots.saturation({"gate": traced}).axes
    assert axes.collections[0].get_offsets().tolist() == [[0.5, 0], [0, 1]]


def test_history_follows_the_entries_that_match():
    tables = [{"a[0]": moments(np.array([0.0, n])), "b": moments(np.ones(1))} for n in (2, 6)]
    (line,) = plots.history(tables, "a[0]*", steps=[10, 20]).axes[0].lines
    assert line.get_xydata().tolist() == [[10, 1], [20, 3]]
    with pytest.raises(ValueError, match=r"matches 'c', among \['a\[0\]', 'b'\]"):
        plots.history(tables, "c")


def test_the_rules_plots_show_what_a_minibatch_did():
    model = nnx.Dict(
        relu=L.ReLU(3),
        clip=L.ClipGradient(3, threshold=1.0, by_norm=True),
        affine=L.NaturalGradientAffine(3, 2, rngs=nnx.Rngs(0)),
    )
    with pytest.raises(ValueError, match="no activation with statistics"):
        plots.self_repair(model)
    x = np.array([[1, 1, -1], [1, -1, -1], [1, -1, -1], [9, -1, -1]], np.float32)

    def loss(model):
        return model.relu(x).sum() + (model.clip(x) * x / 2).sum() + model.affine(x).sum()

    nnkit.apply_stats(model, nnx.jit(nnkit.value_and_grad(loss))(model)[2])
    lines = plots.self_repair(model).axes[0].lines
    assert [[*each.get_ydata()] for each in lines] == [[0, 0.25, 1], [0.05] * 2, [0.95] * 2]
    (axes,) = plots.clipping(model).axes
    assert (row_names(axes), axes.patches[0].get_width()) == (["clip"], 25)
    fisher = model.affine.preconditioner.inputs.summary()
    (line,) = plots.natural_gradient(model, "*.inputs").axes[0].lines
    assert_close(line.get_ydata(), 1 + fisher["variances"] / fisher["floor"])


def test_the_lattice_has_one_utterances_nodes_and_path():
    alignment = Alignment(np.array([[-1, -1], [1, -1]]), np.zeros(2))
    axes = plots.lattice(OCCUPANCY, alignment, row=1).axes[0]
    assert axes.images[0].get_array().tolist() == [[1, 0.75, 0], [0.25, 1, 1]]
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [1, 0], [1, 1], [2, 1]]
    for options, message in [
        ({"row": 0}, "no path"),
        ({"row": 2}, "has 2 utterances"),
        ({"row": 1, "labels": ["a", "b"]}, "2 labels, but utterance 1 has 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.lattice(OCCUPANCY, **options)


def test_an_nbest_list_has_its_posteriors_and_errors():
    entries = [Hypothesis((1, 2), (0, 1), -1, 0.75), Hypothesis((), (), -2, 0.25)]
    (axes,) = plots.nbest(entries, reference=["1", "2"]).axes
    assert row_names(axes) == ["1 2", "(empty)"]
    assert [each.get_width() for each in axes.patches] == [0.75, 0.25]
    assert [each.get_text() for each in axes.texts] == ["0.75, 0 errors", "0.25, 2 errors"]
