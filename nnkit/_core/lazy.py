"""Lets a package export names that are imported when they are first used."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any


def export_lazily(package: dict[str, Any], homes: Mapping[str, str]) -> None:
    """Takes a package's `globals()`, and the module of each name. Its modules come lazily too."""
    prefix = package["__name__"]

    def find(name: str) -> object:
        if name in homes:
            package[name] = getattr(importlib.import_module(homes[name]), name)
            return package[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{prefix}.{name}"):
            return importlib.import_module(f"{prefix}.{name}")
        raise AttributeError(f"module {prefix!r} has no attribute {name!r}")

    package.update(__getattr__=find, __dir__=lambda: sorted({*package, *package["__all__"]}))
