"""Every public name says what it does, what it takes and what it returns."""

import ast
import builtins
import doctest
import inspect
import pkgutil
import re

import pytest

from docs.generate_api import entries_of, items_of, public_modules, sections_of

MAIN_ENTRY_POINTS = [
    "nnkit:LSTM",
    "nnkit:Builder",
    "nnkit:Network",
    "nnkit:Network.compile",
    "nnkit:Transducer",
    "nnkit:rnnt_loss",
    "nnkit:value_and_grad",
    "nnkit:load",
    "nnkit:configure",
    "nnkit.decoding:decode",
    "nnkit.inference:compute",
    "nnkit.tables:read_table",
    "nnkit.training:train",
]
ENTRIES = {module: [*entries_of(module)] for module in public_modules()}
EXAMPLES = {
    f"{module}.{entry.name}": entry.docstring
    for module, entries in ENTRIES.items()
    for entry in entries
    if ">>>" in entry.docstring
}


def faults_of(entry):
    sections = sections_of(entry.docstring)
    summary = " ".join(entry.docstring.partition("\n\n")[0].split())
    if not re.fullmatch(r"[A-Z`]\S* \S+ .*\.", summary):
        yield "no first sentence (a capital, three words, a full stop, then a blank line)"
    if missing := [name for name in entry.arguments if not entry.described.get(name)]:
        yield f"does not describe {', '.join(missing)}"
    unknown = [name for name in items_of(entry.docstring, "Args") if name not in entry.arguments]
    unknown += [
        name
        for name in items_of(entry.docstring, "Attributes")
        if name not in entry.arguments and not has_attribute(entry.value, name)
    ]
    if unknown:
        yield f"has no {', '.join(unknown)}"
    if entry.has_result and not {"Returns", "Yields"} & {*sections}:
        yield "no Returns: or Yields:"


def has_attribute(kind, name):
    """In the class, among its annotations, or assigned by one of its methods."""
    bases = [each for each in getattr(kind, "__mro__", ()) if each.__module__.startswith("nnkit")]
    return hasattr(kind, name) or any(
        name in inspect.get_annotations(each)
        or re.search(rf"\bself\.{name}\b", inspect.getsource(each))
        for each in bases
    )


@pytest.mark.parametrize("module", ENTRIES)
def test_public_names_are_described(module):
    faults = [
        f"{entry.name}: {'; '.join(found)}"
        for entry in ENTRIES[module]
        if (inspect.isclass(entry.value) or inspect.isfunction(entry.value))
        and (found := [*faults_of(entry)])
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_the_main_entry_points_have_examples():
    docstrings = {name: inspect.getdoc(pkgutil.resolve_name(name)) for name in MAIN_ENTRY_POINTS}
    examples = {name: sections_of(text).get("Example", "") for name, text in docstrings.items()}
    lacking = [name for name, example in examples.items() if ">>>" not in example]
    if lacking:
        pytest.fail(f"No Example: with >>> in {', '.join(lacking)}", pytrace=False)


def undefined_names(docstring):
    source = "".join(each.source for each in doctest.DocTestParser().get_examples(docstring))
    nodes = [*ast.walk(ast.parse(source))]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.alias):
            defined.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg | ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
            defined.add(node.arg if isinstance(node, ast.arg) else node.name)
    return {node.id for node in names} - defined - {*dir(builtins)}


def test_examples_import_what_they_use():
    """pytest runs them among their module's names, which a reader does not have."""
    assert undefined_names(">>> import jax.numpy\n>>> x = jax.numpy.sum(np.ones(2))") == {"np"}
    found = {name: undefined_names(docstring) for name, docstring in EXAMPLES.items()}
    assert {name: names for name, names in found.items() if names} == {}
