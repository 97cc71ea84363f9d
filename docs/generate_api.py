"""Writes the API reference from the docstrings: `python docs/generate_api.py FOLDER`."""

import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

LONGEST_SIGNATURE = 100
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):\n((?: {4}.*\n?)+)", re.MULTILINE)


def write_reference(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    index = ["# API reference", "", "| Module | Contents |", "|---|---|"]
    for module in public_modules():
        name = module.__name__
        (folder / f"{name}.md").write_text("\n\n".join(filter(None, _page(module))) + "\n", "utf-8")
        index.append(f"| [`{name}`]({name}.md) | {_docstring(module).splitlines()[0]} |")
    (folder / "README.md").write_text("\n".join(index) + "\n", "utf-8")


def public_modules() -> list[ModuleType]:
    """The packages that export names, and the modules among those names."""
    root = Path(inspect.getfile(importlib.import_module("nnkit"))).parent
    names = [
        "nnkit.decoding",
        *(f"nnkit.{each.parent.name}" for each in root.glob("*/__init__.py")),
    ]
    pending = [importlib.import_module(each) for each in ("nnkit", *names) if each != "nnkit.cli"]
    found = {}
    while pending:
        module = pending.pop()
        if module.__name__ not in found:
            found[module.__name__] = module
            pending += filter(inspect.ismodule, _exports(module).values())
    return [found[name] for name in sorted(found)]


def _exports(module: ModuleType) -> dict[str, Any]:
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in module.__all__}
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    }


def _page(module: ModuleType) -> Iterator[str]:
    yield f"# `{module.__name__}`"
    yield _docstring(module)
    for name, value in _exports(module).items():
        yield f"## `{name}`"
        if inspect.ismodule(value):
            yield f"See [`{value.__name__}`]({value.__name__}.md)."
        elif inspect.isclass(value):
            yield from _class(name, value)
        elif inspect.isfunction(function := inspect.unwrap(value)):
            yield from (_signature(name, function), _docstring(function))
        else:
            yield f"`{value}`"


def _class(name: str, kind: type) -> Iterator[str]:
    own = [each for each in reversed(kind.__mro__) if each.__module__.startswith("nnkit")]
    members = {key: value for each in own for key, value in vars(each).items()}
    fields = {
        ast.unparse(node.target): ast.unparse(node)
        for each in own
        for node in _definition(each).body
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
    }
    constructor = _written_function(members.get("__init__"))
    if constructor or fields:
        yield _signature(name, constructor) if constructor else _code(name, [*fields.values()])
    yield from filter(None, (_docstring(kind), constructor and _docstring(constructor)))
    for key, member in members.items():
        if (key[0] != "_" or key == "__call__") and (function := _written_function(member)):
            yield f"### `{name}.{key}`"
            yield "A property." if isinstance(member, property) else _signature(key, function)
            yield _docstring(function)


def _written_function(member: Any) -> Any:
    """The function behind a method or property, unless a library generated it."""
    function = inspect.unwrap(getattr(member, "fget", member))
    written = inspect.isfunction(function) and function.__module__.startswith("nnkit")
    return function if written and function.__code__.co_filename.endswith(".py") else None


@functools.cache
def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _signature(name: str, function: Any) -> str:
    """From the source, where shapes and aliases are still as they were written."""
    node = _definition(function)
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    parts = [""]
    for piece in arguments.split(", "):
        if sum(map(parts[-1].count, "([{")) == sum(map(parts[-1].count, ")]}")):
            parts.append(piece)
        else:
            parts[-1] += f", {piece}"
    returns = node.returns and node.name != "__init__"
    return _code(name, parts[1:], f" -> {ast.unparse(node.returns)}" if returns else "")


def _code(name: str, arguments: list[str], result: str = "") -> str:
    text = f"{name}({', '.join(arguments)}){result}"
    if len(text) > LONGEST_SIGNATURE and any(arguments):
        text = "\n".join([f"{name}(", *(f"    {each}," for each in arguments), f"){result}"])
    return f"```python\n{text}\n```"


def _docstring(value: Any) -> str:
    """As Markdown, with a list for each of Google's sections."""

    def section(match: re.Match) -> str:
        body = re.sub(r"\n {4,}", " ", textwrap.dedent(match[2]))
        if match[1] not in ("Returns", "Yields"):
            body = re.sub(r"^([\w*, ]+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{match[1]}**\n\n{body}"

    written = ast.get_docstring(_definition(value)) if inspect.isclass(value) else value.__doc__
    return SECTION.sub(section, inspect.cleandoc(written or ""))


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]))
