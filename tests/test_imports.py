"""Imports point one way, as the table in docs/architecture.md says."""

import ast
import importlib.util
import re
from graphlib import TopologicalSorter

import pytest

import nnkit
from tests.conftest import ROOT

# These export names from further up, which they import only on use.
ENTRY_POINTS = {"nnkit.__init__", "nnkit.__main__", "nnkit.ctc.__init__"}


def allowed_imports():
    """Each row's modules may import those of its last column, and whatever those may."""
    page = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## Imports\n")[1]
    page = page.partition("\n## ")[0]
    direct = {}
    for first, last in re.findall(r"^\| (`.*?) \|(.*)\|$", page, re.MULTILINE):
        for name in re.findall("`(.*?)`", first):
            direct[name] = set(re.findall("`(.*?)`", last))
    allowed = {}
    for name in TopologicalSorter(direct).static_order():
        allowed[name] = {name}.union(*(allowed[each] for each in direct[name]))
    return allowed


def imports_of(source, module):
    """Wherever they stand. `nnkit.load` counts as an import of the module that defines it."""
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                found = [each.name for each in names]
            case ast.ImportFrom(origin, names, level):
                origin = importlib.util.resolve_name("." * level + (origin or ""), package)
                found = [f"{origin}.{each.name}" for each in names]
            case ast.Attribute(ast.Name("nnkit"), name):
                found = [f"nnkit.{name}"]
            case ast.Call(ast.Attribute(_, "import_module"), [ast.Constant(name), *_]):
                found = [name]
            case _:
                found = []
        for name in found:
            if name.startswith("nnkit.") and name != "nnkit.__version__":
                yield f"nnkit.{nnkit._HOMES.get(name[6:], name[6:])}"


def violations(source, module, allowed):
    def row_of(name):
        rows = [row for row in allowed if f"{name}.".startswith(f"nnkit.{row}.")]
        assert rows, f"{name} has no row in docs/architecture.md"
        return max(rows, key=len)

    permitted = allowed[row_of(module)]
    return [name for name in imports_of(source, module) if row_of(name) not in permitted]


def test_every_module_imports_only_what_its_row_allows():
    allowed, found = allowed_imports(), {}
    for path in (ROOT / "nnkit").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if module not in ENTRY_POINTS:
            found[module] = violations(path.read_text("utf-8"), module, allowed)
    assert len(found) > 100
    assert {module: names for module, names in found.items() if names} == {}


def test_the_table_names_real_modules_and_keeps_the_foundations_apart():
    allowed = allowed_imports()
    assert all(importlib.util.find_spec(f"nnkit.{name}") for name in allowed)
    assert (allowed["functional"], allowed["optim"]) == ({"functional", "_core"}, {"optim"})
    assert not allowed["data"] & {"functional", "optim"}
    chain = ["functional", "layers", "graph", "transducer", "formats", "training", "cli"]
    assert all(set(chain[:index]) <= allowed[name] for index, name in enumerate(chain))


@pytest.mark.parametrize(
    "source",
    [
        "import nnkit.graph.ops",
        "from nnkit import layers, graph",
        "from nnkit import Network",
        "from ..graph import ops",
        "def late():\n    from nnkit.graph.ops import Sum",
        "import nnkit\nnnkit.load",
        "importlib.import_module('nnkit.formats')",
    ],
)
def test_each_form_of_a_wrong_import_is_found(source):
    assert len(violations(source, "nnkit.layers.affine", allowed_imports())) == 1
