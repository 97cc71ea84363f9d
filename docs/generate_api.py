"""Writes the API reference from the docstrings: `python docs/generate_api.py docs/api`.

`tests/test_docstrings.py` checks the same entries that the reference shows.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

# Public, though they are not packages at the top.
OTHER_MODULES = "decoding", "formats.nnet1", "formats.nnet3", "layers.nnet1", "training.tasks"
LONGEST_SIGNATURE = 100
# The second line keeps ruff from rewriting the signatures.
NOTICE = "<!-- `make api` writes this page from the docstrings. Edit those. -->\n<!-- fmt:off -->"
LISTS = "Args", "Attributes", "Raises"
SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns|Yields|Examples?):\n((?:\n* {4}.*\n?)+)", re.MULTILINE
)
ITEM = re.compile(r"^([\w*.]+(?:, [\w*.]+)*):\s(.*(?:\n+ .*)*)", re.MULTILINE)


class Entry(NamedTuple):
    """A public function, class, method, property or constant.

    Attributes:
        name: As its module exports it, such as `Network.draw`.
        value: The class or constant, or the function as it was written.
        signature: As Python. A property has none.
        docstring: Its own, or that of the method which it overrides.
        arguments: The names of its arguments, or of its fields.
        described: What `Args:` and `Attributes:` say of each name, a base class's included.
        has_result: Whether a call returns something to describe.
    """

    name: str
    value: Any
    signature: str
    docstring: str
    arguments: tuple[str, ...]
    described: dict[str, str]
    has_result: bool = False


@functools.cache
def public_modules() -> dict[str, dict[str, Any]]:
    """What each public module exports: the packages, and the modules among their names."""
    root = Path(inspect.getfile(importlib.import_module("nnkit"))).parent
    packages = {each.parent.name for each in root.glob("[!_]*/__init__.py")} - {"cli"}
    pending = ["nnkit", *(f"nnkit.{each}" for each in (*packages, *OTHER_MODULES))]
    found = {}
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = _exports(name)
            pending += [each.__name__ for each in found[name].values() if inspect.ismodule(each)]
    return dict(sorted(found.items()))


def _exports(module: str) -> dict[str, Any]:
    loaded = importlib.import_module(module)
    if hasattr(loaded, "__all__"):
        return {name: getattr(loaded, name) for name in loaded.__all__}
    return {
        name: value
        for name, value in vars(loaded).items()
        if name[0] != "_" and callable(value) and value.__module__ == module
    }


def home_of(value: Any) -> tuple[str, str] | None:
    """The module and name under which `value` is documented: the nearest to its definition."""
    defined = f"{getattr(value, '__module__', '')}."
    places = [
        (module, name)
        for module, exports in public_modules().items()
        for name, each in exports.items()
        if each is value
    ]
    around = [place for place in places if defined.startswith(f"{place[0]}.")]
    return max(around or places, key=lambda place: place[0].count("."), default=None)


def entries_of(module: str) -> Iterator[Entry]:
    """The entries whose home is `module`, with each class followed by its members."""
    for name, value in public_modules()[module].items():
        if inspect.ismodule(value) or home_of(value) != (module, name):
            continue
        if inspect.isclass(value):
            yield _class_entry(name, value)
            yield from _member_entries(name, value)
        elif function := _written_function(value):
            yield _function_entry(name, function, inspect.getdoc(function) or "")
        else:
            yield _constant_entry(name, value)


def sections_of(docstring: str) -> dict[str, str]:
    """The text under each of Google's headings, such as `Args:`."""
    return {title: textwrap.dedent(text).strip() for title, text in SECTION.findall(docstring)}


def items_of(docstring: str, *titles: str) -> dict[str, str]:
    """What the sections with these titles say of each name that they list."""
    sections = sections_of(docstring)
    return {
        name.lstrip("*"): " ".join(text.split())
        for title in titles
        for names, text in ITEM.findall(sections.get(title, ""))
        for name in names.split(", ")
    }


def _function_entry(name: str, function: Any, docstring: str, bound: bool = False) -> Entry:
    """The signature is from the source, where shapes and aliases are still as they were written."""
    node = _definition(function)
    parts = [""]
    for piece in ast.unparse(node.args).split(", "):
        if sum(map(parts[-1].count, "([{")) == sum(map(parts[-1].count, ")]}")):
            parts.append(piece)
        else:
            parts[-1] += f", {piece}"
    parts = [re.sub(r"^(\w+: .*?)=", r"\1 = ", each) for each in parts]
    result = ast.unparse(node.returns) if node.returns and node.name != "__init__" else None
    return Entry(
        name,
        function,
        _signature(name.rpartition(".")[2], parts[1 + bound :], result),
        docstring,
        tuple(inspect.signature(function).parameters)[bound:],
        items_of(docstring, "Args"),
        result not in (None, "None", "NoReturn"),
    )


def _constant_entry(name: str, value: Any) -> Entry:
    """Shows the assignment, since a `repr` can hold a path, and any string that follows it."""
    if getattr(inspect.unwrap(value), "__module__", "").startswith("jax."):
        return Entry(name, value, "", f"This is JAX's own `{value.__name__}`.", (), {})
    for key, module in sorted(sys.modules.items()):
        if key.startswith("nnkit") and vars(module).get(name) is value:
            body = ast.parse(inspect.getsource(module)).body
            for node, after in zip(body, [*body[1:], None], strict=True):
                if re.match(rf"{name}\b", signature := ast.unparse(node)):
                    docstring = ast.get_docstring(ast.Module([after], []))
                    return Entry(
                        name, value, signature, docstring or "A constant or a type.", (), {}
                    )
    raise LookupError(f"No module of nnkit assigns {name}.")


def _class_entry(name: str, kind: type) -> Entry:
    bases = _own_classes(kind)
    docstrings = [ast.get_docstring(_definition(each)) or "" for each in bases]
    constructors = (_written_function(vars(each).get("__init__")) for each in bases)
    if constructor := next(filter(None, constructors), None):
        call = _function_entry(name, constructor, "", bound=True)
        signature, arguments = call.signature, call.arguments
    elif issubclass(kind, BaseException):
        signature, arguments = f"class {name}({kind.__bases__[0].__name__})", ()
    else:
        written = {
            ast.unparse(node.target): ast.unparse(node)
            for each in reversed(bases)
            for node in _definition(each).body
            if isinstance(node, ast.AnnAssign)
        }
        arguments = _fields(kind)
        signature = _signature(name, [written.get(each, each) for each in arguments])
    described = {}
    for docstring in reversed(docstrings):
        described |= items_of(docstring, "Args", "Attributes")
    return Entry(name, kind, signature, docstrings[0], arguments, described)


def _fields(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind) if each.init)
    if issubclass(kind, pydantic.BaseModel):
        return tuple(kind.model_fields)
    return getattr(kind, "_fields", ())


def _member_entries(name: str, kind: type) -> Iterator[Entry]:
    """Leaves out what a public base class documents, unless `kind` describes it anew."""
    bases = _own_classes(kind)
    documented = {each for base in bases[1:] if home_of(base) for each in base.__mro__}
    validators = set()
    if issubclass(kind, pydantic.BaseModel):
        decorators = kind.__pydantic_decorators__
        validators = {*decorators.field_validators, *decorators.model_validators}
    for key in dict.fromkeys(key for base in bases for key in vars(base)):
        if (key[0] == "_" and key != "__call__") or key in validators:
            continue
        versions = {base: _written_function(vars(base).get(key)) for base in bases}
        versions = {base: function for base, function in versions.items() if function}
        if not versions:
            continue
        # `nnx.tabulate` leaves a copy of each inherited method in the subclass.
        versions = {base: each for each, base in {f: b for b, f in versions.items()}.items()}
        owner, function = next(iter(versions.items()))
        describer = next((base for base, each in versions.items() if each.__doc__), owner)
        if describer in documented:
            continue
        member, docstring = vars(owner)[key], inspect.cleandoc(versions[describer].__doc__ or "")
        if isinstance(member, property | functools.cached_property):
            yield Entry(f"{name}.{key}", function, "", docstring, (), {})
        else:
            bound = not isinstance(member, staticmethod)
            yield _function_entry(f"{name}.{key}", function, docstring, bound)


def _own_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each.__module__.startswith("nnkit")]


def _written_function(member: Any) -> Any:
    """The function behind a method, property or wrapper, unless a library generated it."""
    if isinstance(member, functools.cached_property):
        member = member.func
    function = inspect.unwrap(getattr(member, "fget", member))
    written = inspect.isfunction(function) and function.__module__.startswith("nnkit")
    return function if written and "nnkit" in Path(function.__code__.co_filename).parts else None


@functools.cache
def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _signature(name: str, arguments: list[str], result: str | None = None) -> str:
    end = f") -> {result}" if result else ")"
    text = f"{name}({', '.join(arguments)}{end}"
    if len(text) > LONGEST_SIGNATURE and any(arguments):
        return "\n".join([f"{name}(", *(f"    {each}," for each in arguments), end])
    return text


def reference() -> dict[str, str]:
    """Each page of the reference as Markdown, by its file's name."""
    pages = {f"{module}.md": _page(module) for module in public_modules()}
    return {name: "\n\n".join(filter(None, parts)) + "\n" for name, parts in pages.items()}


def write_reference(folder: Path) -> None:
    """Writes the pages, and removes those of modules that are gone."""
    pages = reference()
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("nnkit*.md"):
        old.unlink()
    for name, text in pages.items():
        (folder / name).write_text(text, "utf-8")


def _page(module: str) -> Iterator[str]:
    yield NOTICE
    yield f"# `{module}`"
    yield _markdown(inspect.getdoc(sys.modules[module]) or "")
    entries = [*entries_of(module)]
    anchors = _anchors(module)
    rows = ["| Name | Summary |", "|---|---|"]
    for name, value in public_modules()[module].items():
        rows.append(f"| {_link(name, value, module)} | {_summary(name, value)} |")
    yield "\n".join(rows)
    yield "[All modules](../api.md)"
    for entry in entries:
        yield f"{'###' if '.' in entry.name else '##'} `{entry.name}`"
        if entry.signature:
            yield f"```python\n{entry.signature}\n```"
        elif "." in entry.name:
            yield "*Property.*"
        yield _markdown(entry.docstring, {k: entry.described.get(k) for k in entry.arguments})
        if inspect.isclass(entry.value):
            bases = [each for each in _own_classes(entry.value)[1:] if home_of(each)]
            if bases:
                links = ", ".join(_link(each.__name__, each, module) for each in bases)
                yield f"It inherits the methods of {links}."
            members = [
                f"[`{name.partition('.')[2]}`](#{anchor})"
                for name, anchor in anchors.items()
                if name.startswith(f"{entry.name}.")
            ]
            if len(members) > 2:
                yield f"**Members**: {', '.join(members)}"


@functools.cache
def _anchors(module: str) -> dict[str, str]:
    """As GitHub makes them, which numbers those that differ only by case or punctuation."""
    anchors, seen = {}, [module.replace(".", "")]
    for entry in entries_of(module):
        anchor = entry.name.lower().replace(".", "")
        anchors[entry.name] = f"{anchor}-{seen.count(anchor)}" if anchor in seen else anchor
        seen.append(anchor)
    return anchors


def _link(text: str, value: Any, page: str) -> str:
    if inspect.ismodule(value):
        return f"[`{text}`]({value.__name__}.md)"
    module, name = home_of(value) or (page, text)
    return f"[`{text}`]({'' if module == page else f'{module}.md'}#{_anchors(module)[name]})"


def _summary(name: str, value: Any) -> str:
    if inspect.isclass(value):
        docstring = ast.get_docstring(_definition(value))
    elif described := value if inspect.ismodule(value) else _written_function(value):
        docstring = inspect.getdoc(described)
    else:
        docstring = _constant_entry(name, value).docstring
    paragraph = " ".join((docstring or "").partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0].replace("|", r"\|")


def _markdown(docstring: str, arguments: dict[str, str | None] | None = None) -> str:
    """Turns Google's sections into lists and code, with any `arguments` that a base describes."""
    listed = items_of(docstring, "Args", "Attributes")
    inherited = [
        f"- `{name}`: {text}"
        for name, text in (arguments or {}).items()
        if text and name not in listed
    ]

    def section(match: re.Match) -> str:
        title, text = match[1], textwrap.dedent(match[2]).strip()
        if title in LISTS:
            items = (f"- `{names}`: {' '.join(said.split())}" for names, said in ITEM.findall(text))
            text = "\n".join(items)
        elif title.startswith("Example"):
            text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
            text = text.replace("\n```\n\n```pycon\n", "\n\n")
        return f"**{title}**\n\n{text}\n"

    text = SECTION.sub(section, docstring).strip()
    return "\n".join([text, "", "**Inherited arguments**", "", *inherited]) if inherited else text


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]))
