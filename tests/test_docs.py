"""The examples that users copy must run, and do what their text says."""

import ast
import functools
import multiprocessing
import pkgutil
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import typer
from flax import nnx

import nnkit
from docs.generate_api import public_modules, reference
from nnkit import layers, tables
from nnkit.cli.app import app
from nnkit.formats import read_network_config
from tests.conftest import ROOT
from tests.helpers import assert_close, examples_of, run, run_examples, text_of

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md"))),
]
API_PAGES = [f"docs/api/{module}.md" for module in public_modules()]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_with_examples_has_a_test():
    """That is a test, or a function that a test uses, which names the page and runs code."""

    def names_in(function):
        return {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}

    tested = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        functions = [each for each in nodes if isinstance(each, ast.FunctionDef)]
        tests = [each for each in functions if each.name.startswith("test_")]
        used = {name for test in tests for name in (test.name, *names_in(test))}
        for function in functions:
            if function.name in used and {"run_examples", "exec"} & names_in(function):
                tested |= {n.value for n in ast.walk(function) if isinstance(n, ast.Constant)}
    with_examples = {page for page in PAGES if examples_of(page)}
    assert "docs/lstm.md" in with_examples
    assert with_examples - tested == set()


@functools.cache
def anchors_of(path):
    """As GitHub makes them from headings, with a number on each repeat."""
    headings = re.findall("^#+ (.*)", prose_of(path).lower(), re.M)
    plain = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    return {*plain, *(f"{each}-{n}" for each in plain for n in range(1, plain.count(each)))}


def prose_of(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.S | re.M)


def links_of(page):
    """Each link's file and anchor."""
    found = re.findall(r"\]\((?!\w+:)([\w./-]*)#?([\w-]*)\)", prose_of(ROOT / page))
    return [(((ROOT / page).parent / (to or Path(page).name)).resolve(), at) for to, at in found]


@pytest.mark.parametrize("page", PAGES + API_PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{path.name}#{anchor}"


@pytest.mark.parametrize(
    ("index", "pages"),
    [
        ("README.md", {*PAGES} - {"README.md", "docs/benchmarks-full.md"}),
        ("docs/api.md", API_PAGES),
    ],
)
def test_no_page_is_left_out_of_its_index(index, pages):
    linked = {path for path, _ in links_of(index)}
    assert [page for page in pages if (ROOT / page).resolve() not in linked] == []


@pytest.mark.optimised
@pytest.mark.slow
def test_the_readme(capsys):
    first_block = re.search("```sh\n(.*?)```", text_of("README.md"), re.S)[1]
    train, decode = re.findall("^nnkit (.*)", first_block, re.M)
    assert run(*shlex.split(train, comments=True)) == 0
    assert run(*shlex.split(decode, comments=True)) == 0
    capsys.readouterr()
    names = run_examples("README.md")
    (shown,) = re.findall(r"print\(.*# (.*\n)", examples_of("README.md")[0])
    assert capsys.readouterr().out == shown
    assert f"synthetic0_test_000 {shown}" in Path("exp/demo/corpus/test/text").read_text("utf-8")
    assert names["y"].shape == (3, 100, 320)
    assert not names["y"][2, 35:].any()


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_own_loop_page():
    names = run_examples("docs/own-loop.md")
    assert names["accuracy"] > 0.9
    assert names["loss"] < 0.3
    assert nnkit.algebra.summary(names["ruled"])["relu.repair.frames"].mean > 0
    assert_close(names["plain_loss"] / names["lengths"].sum(), names["loss"], 1e-2)
    assert_close(*(names[each](*names["batch"][:2]) for each in ("restored", "model")), 0)


@pytest.mark.slow
def test_a_component_that_is_added_as_the_guide_says(tmp_path):
    """A class stays registered, so another process adds it. This one then cannot read its file."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(add_the_guides_component, tmp_path).result()
    with pytest.raises(nnkit.InputError, match="no type 'Swish'"):
        nnkit.load("swish.safetensors")


def add_the_guides_component(tmp_path):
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


def test_the_api_reference_is_current():
    committed = {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/api/*.md")}
    pages = reference()
    stale = [name for name in committed | pages if committed.get(name) != pages.get(name)]
    assert not stale, "Run `make api`."


def test_the_api_reference_describes_each_name_once():
    pages = reference()
    for module, exports in public_modules().items():
        for name in exports:
            assert f"\n| [`{name}`](" in pages[f"{module}.md"]
    assert "[`LSTM`](nnkit.layers.md#lstm)" in pages["nnkit.md"]
    assert [name for name, text in pages.items() if "\n## `LSTM`\n" in text] == ["nnkit.layers.md"]
    assert "\n## `flatten`\n" in pages["nnkit.algebra.md"]
    assert "\n### `Network.factorise`\n" in pages["nnkit.graph.md"]
    text = "".join(pages.values())
    assert "\n- `has_aux`: " in text
    assert "apply_stats(model: nnx.Module, stats: Stats) -> None" in text
    assert "```pycon\n>>> " in text
    assert "\n### `Task.loss`\n" in text
    assert "\nThe config of `nnkit train demo`.\n" in text
    assert str(ROOT) not in text
    assert ">>>" not in re.sub(r"```.*?```", "", text, flags=re.S)
