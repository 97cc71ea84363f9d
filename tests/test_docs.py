"""The examples that users copy must run, and do what their text says."""

import ast
import pkgutil
import re
import runpy

import numpy as np
import pytest
import typer
from flax import nnx

import nnkit
from nnkit import layers, tables
from nnkit.cli.app import app
from nnkit.formats import read_network_config
from tests.conftest import ROOT
from tests.helpers import assert_close, examples_of, run_examples, text_of

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md"))),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_with_examples_has_a_test():
    """That is a function, in any test file, which names the page and runs code."""
    tested = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        for function in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(function, ast.FunctionDef) and function.name.startswith("test_"):
                nodes = [*ast.walk(function)]
                if {"run_examples", "exec"} & {n.id for n in nodes if isinstance(n, ast.Name)}:
                    tested |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    with_examples = {page for page in PAGES if examples_of(page)}
    assert "docs/lstm.md" in with_examples
    assert with_examples - tested == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)#?([\w-]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in anchors, target


def test_the_readme():
    names = run_examples("README.md")
    assert names["y"].shape == (3, 100, 320)
    assert not names["y"][2, 35:].any()


def test_the_lstm_page():
    names = run_examples("docs/lstm.md")
    assert_close(names["weights"], names["copy"].weights, 0)
    assert names["vector"].size == names["blstm"].parameter_count


def test_the_components_page():
    losses = run_examples("docs/components.md")["losses"]
    assert losses[-1] < losses[0] / 5


def test_the_network_page(tmp_path):
    names = run_examples("docs/network.md")
    whole = names["net"](names["batch"]["input"]).outputs["output"]
    first, last = (names[each].outputs["output"] for each in ("first", "last"))
    assert_close(np.concatenate([first[:, :19], last[:, :31]], axis=1), whole)
    assert_close(names["packed"].outputs["output"][0, :50], whole[0])
    config = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/network.md").read_text("utf-8"), re.DOTALL
    )
    (tmp_path / "net.yaml").write_text(config[1])
    assert_close(
        read_network_config(tmp_path / "net.yaml")(names["batch"]).outputs["output"], whole
    )


def test_the_editing_page():
    names = run_examples("docs/network-editing.md")
    assert (names["adapted"].width("output"), len(names["gates"])) == (30, 3)
    assert names["report"].saved == 256 * 104 - 16 * (256 + 104)
    assert names["check"]


def test_the_transducer_page():
    names = run_examples("docs/transducer.md")
    assert names["best"].tokens == names["partial"].lists()[0][0].tokens == (1, 3, 2)
    assert (names["frames"] >= 0).tolist() == [[True] * 3, [True, True, False]]
    assert names["errors"] == (0, 0, 0, 2)
    assert names["candidates"].risks[:, 0].tolist() == [0, 0]


def test_the_tables_page(tmp_path, capsys):
    frames = np.arange(60, dtype=np.float32).reshape(20, 3)
    with tables.open_table("ark,scp:feats.ark,feats.scp") as out:
        out.write("george_0_00", frames)
    with tables.open_table("ark:ali.ark.gz", "integers") as out:
        out.write("george_0_00", [3, 1, 4])
    run_examples("docs/tables.md")
    assert capsys.readouterr().out == "True [3 1 4]\n"
    written = dict(tables.read_table("scp:out.scp"))
    assert_close(written, {"george_0_00": frames - frames.mean(axis=0)}, 0.01)


def test_the_plots_page(tmp_path):
    run_examples("docs/plots.md")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "gates.svg").read_text("utf-8").count("0.forward.forget_gate</text>") == 2


def test_the_own_loop_page():
    names = run_examples("docs/own-loop.md")
    assert names["accuracy"] > 0.9
    assert names["loss"] < 0.3
    assert nnkit.algebra.summary(names["ruled"])["relu.repair.frames"].mean > 0
    assert_close(names["plain_loss"] / names["lengths"].sum(), names["loss"], 1e-2)
    assert_close(*(names[each](*names["batch"][:2]) for each in ("restored", "model")), 0)


def test_a_component_that_is_added_as_the_guide_says(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_registered", {})
    names = run_examples("CONTRIBUTING.md")
    net, x = names["net"], names["x"]
    whole = net(x).outputs["h"]
    assert_close(nnkit.load("swish.safetensors")(x).outputs["h"], whole, 0)
    assert_close(net(x[:, 2:], state=net(x[:, :2]).state).outputs["h"], whole[:, 2:])
    assert net.reinitialise(rngs=nnx.Rngs(1)).layer("h").gain == 0.5
    assert "Swish" in net.draw().dot

    config = "nodes:\n  x: {type: input, features: 3}\n  y: {type: Swish, inputs: x, gain: %s}"
    (tmp_path / "net.yaml").write_text(config % 0.5)
    y = read_network_config("net.yaml")(x, outputs=["y"]).outputs["y"]
    assert_close(y, 0.5 * x / (1 + np.exp(-x)))
    (tmp_path / "net.yaml").write_text(config % "high")
    with pytest.raises(nnkit.InputError, match="gain"):
        read_network_config("net.yaml")

    layers._registered.clear()
    with pytest.raises(nnkit.InputError, match="no type 'Swish'"):
        nnkit.load("swish.safetensors")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (nnx.Linear, "not a subclass"),
        (type("Tanh", (layers.Component,), {}), "already has a layer named Tanh"),
        (type("Own", (layers.Component,), {"__init__": lambda self, width: None}), "takes width"),
        (type("Own", (layers.Affine,), {}), r"takes \*\*options"),
    ],
)
def test_a_class_that_no_file_could_hold_is_not_registered(kind, message):
    with pytest.raises(ValueError, match=message):
        layers.register(kind)


def test_every_nnkit_name_on_the_names_page_exists():
    last_cells = re.findall(r"\|([^|\n]*)\|$", text_of("docs/names.md"), re.M)
    names = re.findall("`(.*?)`", "".join(last_cells))
    assert len(names) > 100
    for name in names:
        if name.startswith("nnkit "):
            assert name.removeprefix("nnkit ") in typer.main.get_command(app).commands
        else:
            pkgutil.resolve_name(f"nnkit:{name}")


def test_the_api_reference_has_every_public_name(tmp_path):
    runpy.run_path(ROOT / "docs/generate_api.py")["write_reference"](tmp_path)
    for module in re.findall(r"^\| `(.*?)`", text_of("docs/api.md"), re.M):
        page = (tmp_path / f"{module}.md").read_text("utf-8")
        for name in getattr(pkgutil.resolve_name(module), "__all__", ()):
            assert f"\n## `{name}`\n" in page
    assert "\n## `flatten`\n" in (tmp_path / "nnkit.algebra.md").read_text("utf-8")
    page = (tmp_path / "nnkit.md").read_text("utf-8")
    assert "### `Network.factorise`" in page
    assert "- `has_aux`: `loss_fn` returns `(loss, aux)`" in page
    assert "apply_stats(model: nnx.Module, stats: Stats) -> None" in page
