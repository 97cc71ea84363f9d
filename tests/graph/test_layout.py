"""The files of `nnkit.graph` import each other one way, and `network.py` has the whole API."""

import ast
import importlib.util
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import nnkit

FOLDER = Path(nnkit.graph.__file__).parent
SOURCES = {
    ".".join(path.relative_to(FOLDER.parent.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in FOLDER.rglob("*.py")
}
NETWORK = "nnkit.graph.network"


def imported(node, package):
    """The dotted names that are imported anywhere, except for `Network` as an annotation."""
    match node:
        case ast.Import(names):
            return {each.name for each in names}
        case ast.ImportFrom(origin, names, level):
            origin = importlib.util.resolve_name("." * level + (origin or ""), package)
            return {f"{origin}.{each.name}" for each in names}
    found = set().union(*(imported(child, package) for child in ast.iter_child_nodes(node)))
    annotates = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    return found - {f"{NETWORK}.Network"} if annotates else found


def dependencies(sources):
    def file_of(name):
        owner = name.rpartition(".")[0]
        places = name, f"{name}.__init__", owner, f"{owner}.__init__"
        return next((each for each in places if each in sources), None)

    return {
        module: {*map(file_of, imported(ast.parse(source), module.rpartition(".")[0]))} - {None}
        for module, source in sources.items()
    }


def test_no_import_cycle():
    graph = dependencies(SOURCES)
    assert "nnkit.graph.run.running" in graph[NETWORK]
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "line",
    [
        "from nnkit.graph import Network",
        "from .run import call",
        "def late():\n    import nnkit.graph.network",
        "if TYPE_CHECKING:\n    from nnkit.graph.run.execution import Execution",
    ],
)
def test_each_form_of_a_cycle_is_found(line):
    sources = {**SOURCES, "nnkit.graph.topology": line}
    with pytest.raises(CycleError):
        TopologicalSorter(dependencies(sources)).prepare()


def test_no_cycle_among_the_stages():
    stages = {name: set() for name in ("build", "schedule", "run", "edit", "inspect")}
    for module, needs in dependencies(SOURCES).items():
        if (stage := module.split(".")[2]) in stages:
            stages[stage] |= {each.split(".")[2] for each in needs} - {stage}
    assert "schedule" in stages["run"]
    TopologicalSorter(stages).prepare()


def test_only_the_builder_imports_the_network():
    importers = {name for name, needs in dependencies(SOURCES).items() if NETWORK in needs}
    assert importers == {"nnkit.graph.__init__", nnkit.Builder.__module__}


def test_the_network_inherits_nothing_from_other_files_of_the_graph():
    homes = [each.__module__ for each in nnkit.Network.__mro__]
    assert [home for home in homes if home.startswith("nnkit.graph")] == [NETWORK]
